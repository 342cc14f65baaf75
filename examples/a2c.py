"""A2C with one trunk for the policy and the value, saved and loaded again."""

import tempfile
from pathlib import Path

import tyro

import trl_agents as ta


def main(env: str = "CartPole-v1", steps: int = 300_000, backend: str = "auto") -> None:
    agent = ta.a2c(
        env, preset=False, shared=True, gae_lambda=1.0, value_coeff=0.5, entropy_coeff=0.001
    )
    run = ta.train(agent, env, steps=steps, envs=8, rollout=5, backend=backend)
    with tempfile.TemporaryDirectory() as folder:
        ta.save(run.state, Path(folder, "a2c.safetensors"))
        state = ta.load(Path(folder, "a2c.safetensors"), agent)
    print(f"Mean return: {ta.evaluate(agent, state, env).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
