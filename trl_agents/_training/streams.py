"""A member's random keys: one for each use. Stored runs depend on their order."""

from trl_agents import random
from trl_agents.random import Key

ACT, WARM_UP, SAMPLE, UPDATE, ENVS = range(5)


def streams(key: Key) -> Key:
    return random.split(key, 5)
