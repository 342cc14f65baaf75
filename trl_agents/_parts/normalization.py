"""Normalisation of observations and returns by running statistics."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_agents._envs.spaces import Field, Spaces
from trl_agents._envs.teams import Group
from trl_agents._parts.images import Picture

Statistics = dict[str, dict[str, Tensor]]  # each field's count, mean and variance

_LIMIT = 10.0  # in deviations: a value that was constant so far would otherwise be enormous

COUNTED = ("collector", "counted")  # where a batch has this, the rows that are real


class Normalizer:
    """Standardises each Box of an observation that isn't a picture."""

    def __init__(self, spaces: Spaces) -> None:
        spaces = spaces.each if isinstance(spaces, Group) else spaces  # whatever its size
        boxes = [f for f in spaces.inputs if isinstance(f.space, Box) and not Picture.of(f.space)]
        self.fields: dict[str, Field] = {field.name: field for field in boxes}

    def init(self) -> Statistics:
        return {name: _unseen(field.shape) for name, field in self.fields.items()}

    def update(self, statistics: Statistics, batch: TensorDictBase) -> Statistics:
        real = _real_rows(batch)
        return {
            name: _merged(statistics[name], batch[f.key].reshape((-1, *f.shape)).float(), real)
            for name, f in self.fields.items()
        }

    def apply(self, statistics: Statistics, observation: TensorDictBase) -> TensorDictBase:
        result = observation.copy()
        for name, field in self.fields.items():
            mean, variance = statistics[name]["mean"], statistics[name]["variance"]
            standard = (observation[field.key] - mean) * (variance + 1e-8).rsqrt()
            result[field.key] = standard.clamp(-_LIMIT, _LIMIT)
        return result


@dataclass(frozen=True)
class ReturnScale:
    """Divides rewards by the deviation of the value targets so far, in the rewards' own units.

    The critic then learns numbers near 1, whatever the task pays. The mean stays in, since taking
    it out would change whether it pays to end an episode.
    """

    reward: NestedKey
    value_target: NestedKey

    def init(self) -> dict[str, Tensor]:
        return _unseen(())

    def apply(self, statistics: Mapping[str, Tensor], batch: TensorDictBase) -> TensorDictBase:
        result = batch.copy()
        result["next", self.reward] = batch["next", self.reward] / self._scale(statistics)
        return result

    def update(self, statistics: Mapping[str, Tensor], batch: TensorDictBase) -> dict[str, Tensor]:
        """`batch` has targets, estimated from the rewards that `apply` gave."""
        targets, real = batch[self.value_target] * self._scale(statistics), _real_rows(batch)
        if real is not None:
            real = real.reshape(-1, 1).expand(-1, targets.numel() // real.numel())
        return _merged(statistics, targets.reshape(-1), real)

    @staticmethod
    def _scale(statistics: Mapping[str, Tensor]) -> Tensor:
        # Returns that have all been alike have no deviation, and would become enormous.
        least = statistics["mean"].abs() / _LIMIT
        scale = torch.maximum(statistics["variance"].sqrt(), least)
        return torch.where(scale > 1e-8, scale, 1.0)


def _unseen(shape: tuple[int, ...]) -> dict[str, Tensor]:
    count = torch.zeros((), dtype=torch.int64)
    return {"count": count, "mean": torch.zeros(shape), "variance": torch.ones(shape)}


def _real_rows(batch: TensorDictBase) -> Tensor | None:
    real: Tensor | None = batch.get(COUNTED, batch.get(("collector", "mask"), None))
    return real


def _merged(old: Mapping[str, Tensor], rows: Tensor, real: Tensor | None) -> dict[str, Tensor]:
    added = len(rows) if real is None else real.sum()

    def average(values: Tensor) -> Tensor:
        if real is None:
            return values.mean(0)
        kept = torch.where(real.reshape(-1, *[1] * (values.ndim - 1)), values, 0.0)
        return kept.sum(0) / real.sum().clamp(min=1)

    count = old["count"] + added
    share, mean = added / count.clamp(min=1), average(rows)
    shift, variance = mean - old["mean"], average((rows - mean).square())
    return {
        "count": count,
        "mean": old["mean"] + shift * share,
        "variance": (old["variance"] + shift * shift * share) * (1 - share) + variance * share,
    }
