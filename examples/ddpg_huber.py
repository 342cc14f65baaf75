"""DDPG with a Huber critic, which plays with its target actor and is saved by episode number.

BipedalWalker needs the extra `box2d`, and many more steps than these to walk.
"""

import tempfile

import tyro

import trl_agents as ta


def main(
    env: str = "BipedalWalker-v3", steps: int = 50_000, save_every: int = 10, backend: str = "auto"
) -> None:
    agent = ta.ddpg(
        env,
        preset=False,
        loss="smooth_l1",
        actor_reduction="sum",
        exploit="target",
        noise="ou",
        sigma=0.2,
    )
    with tempfile.TemporaryDirectory() as out:
        run = ta.train(
            agent,
            env,
            steps=steps,
            buffer_size=1_000_000,
            batch_size=128,
            out=out,
            checkpoint_episodes=save_every,
            keep=0,
            eval_every=0,
            backend=backend,
        )
        early = ta.load(out, agent, checkpoint=f"episode:{save_every}")
    for label, state in ((f"episode {save_every}", early), ("the end", run.state)):
        print(f"Mean return at {label}: {ta.evaluate(agent, state, env, episodes=3).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
