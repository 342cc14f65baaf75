"""DDPG where a batch of environments feeds one replay, with one update for each batched step."""

import tyro

import trl_agents as ta


def main(
    env: str = "Pendulum-v1", envs: int = 4, steps: int = 100_000, backend: str = "auto"
) -> None:
    agent = ta.ddpg(
        env,
        preset=False,
        hidden=(256, 128),
        actor_lr=1e-4,
        critic_lr=1e-3,
        tau=1e-3,
        noise="ou",
        sigma=0.2,
    )
    run = ta.train(
        agent, env, steps=steps, envs=envs, update_every=envs, batch_size=128, backend=backend
    )
    print(f"Mean return: {ta.evaluate(agent, run.state, env).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
