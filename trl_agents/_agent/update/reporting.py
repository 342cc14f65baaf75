"""What an update reports of its parts, as single numbers, and the names of those."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._torch.tree import Path
from trl_agents.optim import Tensors

GRAD_NORM = "grad_norm/"  # and then the phase's name
_STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "std": functools.partial(torch.std, correction=0),
    "min": torch.amin,
    "max": torch.amax,
}


def as_numbers(outputs: Iterable[tuple[Path, Tensor]]) -> Tensors:
    """Each scalar as it is, and the statistics of any other tensor.

    A tensor of one element or of none has them too, since on the eager backend its size may
    differ in every update, and the names must not.
    """
    found: Tensors = {}
    for path, output in outputs:
        name, value = "/".join(path), output.detach()
        if not value.ndim:
            found = joined(found, {name: value})
            continue
        value = (value.abs() if value.is_complex() else value).float()
        value = value if value.numel() else value.new_full((1,), torch.nan)
        found = joined(found, {f"{name}/{word}": of(value) for word, of in _STATISTICS.items()})
    return found


def joined(metrics: Tensors, more: Tensors) -> Tensors:
    if taken := sorted(metrics.keys() & more.keys()):
        raise InputError(f"Two metrics are named '{taken[0]}'. Rename the loss's, or the stage's.")
    return metrics | more


def summarised(name: str) -> str | None:
    """The output that a metric is a statistic of, if it is one. A team's ends with its group."""
    parts = name.split("/")
    return next(("/".join(parts[:k]) for k, x in enumerate(parts) if k and x in _STATISTICS), None)


def is_derived(name: str) -> bool:
    """Whether a metric is a gradient's norm or a statistic, and so no output itself."""
    return name.startswith(GRAD_NORM) or summarised(name) is not None


def is_loss(name: str) -> bool:
    """Whether its name says that a metric is minimised."""
    return name.startswith("loss") and not is_derived(name)
