"""Pictures of what a generator makes, which show its progress better than numbers do."""

import math
from pathlib import Path

import torch
from PIL import Image
from tensordict import TensorDict
from torch import Tensor

from trl_agents import random
from trl_agents._datasets.source import SAMPLE, SampleForm
from trl_agents._run.engine import Engine
from trl_agents._store.files import replacing

_GRID = 64
_SMALLEST_TILE = 48


def draw_samples(engine: Engine, folder: Path) -> None:
    """If the policy makes pictures out of nothing, draw a grid: the same draws each time."""
    if not engine.agent.traits.samples:
        return
    key, members = random.key(0, engine.state["keys"].device), len(engine.members)
    for index, state in enumerate(TensorDict(engine.agent_state, [members])):
        made = engine.agent.act(state, TensorDict({}, [_GRID]), key, explore=False)[1]
        samples = made.get(SAMPLE, torch.empty(0))
        if (pictures := SampleForm(samples.shape[1:], True).as_pictures(samples)) is not None:
            member = f"-member-{index}" if members > 1 else ""
            with replacing(folder / "samples" / f"step-{engine.steps:09d}{member}.png") as file:
                _grid(pictures).save(file, "png")


def _grid(images: Tensor) -> Image.Image:
    """Floats [images, channels, height, width] side by side. Small ones are enlarged."""
    images = images[:, : 3 if images.shape[1] >= 3 else 1].detach().cpu().nan_to_num()
    low, high = min(float(images.min()), 0), max(float(images.max()), 1)
    tiles = torch.nn.functional.pad((images - low) / (high - low), (1, 1, 1, 1), value=0.5)
    columns = math.isqrt(len(tiles))
    rows = [torch.cat(list(row), -1) for row in tiles[: columns**2].split(columns)]
    pixels = (torch.cat(rows, -2) * 255).round().byte().permute(1, 2, 0).squeeze(-1)
    image, zoom = Image.fromarray(pixels.numpy()), max(1, _SMALLEST_TILE // images.shape[-1])
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
