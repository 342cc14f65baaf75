"""Reading images as bytes, from a folder or from Pillow.

A *deep* image has floats, or 16 or 32 bits. Its file doesn't say which value is white.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.ImageOps import exif_transpose as upright
from torch import Tensor

from trl_agents._base.errors import InputError, summary
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import IMAGE_SIDE

T = TypeVar("T")
Scales = dict[str, tuple[float, float]]  # black and white, for "F" (floats) and "I" (integers)
Extremes = tuple[str, float, float]  # an image's mode, and its lowest and highest value

_USUAL_SIDE = 64
_NOT_PICTURES = ("BUFR", "GRIB", "HDF5", "MPEG")  # Pillow knows their files, and reads none
_OTHER_PICTURES = {
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".svg", ".xcf", ".exr", ".hdr", ".dcm"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),  # from cameras
}
_WHITES = {"F": [1, 255, 65535], "I": [255, 65535]}  # the usual ones. 16 bits have only the last.
_DARK = 16  # images that would reach only this fraction of a usual white are on another scale


def load_images(folder: str | Path, size: int | None = None) -> Tensor:
    """Every image under `folder`, as bytes [images, channels, height, width].

    They are grey if all are, and RGB otherwise, with what is transparent in white. Images of
    floats share one scale, and so do those of 16 or 32 bits.

    Args:
        size: Scale and crop each to a square of this side. By default that is 64, unless all
            have one size that is no larger.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images.")
    size = size if size is None else checked("size", size, int, low=1, high=IMAGE_SIDE)
    paths = image_paths(folder)
    scales = _shared_scales(opened(path, _extremes) for path in paths)
    images = [opened(path, lambda x: shrunk(upright(x), scales, size)) for path in paths]
    return stack_images(images)


def image_paths(folder: Path) -> list[Path]:
    """Refuses a folder that has none, or has pictures that Pillow can't read."""
    files, known = list(_files(folder, set())), Image.registered_extensions().items()
    readable = {end for end, kind in known if kind in Image.OPEN and kind not in _NOT_PICTURES}
    counts = Counter(path.suffix.lower() for path in files)
    if unread := sorted(counts.keys() & (_OTHER_PICTURES - readable)):
        raise InputError(
            f"Can't read {', '.join(f'{counts[end]} {end}' for end in unread)} in {folder}. "
            "Convert such files to PNG or JPEG, or move them away."
        )
    if readable.isdisjoint(counts):
        raise InputError(f"{folder} holds no images.")
    return [path for path in files if path.suffix.lower() in readable]


def opened(path: Path, use: Callable[[Image.Image], T]) -> T:
    try:
        with Image.open(path) as file:
            return use(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path} ({summary(error)}).") from error


def for_stacking(image: Image.Image) -> Image.Image:
    """A small copy. A deep one stays as it is, as its scale depends on the others."""
    return image.copy() if _is_deep(image) else shrunk(image, {})


def stack_images(images: list[Image.Image]) -> Tensor:
    scales = _shared_scales(map(_extremes, images))
    images = [shrunk(image, scales) if _is_deep(image) else image for image in images]
    if len({image.size for image in images}) > 1:
        images = [shrunk(image, {}, _USUAL_SIDE) for image in images]
    mode = "L" if all(image.mode == "L" for image in images) else "RGB"
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def shrunk(image: Image.Image, scales: Scales, size: int | None = None) -> Image.Image:
    """As grey or RGB bytes, and a square of `size`: by default only if it is large."""
    image = _as_bytes(image, scales) if _is_deep(image) else _opaque(image)
    small = size is None and max(image.size) <= _USUAL_SIDE
    return image if small else ImageOps.fit(image, (size or _USUAL_SIDE,) * 2)


def usual_white(mode: str, high: float) -> float:
    """The first that no pixel exceeds, or else the highest pixel."""
    return next((white for white in _WHITES.get(mode, [65535]) if high <= white), high)


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links. Leaves out hidden files, and run folders with their grids of samples."""
    visited.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited and not _is_run(path):
            yield from _files(path, visited)


def _is_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("config.toml", "metrics.csv"))


def _opaque(image: Image.Image) -> Image.Image:
    """Grey or RGB."""
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in _WHITES


def _extremes(image: Image.Image) -> Extremes | None:
    """None for an image of bytes, which isn't even decoded."""
    if not _is_deep(image):
        return None
    values = np.asarray(image)
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise InputError("An image has NaN or infinite pixels: replace them with numbers")
    return image.mode, low, high


def _shared_scales(images: Iterable[Extremes | None]) -> Scales:
    """From 0 to the usual white that fits them all, or else over the range that they have."""
    deep, scales = [image for image in images if image], {}
    for kind in {mode[0] for mode, *_ in deep}:
        modes, lows, highs = zip(*(x for x in deep if x[0][0] == kind), strict=True)
        black, high = min(0, *lows), max(highs)
        white = usual_white(min(modes), high)  # I, if any has 32 bits
        if white > _WHITES[kind][0] and 0 < high <= white / _DARK:
            white = high
        scales[kind] = black, white
    return scales


def _as_bytes(image: Image.Image, scales: Scales) -> Image.Image:
    """Pillow itself would clip them at 255, whatever their range."""
    black, white = scales[image.mode[0]]
    values = (np.asarray(image, np.float64) - black).clip(0) * 255 / (white - black)
    return Image.fromarray(np.rint(values).astype(np.uint8))
