"""Schedules for learning rates and exploration."""

from trl_agents._parts.schedules import cosine, exponential, linear

__all__ = ["cosine", "exponential", "linear"]
