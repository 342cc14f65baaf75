"""Dueling double DQN from pixels, with the classic, slow settings (extra `atari`).

`trl-agents train dqn ALE/Pong-v5` has settings that learn sooner.
"""

import tyro

import trl_agents as ta


def main(
    env: str = "ALE/Pong-v5",
    steps: int = 10_000_000,
    warmup: int = 10_000,
    max_eval_steps: int = 27_000,
    out: str | None = None,
    backend: str = "auto",
) -> None:
    agent = ta.dqn(
        env,
        preset=False,
        hidden=(512,),
        dueling=True,
        double=True,
        init="orthogonal",
        optimizer="rmsprop",
        lr=3e-4,
        target_every=1_000,
        epsilon_end=0.1,
        epsilon_steps=1_800_000,  # 5e-7 less at each update
        epsilon_per="update",
    )
    replay = {"batch_size": 32, "buffer_size": 300_000, "warmup": warmup, "update_every": 4}
    run = ta.train(
        agent, env, steps=steps, clip_rewards=True, eval_every=0, out=out, backend=backend, **replay
    )
    returns = ta.evaluate(agent, run.state, env, episodes=3, max_steps=max_eval_steps)
    print(f"Mean return: {returns.mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
