"""Target updates. TorchRL's updaters hold on to tensors, so we read them as a specification."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate

from trl_agents._base.errors import InputError


@dataclass(frozen=True)
class TargetUpdate:
    hyper: dict[str, float]

    @classmethod
    def of(cls, updater: SoftUpdate | HardUpdate) -> "TargetUpdate":
        # A subclass would have a step of its own, which we would ignore without a word.
        if type(updater) is SoftUpdate:
            return cls({"tau": 1 - updater.eps})
        if type(updater) is HardUpdate:
            return cls({"target_every": updater.value_network_update_interval})
        raise InputError(
            f"updater must be a SoftUpdate or HardUpdate, not {type(updater).__name__}."
        )

    def __call__(
        self, target: Tensor, online: Tensor, hyper: Mapping[str, Tensor], count: Tensor
    ) -> Tensor:
        """The target after the updater's step number `count`, from 1."""
        if "tau" in self.hyper:
            return target + (online - target) * hyper["tau"]
        return torch.where(count % hyper["target_every"].long() == 0, online, target)
