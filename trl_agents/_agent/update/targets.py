"""TorchRL's target updaters as pure functions."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate

from trl_agents import schedules
from trl_agents._base.errors import InputError
from trl_agents.optim import Tensors


@dataclass(frozen=True)
class TargetUpdate:
    """TorchRL's updaters hold on to tensors, so we read them as a specification."""

    updater: SoftUpdate | HardUpdate

    def __post_init__(self) -> None:
        # A subclass would have a step of its own, which we would ignore without a word.
        if (kind := type(self.updater)) not in (SoftUpdate, HardUpdate):
            raise InputError(f"updater must be a SoftUpdate or HardUpdate, not {kind.__name__}.")

    @property
    def hyper(self) -> dict[str, float]:
        if isinstance(self.updater, SoftUpdate):
            return {"tau": 1 - self.updater.eps}
        return {"target_every": self.updater.value_network_update_interval}

    def __call__(
        self, targets: Tensors, online: Tensors, hyper: schedules.Hyper, count: Tensor
    ) -> Tensors:
        """The targets after the updater's step number `count`, from 1."""
        if isinstance(self.updater, SoftUpdate):
            return {name: x + (online[name] - x) * hyper["tau"] for name, x in targets.items()}
        due = count % hyper["target_every"].long() == 0
        return {name: torch.where(due, online[name], x) for name, x in targets.items()}
