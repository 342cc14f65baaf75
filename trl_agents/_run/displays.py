"""What a run shows as it goes: its progress, and a generator's samples."""

import contextlib
import datetime
import functools
import html
import importlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text
from tensordict import TensorDict
from torch import Tensor

from trl_agents import random
from trl_agents._datasets.source import SAMPLE, SampleForm
from trl_agents._jit import reporting_compiles
from trl_agents._run.engine import Engine
from trl_agents._run.run import Callback
from trl_agents._store.files import replacing
from trl_agents._store.metrics import Row

_TRACING = "Tracing the step"
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 30.0, 0.5


_GRID = 64
_SMALLEST_TILE = 48


@dataclass
class _Standing:
    """The median return and the speed count all members."""

    first: int
    total: int

    def __post_init__(self) -> None:
        self.step, self._members, self._score = self.first, 1, "-"
        self._began = self._shown = time.monotonic()

    def note(self, rows: list[Row]) -> None:
        self.step, self._members = min(rows[0]["step"], self.total), len(rows)
        if scores := [row["return"] for row in rows if row.get("return") is not None]:
            self._score = f"{statistics.median(scores):.1f}"

    def is_due(self, seconds: float) -> bool:
        due = time.monotonic() - self._shown >= seconds
        self._shown = time.monotonic() if due else self._shown
        return due

    def __str__(self) -> str:
        parts, spent = [f"{self.step:,}/{self.total:,} steps"], time.monotonic() - self._began
        parts += [f"return {self._score}"] * (self._score != "-")
        if self.step > self.first and spent > 0:
            speed, left = (self.step - self.first) / spent, self.total - self.step
            clock = datetime.timedelta(seconds=round(left / speed if left else spent))
            parts += [
                f"{speed * self._members:,.0f} steps/s",
                f"{clock} {'left' if left else 'in all'}",
            ]
        return ", ".join(parts)


class _Cell:
    """One output of a notebook's cell, which can be rewritten. It needs no widgets."""

    def __init__(self, text: str) -> None:
        display = importlib.import_module("IPython.display").display
        self._output = display({"text/plain": text}, raw=True, display_id=True)

    def write(self, text: str, bar: str = "") -> None:
        forms = {"text/plain": text, "text/html": f"{bar}{html.escape(text)}"}
        self._output.update(forms, raw=True)


def _in_a_notebook() -> bool:
    return Console().is_jupyter


@contextlib.contextmanager
def compiling_notice(shown: bool) -> Iterator[None]:
    """In a piped log, a line names what the cache lacked. Nothing is said if it had everything."""
    with contextlib.ExitStack() as stack:
        show: Callable[[str], object] = functools.partial(print, file=sys.stderr, flush=True)
        if shown and _in_a_notebook():
            stack.callback(show := _Cell(_TRACING).write, "")
        elif shown and sys.stderr.isatty():
            status = stack.enter_context(Console(stderr=True).status(_TRACING))
            show = lambda text: status.update(Text(text))  # noqa: E731

        def report(parts: list[str]) -> None:
            named = [name for name in parts if name]
            rest = ["the rest of a step" if named else "a step"] * ("" in parts)
            show(f"Compiling {', '.join(named + rest)}")

        if shown:
            stack.enter_context(reporting_compiles(report))
        yield


@contextlib.contextmanager
def progress_bar(start: int, total: int, shown: bool) -> Iterator[list[Callback]]:
    if not shown:
        yield []
        return
    display = _notebook if _in_a_notebook() else _terminal if sys.stderr.isatty() else _log
    with display(_Standing(start, total)) as show:
        yield [show]


@contextlib.contextmanager
def _terminal(standing: _Standing) -> Iterator[Callback]:
    columns = BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(str(standing), total=standing.total, completed=standing.step)

        def show(rows: list[Row]) -> None:
            standing.note(rows)
            bar.update(task, completed=standing.step, description=str(standing))

        yield show


@contextlib.contextmanager
def _notebook(standing: _Standing) -> Iterator[Callback]:
    cell = _Cell(str(standing))

    def draw() -> None:
        bar = f'<progress value="{standing.step}" max="{standing.total}"></progress> '
        cell.write(str(standing), bar)

    def show(rows: list[Row]) -> None:
        standing.note(rows)
        if standing.is_due(_SECONDS_BETWEEN_FRAMES):
            draw()

    yield show
    draw()


@contextlib.contextmanager
def _log(standing: _Standing) -> Iterator[Callback]:
    def show(rows: list[Row]) -> None:
        standing.note(rows)
        if standing.is_due(_SECONDS_BETWEEN_LINES):
            with contextlib.suppress(OSError):  # a reader that has left is no reason to stop
                print(standing, file=sys.stderr, flush=True)

    yield show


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
