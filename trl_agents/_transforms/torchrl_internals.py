"""The few things that we need of TorchRL which it has no public name for."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import EnvBase
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import PPOLoss, hold_out_net
from torchrl.objectives.value import ValueEstimatorBase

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

_STOCK_ENTROPY = PPOLoss._get_entropy


def _entropy(loss: PPOLoss, dist: Distribution, adv_shape: torch.Size) -> Tensor:
    """When compiled, PPO also samples an entropy that has a formula, which fails with a mask."""
    if has_analytic_entropy(dist):
        return dist.entropy().unsqueeze(-1)
    return _STOCK_ENTROPY(loss, dist, adv_shape)


def _without_nan(data: TensorDictBase, in_keys: list[NestedKey]) -> TensorDictBase:
    """An estimator fills a NaN in the next observation from this one, but first looks for any."""
    data = data.copy()
    for key in in_keys:
        now, after = data.get(key, None), data.get(unravel_key(("next", key)), None)
        if all(isinstance(x, Tensor) for x in (now, after)) and now.shape == after.shape:
            data["next", key] = torch.where(after.isnan(), now, after)
    return data


def _hold_out(context: hold_out_net) -> None:
    """A lent weight is no `Parameter`, so `to_module` leaves it where `parameters` misses it."""
    tables = [table for m in context.network.modules() for table in (vars(m), m._parameters)]
    tensors = [x for table in tables for x in table.values() if isinstance(x, Tensor)]
    context.held = [x for x in tensors if x.requires_grad and x.is_leaf]
    for weight in context.held:
        weight.requires_grad_(False)


def _release(context: hold_out_net, *exception: object) -> None:
    for weight in context.held:
        weight.requires_grad_()


_REPLACEMENTS: list[tuple[object, str, object]] = [
    (hold_out_net, "__enter__", _hold_out),
    (hold_out_net, "__exit__", _release),
    (PPOLoss, "_get_entropy", _entropy),
    (ValueEstimatorBase, "_sanitize_next_obs_nan", staticmethod(_without_nan)),
]


@contextlib.contextmanager
def branch_free() -> Iterator[None]:
    """Send TorchRL down its traceable paths: on every backend, so that all draw alike."""
    changes: list[tuple[object, str, object]] = [(*flag, lambda: True) for flag in _COMPILE_FLAGS]
    changes.append((Distribution, "_validate_args", False))
    changes += _REPLACEMENTS
    changes += distributional.TRACEABLE if tracing.in_trace() else []
    before = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


def is_altered(module: nn.Module) -> bool:
    """Whether it has hooks or methods of its own, so that its class doesn't say what it does."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    foreign = any(not getattr(hook, "__module__", "").startswith("torchrl.") for hook in hooks)
    return foreign or any(inspect.isfunction(getattr(type(module), n, None)) for n in vars(module))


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
