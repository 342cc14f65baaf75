"""A new environment as two pure functions, and 32 seeds of PPO on it at once."""

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete

import trl_agents as ta


class Chase(ta.Env):
    """Walk to a goal that is somewhere else in each episode, against a random wind."""

    observation_space = Box(-1, 1, (4,))
    action_space = Discrete(4)
    max_episode_steps = 50
    moves = torch.tensor([[0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1]])

    def reset(self, key):
        place, goal = ta.random.uniform(key, (2, 2), -1, 1)
        return (place, goal), torch.cat([place, goal])

    def step(self, state, action, key):
        place, goal = state
        wind = 0.02 * ta.random.normal(key, (2,))
        place = (place + self.moves[action] + wind).clamp(-1, 1)
        distance = (goal - place).norm()
        return (place, goal), torch.cat([place, goal]), -distance, distance < 0.15


def main(steps: int = 30_000, seeds: int = 32, backend: str = "auto") -> None:
    env = Chase()
    agent = ta.ppo(env, preset=False, hidden=(32, 32), lr=3e-3, gamma=0.9)
    ta.check(agent, env)
    run = ta.train(agent, env, steps=steps, seeds=seeds, backend=backend)
    first = torch.vmap(agent.init)(ta.random.split(ta.random.key(0), seeds))
    for name, state in (("before", first), ("after", run.state)):
        returns = ta.evaluate(agent, state, env, episodes=100).mean(1)
        print(f"Mean return {name}: {np.median(returns):.1f} (worst seed {returns.min():.1f})")


if __name__ == "__main__":
    tyro.cli(main)
