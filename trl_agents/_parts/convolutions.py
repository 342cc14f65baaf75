"""The convolutions that read pictures."""

import math

import torch
from torch import Tensor, nn

from trl_agents._envs.pictures import Picture

_SMALLEST_ATARI_SIDE = 36  # what the large strides need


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
