"""The few things that we need of TorchRL which it has no public name for."""

import contextlib
import importlib
from collections.abc import Iterator

from tensordict import TensorDictBase
from torch.distributions import Distribution
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import EnvBase

from trl_agents._transforms import distributional, tracing

# These modules branch on a tensor's value unless they believe that they are being compiled.
_COMPILE_FLAGS = [
    (importlib.import_module(f"torchrl.{module}"), name)
    for module, name in (
        ("objectives.ppo", "is_dynamo_compiling"),
        ("objectives.value.functional", "is_dynamo_compiling"),
        ("objectives.value.advantages", "is_dynamo_compiling"),
        ("modules.distributions.utils", "is_dynamo_compiling"),
        ("modules.distributions.continuous", "is_compiling"),
    )
]


@contextlib.contextmanager
def branch_free() -> Iterator[None]:
    """Send TorchRL down its traceable paths: on every backend, so that all draw alike."""
    changes: list[tuple[object, str, object]] = [(*flag, lambda: True) for flag in _COMPILE_FLAGS]
    changes.append((Distribution, "_validate_args", False))
    changes += distributional.TRACEABLE if tracing.in_trace() else []
    before = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


def stateless_reset(env: EnvBase) -> TensorDictBase:
    """`env.reset()`, without the checks that read a tensor's value."""
    return env._reset(None)


def stateless_step(env: EnvBase, state_and_action: TensorDictBase) -> TensorDictBase:
    """What `env.step` would put under "next", without the checks that read a tensor's value."""
    return env._step(state_and_action)


def set_filled(buffer: TensorDictReplayBuffer, size: int, cursor: int) -> None:
    """Tell a buffer about the rows that were written straight to its storage's leaves."""
    buffer.storage._len = size
    buffer.writer._cursor = cursor
