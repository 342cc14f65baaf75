"""A comparison as tables in plain text, Markdown or LaTeX, as CSV, and as a figure."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trl_agents._base.errors import InputError, require
from trl_agents._base.text import aligned, as_cell, printable
from trl_agents._store.files import replacing
from trl_agents._tools.compare.results import Interval, Results, Score
from trl_agents._tools.plot.drawing import FIGURES, plain_text, shown_in_notebooks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_METHODS = 6  # in a figure
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # which `\\` would take for its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first has the headings


def check_out(path: Path) -> None:
    if path.suffix.lower() in FIGURES:
        require("matplotlib", "plot")
    elif path.suffix.lower() not in _TEXTS:
        raise InputError(f"A comparison is a {', '.join([*FIGURES, *_TEXTS])} file, not {path}.")


def write(results: Results, path: Path) -> None:
    check_out(path)
    kind = path.suffix.lower()
    with replacing(path) as partial:
        if kind in _TEXTS:
            partial.write_text(_TEXTS[kind](results), "utf-8", "backslashreplace")
        else:
            as_figure(results).savefig(partial, format=kind[1:], dpi=130)


def as_text(results: Results) -> str:
    parts = [f"{table.title}\n{aligned(table.rows)}" for table in _tables(results)]
    return "\n\n".join([*parts, "\n".join(map(printable, results["notes"]))]).strip()


def _tables(results: Results) -> Iterator[Table]:
    def table(title: str, rows: Sequence[Any], *columns: str) -> list[Table]:
        lines = [[*(_text(row[name]) for name in columns), _interval(row)] for row in rows]
        headings = [name.upper() if name == "iqm" else name for name in columns]
        return [Table(printable(title), [[*headings, "95% interval"], *lines])] if rows else []

    count = len(results["tasks"])
    tasks = f"{count} tasks" if count > 1 else "1 task"
    of_cells = "env", "method", "seeds", "steps", "iqm"
    yield from table(f"Final {results['column']}", results["cells"], *of_cells)
    yield from table(f"Normalised score over {tasks}", results["overall"], "method", "iqm")
    of_pairs = "method", "over", "probability"
    yield from table("Probability of improvement", results["improvement"], *of_pairs)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value + 0.0:.4g}"
    return (
        "" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))
    )


def _interval(row: Interval) -> str:
    return "" if row["low"] is None else f"{_text(row['low'])} to {_text(row['high'])}"


def _as_markdown(results: Results) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!@:]", r"\\\g<0>", printable(text))

    parts = []
    for title, (headings, *rows) in _tables(results):
        lines = (headings, ["---"] * len(headings), *rows)
        parts += [f"## {escaped(title)}"]
        parts += ["\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)]
    return "\n\n".join([*parts, *map(escaped, results["notes"])]) + "\n"


def _as_latex(results: Results) -> str:
    def escaped(text: str) -> str:
        return printable(text).translate(str.maketrans(_LATEX))

    parts = []
    for title, rows in _tables(results):
        headings, *lines = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(title)}}}"]
        opening += [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\hline", headings, r"\hline"]
        parts += ["\n".join([*opening, *lines, r"\hline", r"\end{tabular}", r"\end{table}"])]
    return "\n\n".join([*parts, *map(escaped, results["notes"])]) + "\n"


def _as_csv(results: Results) -> str:
    file, scores = io.StringIO(), results["scores"]
    rows = [list(Score.__annotations__), *(map(as_cell, row.values()) for row in scores)]
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


_TEXTS: dict[str, Callable[[Results], str]] = {
    ".csv": _as_csv,
    ".md": _as_markdown,
    ".tex": _as_latex,
}


@plain_text()
def as_figure(results: Results) -> "Figure":
    if not results["overall"]:
        raise InputError(f"There is nothing to draw. {' '.join(results['notes'])}")
    best = {row["method"]: row for row in results["overall"][:MOST_METHODS]}
    pairs = {
        f"{row['method']} over {row['over']}": row
        for row in results["improvement"]
        if row["over"] in best
    }
    size = (5 * (2 + bool(pairs)), max(3.8, 0.4 * len(pairs)))
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    means, profiles, *chances = figure.subplots(1, 2 + bool(pairs))
    _draw_estimates(means, best, "iqm", [f"C{k}" for k in range(len(best))])
    count = len(results["overall"])
    title = "Interquartile mean" + f": highest {len(best)} of {count}" * (count > len(best))
    means.set(title=title, xlabel="Normalised score")
    for method in best:
        levels: list[Any] = results["profiles"][method]
        above, share, low, high = (
            [x[n] for x in levels] for n in ("above", "share", "low", "high")
        )
        (line,) = profiles.plot(above, share)
        if None not in low:
            profiles.fill_between(above, low, high, color=line.get_color(), alpha=0.18, lw=0)
    profiles.set(title="Performance profile", xlabel="Normalised score", ylabel="Share above it")
    for axes in chances:
        _draw_estimates(axes, pairs, "probability", ["0.25"] * len(pairs))
        axes.axvline(0.5, color="0.6", linestyle="--", linewidth=1)
        axes.set(title="Probability of improvement", xlim=(-0.03, 1.03))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    caption = [f"Tasks: {len(results['tasks'])}. Intervals are 95%.", *results["notes"]]
    text = textwrap.fill(printable(" ".join(caption)), 15 * size[0], max_lines=4)
    figure.supxlabel(text, fontsize="small", color="0.35")
    return shown_in_notebooks(figure)


def _draw_estimates(axes: Any, rows: dict[str, Any], name: str, colours: list[str]) -> None:
    for place, (row, colour) in enumerate(zip(rows.values(), colours, strict=True)):
        if row["low"] is not None:
            axes.hlines(place, row["low"], row["high"], colour, linewidth=9, alpha=0.35)
        axes.plot(row[name], place, "o", color=colour)
    axes.set_yticks(range(len(rows)), [textwrap.fill(printable(label), 36) for label in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
