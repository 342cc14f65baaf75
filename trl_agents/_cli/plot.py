"""`trl-agents plot`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from trl_agents._base.errors import InputError
from trl_agents._cli.flags import parse
from trl_agents._cli.report import print_table


@dataclass
class Options:
    """Draw learning curves as the interquartile mean over seeds, with 95% intervals.
    Runs that differ only in their seeds make one curve."""

    dirs: tyro.conf.Positional[list[Path]]
    """Run folders, or folders that hold some, such as a sweep's."""
    out: Path
    """A .png, .svg or .pdf file."""
    x: Literal["steps", "time"] = "steps"
    """The horizontal axis."""
    y: str | None = None
    """A column of metrics.csv. By default return or, if a run is offline, eval_return."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "plot", arguments)
    if not options.dirs:
        raise InputError("Give at least one run folder.")

    from trl_agents._tools.plot.curves import read_curves, usual_column
    from trl_agents._tools.plot.drawing import X_COLUMNS, check_figure, draw_curves

    check_figure(options.out)
    x = X_COLUMNS[options.x]
    y = options.y or usual_column(options.dirs)
    curves = [(curve, curve.band()) for curve in read_curves(options.dirs, x, y)]
    draw_curves(curves, x, y, options.out)
    print_table(
        ["environment", "run", "seeds", x, f"final {y}", "95% interval"],
        [
            [
                curve.env,
                curve.label,
                len(curve.seeds),
                f"{band.x[-1]:,.0f}",
                f"{band.middle[-1]:.5g}",
                f"{band.low[-1]:.5g} to {band.high[-1]:.5g}" if len(curve.seeds) > 1 else "",
            ]
            for curve, band in curves
        ],
    )
