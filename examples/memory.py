"""CartPole with its velocities hidden. Only an agent that remembers can tell how the pole moves.

python examples/memory.py --seeds 5
"""

import gymnasium as gym
import tyro

import trl_agents as ta


def without_velocities() -> gym.Env:
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], space)


def main(steps: int = 300_000, seeds: int = 1, seed: int = 0, backend: str = "auto") -> None:
    for recurrent in ("gru", "none"):
        agent = ta.ppo(without_velocities, recurrent=recurrent, normalize=True)
        run = ta.train(
            agent, without_velocities, steps=steps, seeds=seeds, seed=seed, backend=backend
        )
        returns = ta.evaluate(agent, run.state, without_velocities, episodes=20)
        print(f"Mean return with recurrent={recurrent}: {returns.mean(-1).round(1)}")


if __name__ == "__main__":
    tyro.cli(main)
