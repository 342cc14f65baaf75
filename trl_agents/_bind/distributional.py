"""Lets TorchRL's distributional Q-learning be traced, though its code reads tensors' values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.modules import DistributionalQValueModule
from torchrl.objectives import DistributionalDQNLoss

from trl_agents._torch.patches import Function, FunctionMode, Patches


class _WithoutValues(FunctionMode):
    """For the lines of the stock loss that read values. Its network runs as it is written."""

    in_network = False

    def toggle(self, *_: object) -> None:
        self.in_network = not self.in_network

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if self.in_network:
            return func(*args, **kwargs)
        if func is Tensor.item:  # the ends of the support
            return args[0].clone()
        if func is torch.isfinite:  # it only looks in order to raise, and a run checks the loss
            return np.True_
        # `atoms[mask] -= 1` reads all atoms, and keeps the new ones where the mask is set.
        if func is Tensor.__getitem__ and _masks_atoms(*args):
            return args[0].clone()
        if func is Tensor.__setitem__ and _masks_atoms(*args[:2]):
            return args[0].copy_(torch.where(args[1], args[2], args[0]))
        return func(*args, **kwargs)


def _masks_atoms(indexed: Tensor, index: object) -> bool:
    return indexed.dtype == torch.int64 and isinstance(index, Tensor) and index.dtype == torch.bool


def _loss(stock: Function, loss: DistributionalDQNLoss, *args: object, **kwargs: object) -> object:
    with (
        _WithoutValues() as mode,
        loss.value_network.register_forward_pre_hook(mode.toggle, prepend=True),
        loss.value_network.register_forward_hook(mode.toggle),
    ):
        return stock(loss, *args, **kwargs)


def _of_one_hot_action(_: object, action: Tensor, log_probabilities: Tensor, *sizes: int) -> Tensor:
    return torch.where(action.unsqueeze(-2).bool(), log_probabilities, 0.0).sum(-1)


def _expected_value(
    stock: Function, module: Any, log_probabilities: Tensor, support: Tensor | None = None
) -> Tensor:
    """The stock method first looks for a log probability above 0."""
    atoms = (module.support if support is None else support).to(log_probabilities.device)
    if log_probabilities.shape[-2] != atoms.shape[-1]:
        return stock(module, log_probabilities, support)  # which says so
    return (log_probabilities.exp() * atoms.unsqueeze(-1)).sum(-2)


TRACEABLE = Patches()
TRACEABLE.replace(DistributionalDQNLoss, "forward", _loss)
TRACEABLE.replace(DistributionalDQNLoss, "_log_ps_a_default", _of_one_hot_action)
TRACEABLE.replace(DistributionalQValueModule, "_support_expected", _expected_value)
