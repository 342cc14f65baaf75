"""The few things that we need of TorchRL which it has no public name for."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict import nn as modes
from tensordict.nn import CompositeDistribution
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import EnvBase
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.modules.tensordict_module.rnn import recurrent_mode_state_manager
from torchrl.objectives import A2CLoss, PPOLoss, hold_out_net
from torchrl.objectives.value import ValueEstimatorBase, functional

from trl_agents._bind import distributional
from trl_agents._torch import context
from trl_agents._torch.patches import Function, Patches


def _entropy(
    stock: Function, loss: PPOLoss | A2CLoss, dist: Distribution, *args: object, **kwargs: object
) -> Tensor:
    """When compiled, PPO also samples an entropy that has a formula, which fails with a mask.

    A2C always samples that of a composite, which fails with a discrete part.
    """
    as_one = isinstance(dist, CompositeDistribution) and not getattr(
        loss, "_entropy_coeff_map", None
    )
    parts = list(dist.dists.values()) if as_one else [dist]  # type: ignore[attr-defined]
    if not all(map(has_analytic_entropy, parts)):
        return stock(loss, dist, *args, **kwargs)
    each = (
        x.entropy().reshape(*dist.batch_shape, -1).sum(-1) if as_one else x.entropy() for x in parts
    )
    return functools.reduce(torch.add, each).unsqueeze(-1)


def _without_nan(_: Function, data: TensorDictBase, in_keys: list[NestedKey]) -> TensorDictBase:
    """An estimator fills a NaN in the next observation from this one, but first looks for any."""
    data = data.copy()
    for key in in_keys:
        now, after = data.get(key, None), data.get(unravel_key(("next", key)), None)
        if all(isinstance(x, Tensor) for x in (now, after)) and now.shape == after.shape:
            data["next", key] = torch.where(after.isnan(), now, after)
    return data


def _discounts(stock: Function, like: Tensor, ratio: Tensor | float, thr: float) -> Tensor:
    """When compiled, it writes the first 1 through an expanded `ratio`, so that all are 1."""
    return stock(like, ratio * torch.ones_like(like), thr)


def _hold_out(_: Function, held_out: hold_out_net) -> None:
    """A bound weight is no `Parameter`, so `to_module` leaves it where `parameters` misses it."""
    tables = [table for m in held_out.network.modules() for table in (vars(m), m._parameters)]
    tensors = [x for table in tables for x in table.values() if isinstance(x, Tensor)]
    held_out.held = [x for x in tensors if x.requires_grad and x.is_leaf]
    for weight in held_out.held:
        weight.requires_grad_(False)


def _release(_: Function, held_out: hold_out_net, *exception: object) -> None:
    for weight in held_out.held:
        weight.requires_grad_()


def _unvalidated(stock: Function, dist: Distribution, *args: object, **kwargs: object) -> None:
    vars(dist).setdefault("_validate_args", False)  # unless its arguments ask for it
    stock(dist, *args, **kwargs)


def _sample_validated_if_asked(stock: Function, dist: Distribution, value: Tensor) -> None:
    if vars(dist).get("_validate_args"):
        stock(dist, value)


_BRANCH_FREE = Patches()
_BRANCH_FREE.replace(hold_out_net, "__enter__", _hold_out)
_BRANCH_FREE.replace(hold_out_net, "__exit__", _release)
_BRANCH_FREE.replace(PPOLoss, "_get_entropy", _entropy)
_BRANCH_FREE.replace(A2CLoss, "get_entropy_bonus", _entropy)
_BRANCH_FREE.replace(ValueEstimatorBase, "_sanitize_next_obs_nan", _without_nan)
_BRANCH_FREE.replace(functional, "_geom_series_like", _discounts)
_BRANCH_FREE.replace(Distribution, "__init__", _unvalidated)
_BRANCH_FREE.replace(Distribution, "_validate_sample", _sample_validated_if_asked)
# These modules branch on a tensor's value unless they believe that they are being compiled.
for _module, _flag in (
    ("objectives.ppo", "is_dynamo_compiling"),
    ("objectives.value.functional", "is_dynamo_compiling"),
    ("objectives.value.advantages", "is_dynamo_compiling"),
    ("modules.distributions.utils", "is_dynamo_compiling"),
    ("modules.distributions.continuous", "is_compiling"),
):
    _BRANCH_FREE.replace(importlib.import_module(f"torchrl.{_module}"), _flag, lambda _: True)

# While any thread compiles, the stock methods use one recurrent mode for all.
_OWN_MODES, _RECURRENT = Patches(), type(recurrent_mode_state_manager)
_OWN_MODES.replace(_RECURRENT, "get_mode", lambda _, manager: manager._context_mode.get())
_OWN_MODES.replace(_RECURRENT, "set_mode", lambda _, manager, mode: manager._context_mode.set(mode))


@contextlib.contextmanager
def own_modes() -> Iterator[None]:
    """The modes that are set meanwhile, such as the exploration type, are this thread's alone."""
    with (
        _OWN_MODES.applied(),
        modes.set_interaction_type(modes.interaction_type(), thread_local=True),
        modes.set_skip_existing(modes.skip_existing(), thread_local=True),
        modes.set_composite_lp_aggregate(modes.composite_lp_aggregate(), thread_local=True),
    ):
        yield


@contextlib.contextmanager
def branch_free() -> Iterator[None]:
    """Send TorchRL down its traceable paths: on every backend, so that all draw alike."""
    traceable = distributional.TRACEABLE.applied(context.in_trace() or None)
    with own_modes(), _BRANCH_FREE.applied(), traceable:
        yield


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
