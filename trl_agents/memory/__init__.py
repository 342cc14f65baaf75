"""Where experience waits until an update learns from it. Each kind is a few pure functions."""

from trl_agents.memory._dataset import Dataset
from trl_agents.memory._interface import Memory
from trl_agents.memory._replay import Replay
from trl_agents.memory._rollout import Rollout

__all__ = ["Dataset", "Memory", "Replay", "Rollout"]
