"""Flip bits until they match a goal. Reward is too rare to learn from, except in hindsight.

python examples/hindsight.py
"""

import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDictBase
from torchrl.data import HERReplayBuffer, LazyTensorStorage

import trl_agents as ta

BITS = 14


class BitFlipping(ta.Env):
    """The last action flips nothing."""

    observation_space = Dict(achieved_goal=Box(0, 1, (BITS,)), desired_goal=Box(0, 1, (BITS,)))
    action_space, max_episode_steps = Discrete(BITS + 1), BITS

    def reset(self, key):
        bits, goal = ta.random.randint(key, (2, BITS), 0, 2).float()
        state = {"achieved_goal": bits, "desired_goal": goal}
        return state, state

    def step(self, state, action, key):
        bits = (state["achieved_goal"] + (torch.arange(BITS) == action)) % 2
        state = state | {"achieved_goal": bits}
        return state, state, self.info(state)["is_success"] - 1, False

    def info(self, state):
        return {"is_success": (state["achieved_goal"] == state["desired_goal"]).all().float()}


def reward(rows: TensorDictBase) -> torch.Tensor:
    reached = (rows["next", "achieved_goal"] == rows["desired_goal"]).all(-1, keepdim=True)
    return reached.float() - 1


def main(steps: int = 60_000, seed: int = 0, backend: str = "auto") -> None:
    env = BitFlipping()
    agent = ta.dqn(
        env, preset=False, hidden=(256,), gamma=0.9, lr=1e-3, epsilon_steps=5_000, epsilon_end=0.1
    )
    settings = {"steps": steps, "seed": seed, "envs": 8, "update_every": 8, "backend": backend}
    for name, share in (("with", 0.8), ("without", 0.0)):
        torch.manual_seed(seed)  # TorchRL's samplers draw from torch's generator
        replay = HERReplayBuffer(
            reward, her_ratio=share, storage=LazyTensorStorage(steps), batch_size=128
        )
        run = ta.train(agent, env, replay=replay, info=["is_success"], **settings)
        solved = ta.evaluate(agent, run.state, env, episodes=100, info="is_success").mean()
        mean = ta.evaluate(agent, run.state, env, episodes=100).mean()
        print(f"Mean return {name} hindsight: {mean:.1f}, with {solved:.0%} of goals reached")


if __name__ == "__main__":
    tyro.cli(main)
