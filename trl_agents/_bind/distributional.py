"""Lets TorchRL's distributional Q-learning be traced, though its code reads tensors' values."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.modules import DistributionalQValueModule
from torchrl.objectives import DistributionalDQNLoss

from trl_agents._torch.patches import Patches

# Each function, and the value that its `if` has when the input is sound.
_GUARDS = {
    (DistributionalDQNLoss, "forward"): True,  # the targets are finite
    (DistributionalQValueModule, "_support_expected"): False,  # a log probability is above 0
}
_SOUND = {inspect.unwrap(getattr(*place)).__code__: value for place, value in _GUARDS.items()}
# Other modes, between us and the caller.
_PASSED_THROUGH = ("torch.", *(f"trl_agents.{name}." for name in ("_bind", "_jit", "_torch")))


class _WithoutValues(TorchFunctionMode):
    """It changes only what the stock lines themselves do, and not the networks that they call."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        indexes = func in (Tensor.__getitem__, Tensor.__setitem__)
        by_mask = indexes and isinstance(args[1], Tensor) and args[1].dtype == torch.bool
        if (by_mask or func in (Tensor.item, Tensor.__bool__)) and (code := _caller()) in _SOUND:
            if func is Tensor.__bool__:
                return _SOUND[code]
            if func is Tensor.__setitem__:  # `x[mask] -= 1` read all of x, and keeps some
                return args[0].copy_(torch.where(args[1], args[2], args[0]))
            return args[0].clone()
        return func(*args, **kwargs or {})


def _caller() -> Any:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return frame.f_code


def _without_values(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
    with _WithoutValues():
        return stock(*args, **kwargs)


def _of_one_hot_action(_: object, action: Tensor, log_probabilities: Tensor, *sizes: int) -> Tensor:
    return torch.where(action.unsqueeze(-2).bool(), log_probabilities, 0.0).sum(-1)


TRACEABLE = Patches()
TRACEABLE.replace(DistributionalDQNLoss, "_log_ps_a_default", _of_one_hot_action)
for _place in _GUARDS:
    TRACEABLE.replace(*_place, _without_values)
