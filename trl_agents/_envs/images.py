"""Reading a folder of images, and drawing many as one."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trl_agents._base.errors import InputError, summary
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import IMAGE_SIDE

_USUAL_SIDE = 64
_SMALLEST_TILE = 48


def load_images(folder: str | Path, size: int | None = None) -> Tensor:
    """Every image under `folder`, as bytes [images, channels, height, width].

    They are grey if all are, and RGB otherwise, with what is transparent in white.

    Args:
        size: Scale and crop each to a square of this side. By default that is 64, unless all
            have one size that is no larger.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images.")
    size = size if size is None else checked("size", size, int, low=1, high=IMAGE_SIDE)
    images = [_read(path, size) for path in _image_files(folder, set())]
    if not images:
        raise InputError(f"{folder} holds no images.")
    return stack_images(images)


def shrunk(image: Image.Image, size: int | None = None) -> Image.Image:
    image = _plain(image)
    small = size is None and max(image.size) <= _USUAL_SIDE
    return image if small else ImageOps.fit(image, (size or _USUAL_SIDE,) * 2)


def stack_images(images: list[Image.Image]) -> Tensor:
    if len({image.size for image in images}) > 1:
        images = [shrunk(image, _USUAL_SIDE) for image in images]
    mode = "L" if all(image.mode == "L" for image in images) else "RGB"
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def _image_files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links. Leaves out hidden files, and run folders with their grids of samples."""
    visited.add(folder.resolve())
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            yield from [path] * (path.suffix.lower() in readable)
        elif path.resolve() not in visited and not _is_run(path):
            yield from _image_files(path, visited)


def _is_run(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("config.toml", "metrics.csv"))


def _read(path: Path, size: int | None) -> Image.Image:
    try:
        with Image.open(path) as file:
            return shrunk(ImageOps.exif_transpose(file), size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path} ({summary(error)}).") from error


def _plain(image: Image.Image) -> Image.Image:
    """An image of any mode, as opaque grey or RGB bytes."""
    if image.mode[0] in "IF":  # Pillow would clip these at 255, whatever their range
        values = np.asarray(image, np.float64)
        whites = {"F": [1, 255, 65535], "I": [255, 65535]}.get(image.mode, [65535])
        white = next((white for white in whites if values.max() <= white), values.max())
        return Image.fromarray(np.rint(values.clip(0) * 255 / white).astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def grid(images: Tensor) -> Image.Image:
    """Floats [images, channels, height, width] side by side. Small ones are enlarged."""
    images = images[:, : 3 if images.shape[1] >= 3 else 1].detach().cpu().nan_to_num()
    low, high = min(float(images.min()), 0), max(float(images.max()), 1)
    tiles = torch.nn.functional.pad((images - low) / (high - low), (1, 1, 1, 1), value=0.5)
    columns = math.isqrt(len(tiles))
    rows = [torch.cat(list(row), -1) for row in tiles[: columns**2].split(columns)]
    pixels = (torch.cat(rows, -2) * 255).round().byte().permute(1, 2, 0).squeeze(-1)
    image, zoom = Image.fromarray(pixels.numpy()), max(1, _SMALLEST_TILE // images.shape[-1])
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
