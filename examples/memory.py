"""Tasks with their velocities hidden. Only an agent that remembers can tell how the pole moves.

python examples/memory.py --seeds 5     # PPO on CartPole
python examples/memory.py --algo sac    # or td3, on Pendulum
"""

import functools
from typing import Literal

import gymnasium as gym
import tyro

import trl_agents as ta


def without_velocities(task: str) -> gym.Env:
    env, kept = gym.make(task), {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[task]
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda state: state[kept], space)


SHARED = {"hidden": (32,), "gamma": 0.98, "lr": 2e-3, "lr_decay_updates": "100%", "preset": False}
SETTINGS = {
    "ppo": {"normalize": True, "clip": 0.1, "entropy_coeff": 0.02},
    "sac": {"tau": 0.02},
    "td3": {"tau": 0.02, "sigma": 0.2},
}


def main(
    algo: Literal["ppo", "sac", "td3"] = "ppo",
    steps: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    backend: str = "auto",
) -> None:
    if algo == "ppo":
        task, size, run = "CartPole-v1", 32, {"steps": steps or 300_000}
    else:  # a batch is of 16 sequences, or of as many single steps as they have
        task, size, run = "Pendulum-v1", 64, {"steps": steps or 100_000, "update_every": 2}
    env = functools.partial(without_velocities, task)
    for name, memory in (("with", {"recurrent": "gru", "recurrent_size": size}), ("without", {})):
        agent = getattr(ta, algo)(env, **SHARED, **SETTINGS[algo], **memory)
        batch = {} if algo == "ppo" else {"batch_size": 16 if memory else 256}
        state = ta.train(agent, env, seeds=seeds, seed=seed, backend=backend, **run, **batch).state
        returns = ta.evaluate(agent, state, env, episodes=20)
        print(f"Mean return {name} memory: {returns.mean(-1).round(1)}")


if __name__ == "__main__":
    tyro.cli(main)
