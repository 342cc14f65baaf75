"""Turns whatever the user calls data into tensors. Data takes an environment's place in a run."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils.data import Dataset

from trl_agents._base.errors import InputError
from trl_agents._datasets.images import for_stacking, load_images, stack_images
from trl_agents._envs.spaces import MOST_COLOURS, Array, Picture
from trl_agents._torch import generators

SAMPLE = "sample"

DataLike: TypeAlias = Tensor | Array | TensorDictBase | Dataset[object] | str | Path


@dataclass(frozen=True)
class SampleForm:
    """What a recipe that learns from data is told about it.

    Attributes:
        shape: That of one sample.
        unit: Whether every number is in [0, 1].
    """

    shape: tuple[int, ...]
    unit: bool

    def as_pictures(self, samples: Tensor) -> Tensor | None:
        """`samples` as [samples, channels, height, width], if they look like pictures."""
        if len(self.shape) == 2:
            return samples.unsqueeze(1)
        if len(self.shape) != 3 or Picture(self.shape).channels > MOST_COLOURS:
            return None
        return samples.movedim(-1, 1) if self.channels_last else samples

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and Picture(self.shape).channels_last


class DataSource:
    """Rows in memory. A TensorDict keeps its keys, and anything else goes under "sample"."""

    def __init__(self, data: DataLike, kwargs: Mapping[str, Any] | None = None) -> None:
        self.id = str(Path(data).expanduser().resolve()) if isinstance(data, str | Path) else None
        if set(kwargs or {}) - ({"size"} if self.id else set()):
            raise InputError("For data, env_kwargs can give only the size of a folder's images.")
        if isinstance(data, TensorDictBase):
            rows = data.reshape(-1)
        else:
            samples = load_images(self.id, **kwargs or {}) if self.id else columns_of(data, 1)[0]
            rows = TensorDict({SAMPLE: samples}, [len(samples)])
        if not len(rows):
            raise InputError("The data has no rows.")
        self.rows = rows.apply(lambda leaf: leaf.detach().cpu().contiguous())
        for key, leaf in self.rows.items(True, True):
            if leaf.is_floating_point() and not leaf.isfinite().all():
                row = int(leaf.isfinite().logical_not().nonzero()[0, 0])
                raise InputError(f"Row {row} of the data is NaN or infinite, in {key!r}.")

    @property
    def form(self) -> SampleForm:
        if SAMPLE not in self.rows:
            raise InputError(f"The data has no entry '{SAMPLE}'.")
        samples = self.rows[SAMPLE]
        unit = samples.dtype == torch.uint8 or 0 <= samples.min() <= samples.max() <= 1
        return SampleForm(tuple(samples.shape[1:]), bool(unit))

    @functools.cached_property
    def signature(self) -> list[str]:
        """A resumed run must go on with the same data."""
        return sorted(
            f"{key}: {list(leaf.shape)} with checksum "
            + hashlib.sha256(leaf.flatten().view(torch.uint8).numpy().data).hexdigest()[:12]
            for key, leaf in self.rows.items(True, True)
        )


def as_floats(samples: Tensor) -> Tensor:
    """Bytes are pixels, and are scaled to 1."""
    return samples / 255 if samples.dtype == torch.uint8 else samples.float()


def columns_of(data: object, count: int) -> list[Tensor]:
    """The samples of `data`, then their labels, up to `count` columns."""
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        return [torch.as_tensor(data)]
    if isinstance(data, tuple):
        return [columns_of(part, 1)[0] for part in data[:count]]
    if not (isinstance(data, Dataset) and hasattr(data, "__len__")):
        raise InputError(
            "Data is a tensor, a Dataset with a length, or a folder of images, not "
            f"{type(data).__name__}."
        )
    with generators.private(0):  # so that random transforms give the same data each time
        items = iter(data) if hasattr(data, "__iter__") else map(data.__getitem__, range(len(data)))
        rows = [
            [for_stacking(x) if isinstance(x, Image.Image) else x for x in row[:count]]
            for row in (item if isinstance(item, tuple | list) else (item,) for item in items)
        ]
    if not rows:
        raise InputError("The data has no rows.")
    try:
        return [_stacked(list(column)) for column in zip(*rows, strict=True)]
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The Dataset's items must be arrays of one shape: {error}") from error


def _stacked(values: list[Any]) -> Tensor:
    if isinstance(values[0], Image.Image):
        return stack_images(values)
    return torch.stack([torch.as_tensor(value) for value in values])
