"""Drawing learning curves: a panel for each environment."""

import contextlib
import functools
import io
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from trl_agents._base.errors import InputError, notify, require
from trl_agents._base.text import printable
from trl_agents._run.run import Run
from trl_agents._store.files import replacing
from trl_agents._tools.plot.curves import (
    ENOUGH_SEEDS,
    Band,
    Curve,
    as_runs,
    read_curves,
    usual_column,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = (".png", ".svg", ".pdf")
X_COLUMNS = {"steps": "step", "time": "seconds"}
_AXES = {"step": "Steps", "seconds": "Seconds of training"}
_NAMES = {"return": "Training return", "eval_return": "Greedy return"}
_COLUMNS, _MOST_IN_A_PANEL = 3, 8
_ROUGH = f"Below {ENOUGH_SEEDS} seeds the interval is rough: it assumes a normal spread."


def plot(
    *runs: Run | str | Path, x: Literal["steps", "time"] = "steps", y: str | None = None
) -> "Figure":
    """Learning curves as a Matplotlib figure: the interquartile mean over seeds, with an interval.

    Runs that differ only in their seeds make one curve, and each environment gets a panel. The
    interquartile mean averages the middle half of the seeds, as in Agarwal and others, "Deep
    Reinforcement Learning at the Edge of the Statistical Precipice" (2021). The 95% interval is a
    percentile bootstrap or, below 10 seeds, Student's t with Yuen's standard error.

    Args:
        runs: What `train` gave, run folders, or folders that hold some.
        x: The horizontal axis.
        y: A column of the metrics. By default "return" or, if a run is offline, "eval_return".
    """
    given = as_runs(runs, "plot")
    if x not in X_COLUMNS:
        raise InputError(f"x is 'steps' or 'time', not {x!r}.")
    require("matplotlib", "plot")
    y = y or usual_column(given)
    curves = [(curve, curve.band()) for curve in read_curves(given, X_COLUMNS[x], y)]
    with plain_text():
        return shown_in_notebooks(_figure(curves, X_COLUMNS[x], y))


def shown_in_notebooks(figure: "Figure") -> "Figure":
    """A notebook draws a figure only once pyplot has made one, unless it can draw itself."""
    vars(figure)["_repr_png_"] = functools.partial(_as_png, figure)
    return figure


def _as_png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def check_figure(path: Path) -> None:
    require("matplotlib", "plot")
    if path.suffix.lower() not in FIGURES:
        raise InputError(f"A figure is a .png, .svg or .pdf file, not {path}.")


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """Matplotlib would take what stands between two $ for a formula."""
    markup = ("text.parse_math", "text.usetex", "axes.formatter.use_mathtext")
    with require("matplotlib", "plot").rc_context(dict.fromkeys(markup, False)):
        yield


def draw_curves(curves: list[tuple[Curve, Band]], x: str, y: str, path: Path) -> None:
    with plain_text():
        figure = _figure(curves, x, y)
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def _figure(curves: list[tuple[Curve, Band]], x: str, y: str) -> "Figure":
    envs = list(dict.fromkeys(curve.env for curve, _ in curves))
    panels = {env: [entry for entry in curves if entry[0].env == env] for env in envs}
    titles = {env: printable(env) for env in envs}
    for env, panel in panels.items():
        if len(panel) > _MOST_IN_A_PANEL:
            titles[env] += f": highest {_MOST_IN_A_PANEL} of {len(panel)}"
            panels[env] = sorted(panel, key=lambda entry: -entry[1].middle[-1])[:_MOST_IN_A_PANEL]
    labels = list(dict.fromkeys(curve.label for panel in panels.values() for curve, _ in panel))
    legend_lines = max(map(len, panels.values()))
    columns, rows = min(len(envs), _COLUMNS), math.ceil(len(envs) / _COLUMNS)
    size = (max(6.5, 4.8 * columns), (3.8 + 0.2 * legend_lines) * rows)
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    ticker = require("matplotlib.ticker", "plot")
    for number, env in enumerate(envs, 1):
        axes = figure.add_subplot(rows, columns, number)
        for curve, band in panels[env]:
            lap, colour = divmod(labels.index(curve.label), 10)  # the same in every panel
            style = {"color": f"C{colour}", "linestyle": ("-", "--", ":")[lap % 3]}
            label = textwrap.fill(f"{printable(curve.label)} (n={len(curve.seeds)})", 60)
            label = f" {label}" if label.startswith("_") else label  # or the legend would omit it
            axes.plot(band.x, band.middle, label=label, marker="o" * (len(band.x) == 1), **style)
            axes.fill_between(band.x, band.low, band.high, color=f"C{colour}", alpha=0.18, lw=0)
        if any(curve.is_rough for curve, _ in panels[env]):
            axes.set_ylim(*_limits(panels[env]))
        axes.set(title=titles[env], xlabel=_AXES[x], ylabel=_NAMES.get(y, y))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(0, -0.17))
    caption = "Interquartile mean over n seeds, with a 95% interval"
    if any(curve.is_rough for curve, _ in curves):
        caption += f"\n{_ROUGH}"
        notify(f"{_ROUGH} For more, train with --seeds {ENOUGH_SEEDS}.")
    if any(len(curve.seeds) > 1 for curve, _ in curves):
        figure.supxlabel(caption, fontsize="small", color="0.35")
    return figure


def _limits(panel: list[tuple[Curve, Band]]) -> tuple[float | None, float | None]:
    """Around all the seeds: the interval of two or three can be so wide as to flatten them."""
    values = np.concatenate([rows[:, 1] for curve, _ in panel for rows in curve.seeds.values()])
    margin = 0.15 * np.ptp(values)
    return (values.min() - margin, values.max() + margin) if margin else (None, None)
