"""`Phase`: which outputs of the loss train which weights."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from trl_agents._agent.update.epochs import Until
from trl_agents._agent.update.torch_optimizers import is_torchs
from trl_agents._base.errors import InputError
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import STEPS_IN_A_ROW
from trl_agents.optim import Optimizer, as_optimizer

Weights = nn.Module | Tensor | Iterable[nn.Module | Tensor]


@dataclass(frozen=True)
class Phase:
    """One part of an update. Phases run in order, each on the weights that the last one left.

    Args:
        objective: The output of the loss to minimise, or several to add up. None: every `loss*`.
        weights: The modules or parameters to train. None: all of them, or those of a torch
            optimizer.
        optimizer: One from `ta.optim`, or any object with its `init` and `update`. Or an Adam,
            AdamW, RMSprop or SGD from `torch.optim`, whose options are read when it is composed.
        repeat: Passes over the batch. With `minibatches`, these are epochs.
        minibatches: Shuffle the batch for each pass, and take a step on each of this many parts.
        every: Run only on each `every`-th update.
        reduction: What to do with an objective that has a value for each sample.
        sequences: Cut minibatches of whole environments, so that each keeps its time axis. False
            shuffles single steps. By default they are shuffled unless the loss may read time.
        fresh_advantages: Estimate the advantages again before each pass.
        until: From the state and a pass's mean metrics, to whether the later passes are dropped.
    """

    objective: str | Sequence[str] | None
    weights: Weights | None
    optimizer: Optimizer | torch.optim.Optimizer
    _: KW_ONLY
    repeat: int = 1
    minibatches: int = 1
    every: int = 1
    reduction: Literal["mean", "sum"] = "mean"
    sequences: bool | None = None
    fresh_advantages: bool = False
    until: Until | None = None

    def __post_init__(self) -> None:
        for name in ("repeat", "minibatches", "every"):
            object.__setattr__(self, name, checked(name, getattr(self, name), int, low=1))
        if self.repeat * self.minibatches > STEPS_IN_A_ROW:
            raise InputError(
                f"A phase takes at most {STEPS_IN_A_ROW:,} steps on a batch, not {self.repeat:,} "
                f"epochs (repeat) of {self.minibatches:,} minibatches."
            )
        if not (self.until is None or callable(self.until)):
            raise InputError("until is a function of the state and the metrics.")
        if self.reduction not in ("mean", "sum"):
            raise InputError(f"reduction is 'mean' or 'sum', not {self.reduction!r}.")
        if not is_torchs(self.optimizer):  # that is read once it is known which weights it has
            as_optimizer(self.optimizer)

    @property
    def objectives(self) -> tuple[str, ...]:
        return (self.objective,) if isinstance(self.objective, str) else tuple(self.objective or ())
