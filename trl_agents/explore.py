"""Exploration for `compose`."""

from trl_agents._parts.explore import Noise, epsilon_greedy, gaussian, ou

__all__ = ["Noise", "epsilon_greedy", "gaussian", "ou"]
