"""Observation normalisation by running statistics."""

from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents._envs.pictures import Picture
from trl_agents._envs.spaces import Field, Spaces
from trl_agents._envs.teams import Group

Statistics = dict[str, dict[str, Tensor]]  # each field's count, mean, variance and `LOST`

LIMIT = 10.0  # in deviations: a value that was constant so far would otherwise be enormous

# What rounding took from the mean and the variance. After a million batches, that can be all that
# one more adds. Float64 would do too, but not every device has it.
LOST = ("mean_lost", "variance_lost")

COUNTED = ("collector", "counted")  # where a batch has this, the rows that are real


class Normalizer:
    """Standardises each Box of an observation that isn't a picture."""

    def __init__(self, spaces: Spaces) -> None:
        spaces = spaces.each if isinstance(spaces, Group) else spaces  # whatever its size
        boxes = [f for f in spaces.inputs if isinstance(f.space, Box) and not Picture.of(f.space)]
        self.fields: dict[str, Field] = {field.name: field for field in boxes}

    def init(self) -> Statistics:
        return {name: unseen(field.shape) for name, field in self.fields.items()}

    def update(self, statistics: Statistics, batch: TensorDictBase) -> Statistics:
        real = real_rows(batch)
        return {
            name: merged(statistics[name], batch[f.key].reshape((-1, *f.shape)).float(), real)
            for name, f in self.fields.items()
        }

    def apply(self, statistics: Statistics, observation: TensorDictBase) -> TensorDictBase:
        result = observation.copy()
        for name, field in self.fields.items():
            mean, variance = statistics[name]["mean"], statistics[name]["variance"]
            standard = (observation[field.key] - mean) * (variance + 1e-8).rsqrt()
            result[field.key] = standard.clamp(-LIMIT, LIMIT)
        return result


def unseen(shape: tuple[int, ...]) -> dict[str, Tensor]:
    count = torch.zeros((), dtype=torch.int64)
    zeros = {name: torch.zeros(shape) for name in ("mean", *LOST)}
    return {"count": count, "variance": torch.ones(shape)} | zeros


def real_rows(batch: TensorDictBase) -> Tensor | None:
    real: Tensor | None = batch.get(COUNTED, batch.get(("collector", "mask"), None))
    return real


def merged(old: Mapping[str, Tensor], rows: Tensor, real: Tensor | None) -> dict[str, Tensor]:
    added = len(rows) if real is None else real.sum()

    def average(values: Tensor) -> Tensor:
        if real is None:
            return values.mean(0)
        kept = torch.where(real.reshape(-1, *[1] * (values.ndim - 1)), values, 0.0)
        return kept.sum(0) / real.sum().clamp(min=1)

    count = old["count"] + added
    share, mean = added / count.clamp(min=1), average(rows)
    shift, variance = mean - old["mean"], average((rows - mean).square())
    before = torch.where(share < 1, old["variance"], 0.0)  # the first 1 would swamp a tiny one
    growth = (variance + shift * shift * (1 - share) - before) * share
    new = {"count": count}
    new["mean"], new["mean_lost"] = _kahan(old["mean"], shift * share + old["mean_lost"])
    new["variance"], new["variance_lost"] = _kahan(before, growth + old["variance_lost"])
    return new


def _kahan(total: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum, and what it lacks of `term`."""
    rounded = total + term
    return rounded, term - (rounded - total)
