"""Trying a pure environment on random actions."""

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._envs.actions import Actions
from trl_agents._envs.batch import EnvError, Seeds
from trl_agents._envs.pure.batch import PureSource
from trl_agents._envs.spaces import MASK
from trl_agents._jit import scan
from trl_agents._torch import tables
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

_ENVS = 32


def play_randomly(source: PureSource, steps: int) -> None:
    """Raise if it gives a value outside its space."""
    envs, actions = source.open(Seeds((0,), _ENVS)), Actions.plain(source.spaces)
    like = tables.blank((_ENVS, *actions.shape), actions.dtype)

    def step(state: Nest, key: Key) -> tuple[Nest, None]:
        drawn = actions.uniform(key, like, state["observation"].get(MASK))
        return envs.step(state, actions.in_space(drawn))[0], None

    first, later = random.split(random.key(0))
    try:
        envs.check(scan(step, envs.init(first), random.split(later, steps))[0])
    except EnvError as error:
        raise InputError(f"{error}, within {steps:,} steps of random actions.") from None
