"""Telling pictures from other arrays."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

MOST_COLOURS = 4
_SMALLEST_SIDE = 16  # below this, an observation is a grid of symbols or of measurements


@dataclass(frozen=True)
class Picture:
    """Where a shape keeps its rows and columns. Every other axis is folded into channels."""

    shape: tuple[int, ...]
    white: float = 1.0

    @classmethod
    def of(cls, space: Space[object]) -> "Picture | None":
        if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
            return None
        white = float(space.high.max())
        whites = (1.0, 255.0) if np.dtype(space.dtype).kind == "f" else (255.0,)
        if white not in whites or space.low.min() not in (0, -1):
            return None
        picture = cls(space.shape, white)
        return picture if min(picture.size) >= _SMALLEST_SIDE else None

    @property
    def channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[-1] <= MOST_COLOURS < self.shape[-3]

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels(self) -> int:
        colours = self.shape[-1:] if self.channels_last else self.shape[-3:-2]
        return math.prod((*self.shape[:-3], *colours))
