"""Observation normalisation by running statistics."""

from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents._envs.pictures import Picture
from trl_agents._envs.spaces import Field, Spaces
from trl_agents._envs.teams import Group

Statistics = dict[str, dict[str, Tensor]]  # each field's count, mean and variance

LIMIT = 10.0  # in deviations: a value that was constant so far would otherwise be enormous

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
    return {"count": count, "mean": torch.zeros(shape), "variance": torch.ones(shape)}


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
    return {
        "count": count,
        "mean": old["mean"] + shift * share,
        "variance": (old["variance"] + shift * shift * share) * (1 - share) + variance * share,
    }
