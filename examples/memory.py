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


SETTINGS = {"hidden": (32,), "normalize": True, "gamma": 0.98, "clip": 0.1, "entropy_coeff": 0.02}
SETTINGS |= {"lr": 2e-3, "lr_decay_updates": 23_440}  # to zero in 300,000 steps


def main(steps: int = 300_000, seeds: int = 1, seed: int = 0, backend: str = "auto") -> None:
    for name, memory in (("with", {"recurrent": "gru", "recurrent_size": 32}), ("without", {})):
        agent = ta.ppo(without_velocities, preset=False, **SETTINGS, **memory)
        run = ta.train(
            agent, without_velocities, steps=steps, seeds=seeds, seed=seed, backend=backend
        )
        returns = ta.evaluate(agent, run.state, without_velocities, episodes=20)
        print(f"Mean return {name} memory: {returns.mean(-1).round(1)}")


if __name__ == "__main__":
    tyro.cli(main)
