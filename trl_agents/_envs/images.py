"""Reading a folder of images, and drawing many as one."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trl_agents._base.errors import InputError, summary
from trl_agents._settings.fields import checked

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
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in readable
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise InputError(f"{folder} holds no images.")
    side = _USUAL_SIDE if size is None else checked("size", size, int, low=1)
    images = [_read(path, side, keep_small=size is None) for path in paths]
    if len({image.size for image in images}) > 1:
        images = [ImageOps.fit(image, (side, side)) for image in images]
    mode = "L" if all(image.mode == "L" for image in images) else "RGB"
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def _read(path: Path, side: int, keep_small: bool) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = plain(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path} ({summary(error)}).") from error
    return image if keep_small and max(image.size) <= side else ImageOps.fit(image, (side, side))


def plain(image: Image.Image) -> Image.Image:
    """An image of any mode, as opaque grey or RGB bytes."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def grid(images: Tensor) -> Image.Image:
    """Floats [images, 1 or 3, height, width] side by side. Small ones are enlarged."""
    images = images.detach().cpu().nan_to_num()
    low, high = min(float(images.min()), 0), max(float(images.max()), 1)
    tiles = torch.nn.functional.pad((images - low) / (high - low), (1, 1, 1, 1), value=0.5)
    columns = math.isqrt(len(tiles))
    rows = [torch.cat(list(row), -1) for row in tiles[: columns**2].split(columns)]
    pixels = (torch.cat(rows, -2) * 255).round().byte().permute(1, 2, 0).squeeze(-1)
    image, zoom = Image.fromarray(pixels.numpy()), max(1, _SMALLEST_TILE // images.shape[-1])
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
