"""Finding what an environment is made of, however it is wrapped."""

import contextlib
import itertools
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from gymnasium.vector import AsyncVectorEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_agents._torch import generators

Kind = TypeVar("Kind")

_PLAIN = (int, float, bool, str, bytes, type(None), *weakref.ProxyTypes)
_WIDEST = 100
_SHARED = (type, types.ModuleType, types.FunctionType)  # not any one environment's


def contents(root: object, widest: int | None = _WIDEST) -> list[object]:
    """`root`, and all that its attributes and containers hold, from the outside in.

    Only the first `widest` of each container: a longer one is data, or many of one thing.
    """
    found, seen = [root], {id(root)}
    for holder in found:
        for part in _held(holder, widest):
            if type(part) not in _PLAIN and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def of_kind(parts: Iterable[object], kind: type[Kind]) -> list[Kind]:
    return [part for part in parts if isinstance(part, kind)]


class SteppingParts(list[object]):
    """An environment, its wrappers, and the environments in it. A pickle leaves them out."""

    def __init__(self, env: object) -> None:
        super().__init__(part for part in contents(env) if hasattr(type(part), "step"))

    def __reduce__(self) -> tuple[object, ...]:
        return list, ()


def attributes(holder: object) -> dict[str, object]:
    try:  # not through `getattr`, which a wrapper or a proxy may pass on
        return {} if isinstance(holder, _SHARED) else object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


@contextlib.contextmanager
def with_remote_contents(env: object) -> Iterator[list[object]]:
    """Its contents, and those of a stand-in for environments that it has yet to make, or that
    live in other processes."""
    parts = contents(env)
    with contextlib.ExitStack() as stack:
        for vector in of_kind(parts, AsyncVectorEnv):
            parts += contents(stack.enter_context(vector.env_fns[0]()))
        for batched in of_kind(parts, BatchedEnvBase):
            with generators.private():  # left open: it may be the very one in use
                parts += contents(batched.create_env_fn[0](**batched.create_env_kwargs[0]))
        yield parts


def _held(holder: object, widest: int | None) -> Iterable[object]:
    if isinstance(holder, list | tuple | set | deque):
        return itertools.islice(holder, widest)
    if isinstance(holder, dict):
        return itertools.islice(holder.values(), widest)
    return attributes(holder).values()
