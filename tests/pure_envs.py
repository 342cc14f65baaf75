"""Small pure environments whose right answers are known."""

import dataclasses

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import trl_agents as ta


class Count(ta.Env):
    """Observes its step count, and pays 1."""

    observation_space, action_space = Box(0, 100, (1,)), Discrete(2)

    def __init__(self, length=3, max_episode_steps=None):
        self.length, self.max_episode_steps = length, max_episode_steps

    def reset(self, key):
        return 0, torch.zeros(1)

    def step(self, count, action, key):
        return count + 1, (count + 1.0)[None], 1.0, count + 1 == self.length


@dataclasses.dataclass(frozen=True)
class Hand:
    mask: torch.Tensor
    more: dict


class Cards(ta.Env):
    """Only two of four actions are allowed, and a forbidden one gives NaN. The higher one pays."""

    observation_space = Dict(
        observation=Dict(open=Box(0, 1, (4,)), turn=Discrete(5, start=1)),
        action_mask=MultiBinary(4),
    )
    action_space = Discrete(4)

    def reset(self, key):
        return self._dealt(torch.tensor(1))

    def step(self, hand, action, key):
        best = (hand.mask * torch.arange(4)).argmax()
        reward = torch.where(hand.mask[action], (action == best).float(), torch.nan)
        return *self._dealt(hand.more["turn"] + 1), reward, hand.more["turn"] == 4

    def _dealt(self, turn):
        mask = torch.randperm(4) < 2  # torch's own draws come from the key too
        seen = {"observation": {"open": mask.float(), "turn": turn}, "action_mask": mask}
        return Hand(mask, {"turn": turn}), seen


class Walk(ta.Env):
    observation_space, action_space, max_episode_steps = Box(-1, 1, (2,)), Discrete(2), 20

    def reset(self, key):
        place = ta.random.uniform(key, (2,), -0.1, 0.1)
        return place, place

    def step(self, place, action, key):
        place = (place + 0.1 * (action - 0.5) + 0.01 * ta.random.normal(key, (2,))).clamp(-1, 1)
        return place, place, place.sum(), place[0] > 0.9

    def render(self, place):
        return np.full((8, 8, 3), 128 + int(120 * place[0]), np.uint8)


class Recall(ta.Env):
    """Shows a sign at first, and pays at the end for the action that matches it."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, key):
        sign = ta.random.randint(key, (), 0, 2)
        return (sign, torch.tensor(0)), torch.stack([2.0 * sign - 1, torch.tensor(0.0)])

    def step(self, state, action, key):
        sign, count = state[0], state[1] + 1
        seen, last = torch.stack([torch.tensor(0.0), count / self.length]), count == self.length
        return (sign, count), seen, (last & (action == sign)).float(), last
