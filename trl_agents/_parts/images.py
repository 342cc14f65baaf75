"""Telling pictures from other arrays, and the convolutions that read them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

_SMALLEST_SIDE = 16  # below this, an array is a grid of symbols or of measurements
_SMALLEST_ATARI_SIDE = 36  # what the large strides need
_MOST_COLOURS = 4


@dataclass(frozen=True)
class Picture:
    """Where a Box keeps its rows and columns. Every other axis is folded into channels."""

    shape: tuple[int, ...]
    channels_last: bool
    white: float

    @classmethod
    def of(cls, space: Space[object]) -> "Picture | None":
        if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
            return None
        white = float(space.high.max())
        whites = (1.0, 255.0) if np.dtype(space.dtype).kind == "f" else (255.0,)
        if white not in whites or space.low.min() not in (0, -1):
            return None
        picture = cls(space.shape, len(space.shape) > 2 and space.shape[-1] <= _MOST_COLOURS, white)
        return picture if min(picture.size) >= _SMALLEST_SIDE else None

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.size)


def default_convolutions(picture: Picture, layer_norm: bool) -> tuple[nn.Module, int]:
    """32@8/4, 64@4/2 and 64@3/1, or smaller strides for small pictures, and their features."""
    large = min(picture.size) >= _SMALLEST_ATARI_SIDE
    plan = ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((32, 4, 2), (64, 3, 2))
    layers, channels, size = nn.Sequential(), picture.channels, picture.size
    for width, kernel, stride in plan:
        layers.append(nn.Conv2d(channels, width, kernel, stride))
        channels, size = width, tuple((side - kernel) // stride + 1 for side in size)
        layers.extend([nn.LayerNorm([channels, *size]), nn.ReLU()] if layer_norm else [nn.ReLU()])
    return layers, channels * math.prod(size)


class Convolutions(nn.Module):
    """Pictures as an environment gives them, to `features` numbers."""

    def __init__(self, picture: Picture, layers: nn.Module, features: int) -> None:
        super().__init__()
        self.picture, self.layers, self.features = picture, layers, features

    def forward(self, pixels: Tensor) -> Tensor:
        picture = self.picture
        rows = pixels.shape[: pixels.ndim - len(picture.shape)]
        if picture.channels_last:
            pixels = pixels.movedim(-1, -3)
        pixels = pixels.reshape(-1, picture.channels, *picture.size).to(torch.float32)
        features: Tensor = self.layers(pixels / picture.white)
        return features.reshape(*rows, self.features)
