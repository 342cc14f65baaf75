"""Images of floats, or of 16 or 32 bits, as bytes. Such files don't say which value is white."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from trl_agents._base.errors import InputError

Scales = dict[str, tuple[float, float]]  # black and white, for "F" (floats) and "I" (integers)
Extremes = tuple[str, float, float]  # an image's mode, and its lowest and highest value

_DARK = 16  # images that would reach only this fraction of a usual white are on another scale


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def extremes(image: Image.Image) -> Extremes | None:
    """None for an image of bytes, which isn't even decoded."""
    if not is_deep(image):
        return None
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise InputError("An image has NaN or infinite pixels: replace them with numbers")
    return image.mode, low, high


def scales_of(images: Iterable[Extremes | None]) -> Scales:
    """From 0 to the usual white that fits them all, or else over the range that they have."""
    deep, scales = [image for image in images if image], {}
    for kind in {mode[0] for mode, *_ in deep}:
        modes, lows, highs = zip(*(x for x in deep if x[0][0] == kind), strict=True)
        high = max(highs)
        white = _usual_white(min(modes), high)  # I, if any has 32 bits
        too_dark = white > _whites(kind)[0] and 0 < high <= white / _DARK
        scales[kind] = (min(0, *lows), high if too_dark else white)
    return scales


def scale_alone(image: Image.Image) -> Scales:
    high = np.asarray(image).max() if is_deep(image) else 0
    return {image.mode[0]: (0, _usual_white(image.mode, float(high)))}


def as_bytes(image: Image.Image, scales: Scales) -> Image.Image:
    """Pillow itself would clip them at 255, whatever their range."""
    black, white = scales[image.mode[0]]
    values = (np.asarray(image, np.float64) - black).clip(0) * 255 / (white - black)
    return Image.fromarray(np.rint(values).astype(np.uint8))


def _usual_white(mode: str, high: float) -> float:
    return next((white for white in _whites(mode) if high <= white), high)


def _whites(mode: str) -> list[int]:
    return {"F": [1, 255, 65535], "I": [255, 65535]}.get(mode, [65535])
