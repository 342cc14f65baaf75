"""A progress bar with the return and the speed. Silent unless its stream is a terminal."""

import contextlib
import statistics
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from trl_agents._runs.run import Callback
from trl_agents._runs.storage.folder import Row


@contextlib.contextmanager
def compiling_notice(shown: bool) -> Iterator[None]:
    if not (shown and sys.stderr.isatty()):
        yield
        return
    with Console(stderr=True).status("Compiling, which is slow only the first time"):
        yield


@contextlib.contextmanager
def progress_bar(start: int, total: int, shown: bool) -> Iterator[list[Callback]]:
    if not (shown and sys.stderr.isatty()):
        yield []
        return
    columns = (
        TextColumn("{task.completed:,}/{task.total:,}"),
        BarColumn(),
        TextColumn("return {task.fields[score]}"),
        TextColumn("{task.fields[speed]} steps/s"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("", total=total, completed=start, score="-", speed="-")

        def show(rows: list[Row]) -> None:
            bar.update(task, completed=rows[0]["step"])
            if speed := bar.tasks[0].speed:
                bar.update(task, speed=f"{speed * len(rows):,.0f}")
            if scores := [row["return"] for row in rows if row.get("return") is not None]:
                bar.update(task, score=f"{statistics.median(scores):.1f}")

        yield [show]
