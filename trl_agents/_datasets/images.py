"""Reading a folder of images."""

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
from trl_agents._datasets.brightness import (
    Scales,
    as_bytes,
    extremes,
    is_deep,
    scale_alone,
    scales_of,
)
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import IMAGE_SIDE

T = TypeVar("T")

_USUAL_SIDE = 64
_NOT_PICTURES = ("BUFR", "GRIB", "HDF5", "MPEG")  # Pillow knows their files, and reads none
_OTHER_PICTURES = {
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".svg", ".xcf", ".exr", ".hdr", ".dcm"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),  # from cameras
}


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
    files = list(_files(folder, set()))
    images, unread = _readable(files), Counter(path.suffix.lower() for path in files)
    left_out = ", ".join(f"{unread[end]} {end}" for end in sorted(_foreign() & unread.keys()))
    advice = (
        f"Can't read {left_out} in {folder}. Convert such files to PNG or JPEG, or move them away."
    )
    if left_out or not images:
        raise InputError(advice if left_out else f"{folder} holds no images.")
    scales = scales_of(_opened(path, extremes) for path in images)
    return stack_images(
        [_opened(path, lambda x: _shrunk(upright(x), scales, size)) for path in images]
    )


def load_each_on_its_own_scale(folder: Path, size: int | None = None) -> Tensor:
    """With each deep image on a scale of its own, which stored runs may have been trained on."""

    def alone(image: Image.Image) -> Image.Image:
        return _shrunk(upright(image), scale_alone(image), size and checked("size", size, int))

    return stack_images([_opened(path, alone) for path in _readable(_files(folder, set()))])


def shrunk(image: Image.Image) -> Image.Image:
    """For `stack_images`. A deep one stays as it is, as its scale depends on the others."""
    return image.copy() if is_deep(image) else _shrunk(image, {}, None)


def stack_images(images: list[Image.Image]) -> Tensor:
    scales = scales_of(map(extremes, images))
    images = [_shrunk(image, scales, None) if is_deep(image) else image for image in images]
    if len({image.size for image in images}) > 1:
        images = [_shrunk(image, {}, _USUAL_SIDE) for image in images]
    mode = "L" if all(image.mode == "L" for image in images) else "RGB"
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def _shrunk(image: Image.Image, scales: Scales, size: int | None) -> Image.Image:
    image = as_bytes(image, scales) if is_deep(image) else _opaque(image)
    small = size is None and max(image.size) <= _USUAL_SIDE
    return image if small else ImageOps.fit(image, (size or _USUAL_SIDE,) * 2)


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links. Leaves out hidden files, and run folders with their grids of samples."""
    visited.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited and not _is_run(path):
            yield from _files(path, visited)


def _endings() -> set[str]:
    """Of the pictures that Pillow can read, with the plugins that it has now."""
    known = Image.registered_extensions().items()
    return {end for end, kind in known if kind in Image.OPEN and kind not in _NOT_PICTURES}


def _foreign() -> set[str]:
    return _OTHER_PICTURES - _endings()


def _readable(files: Iterable[Path]) -> list[Path]:
    endings = _endings()
    return [path for path in files if path.suffix.lower() in endings]


def _is_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("config.toml", "metrics.csv"))


def _opened(path: Path, use: Callable[[Image.Image], T]) -> T:
    try:
        with Image.open(path) as file:
            return use(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path} ({summary(error)}).") from error


def _opaque(image: Image.Image) -> Image.Image:
    """Grey or RGB."""
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)
