"""Benchmark results as a table and as a chart."""

import statistics
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from trl_agents._base.errors import require
from trl_agents._store.files import writing
from trl_agents._tools.benchmark.contenders import OURS, Multiple
from trl_agents._tools.benchmark.results import Measured, Result, WholeProcess
from trl_agents._tools.plot.drawing import plain_text

# The chart gives the first that a row has.
_PEERS: dict[Multiple, str] = {
    "times_one_thread": "1 thread",
    "times_rltools": "RLtools",
    "times_torchrl": "TorchRL",
    "times_torchrl_float32": "TorchRL in float32",
    "times_original": "original",
}
_PURE_COLOUR, _HOST_COLOUR, _PEER_COLOUR = "#1a4480", "#5b9bd5", "#b4bcc8"
_TITLE_BARS = 1.6  # the height that a panel's title takes, counted in bars
_BAR_INCHES, _CURVE_INCHES = 0.24, 3.4


def print_table(result: Result) -> None:
    rows = _finishers(result)
    tables = [_table(result["workload"], {label: _cells(row) for label, row in rows.items()})]
    if scored := {label: _learning_cells(row) for label, row in rows.items() if "scores" in row}:
        tables.append(_table("Learning", scored))
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 160)
    console.print(*tables, *_notes(result), sep="\n")


def _table(title: str, rows: dict[str, dict[str, str]]) -> Table:
    headings = [x for x in next(iter(rows.values())) if any(row[x] for row in rows.values())]
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("")
    for heading in headings:
        table.add_column(heading, justify="right")
    for label, row in rows.items():
        table.add_row(label, *(row[heading] for heading in headings))
    return table


@plain_text()
def draw_chart(results: list[Result], path: Path) -> None:
    columns, scored = _in_columns(results), [result for result in results if "curves" in result]
    height = 0.5 + _BAR_INCHES * max(sum(map(_height, column)) for column in columns)
    heights = [height, *[_CURVE_INCHES] * len(scored)]
    figure = require("matplotlib.figure", "plot").Figure(
        figsize=(max(7.5 * len(columns), 10 * bool(scored)), sum(heights)), layout="constrained"
    )
    speeds, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    sides = speeds.subfigures(1, len(columns), squeeze=False)[0]
    for side, column in zip(sides, columns, strict=True):
        bars = [len(_finishers(result)) for result in column]
        panels = side.subplots(len(column), squeeze=False, height_ratios=bars)[:, 0]
        for axes, result in zip(panels, column, strict=True):
            _draw_panel(axes, result)
    machine = results[0]["machine"]
    speeds.supxlabel(
        f"Environment steps a second ({machine['processor']}, threads: {machine['threads']})",
        fontsize="medium",
    )
    for strip, result in zip(below, scored, strict=True):
        _draw_curves(strip, result)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)


def _draw_curves(strip: Any, result: Result) -> None:
    by_steps, by_seconds = strip.subplots(1, 2, sharey=True)
    for name, curves in result["curves"].items():
        returns, without = np.array(curves["returns"]), result["contenders"][name].get("without")
        label = f"{name}, without {', '.join(without)}" if without else name
        for axes, x in ((by_steps, curves["steps"]), (by_seconds, curves["seconds"])):
            (line,) = axes.plot(x, returns.mean(0), marker=".", label=textwrap.fill(label, 40))
            quartiles = np.quantile(returns, [0.25, 0.75], 0)
            axes.fill_between(x, *quartiles, color=line.get_color(), alpha=0.15, lw=0)
    for axes in (by_steps, by_seconds):
        axes.axhline(result["target_return"], color="0.5", linestyle="--", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlim(left=0)
    by_steps.set_title(result["workload"], loc="left", fontweight="bold")
    by_steps.set(xlabel="Steps", ylabel=f"Greedy return ({len(returns)} seeds: mean, quartiles)")
    by_seconds.set(xlabel="Seconds, compiling included")
    by_seconds.legend(fontsize="small", frameon=False)


def _finishers(result: Result) -> dict[str, Measured]:
    """The rows that were measured, by labels that say what stepped the environment."""
    rows = {}
    for name, row in result["contenders"].items():
        if "skipped" not in row:
            kind = row.get("environment")
            if row.get("precision", "float32") != "float32" and row["precision"] not in name:
                name += f", {row['precision']}"
            rows[f"{name.replace(f', {kind}', '')} ({kind})" if kind else name] = row
    return rows


def _cells(row: Measured) -> dict[str, str]:
    cells = {
        "steps/s": f"{row['steps_per_second']:,.0f}",
        "spread": f"{min(row['rounds']):,.0f}-{max(row['rounds']):,.0f}",
    }
    for key, peer in sorted(_PEERS.items(), key=lambda entry: "torchrl" not in entry[0]):
        cells[f"x {peer}"] = _multiple(row[key]) if key in row else ""
    cells["of floor"] = f"{row['share_of_floor']:.0%}" if "share_of_floor" in row else ""
    cells["peak MB"] = f"{row['peak_megabytes']:,.0f}"
    return cells


def _learning_cells(row: Measured) -> dict[str, str]:
    scores, gap = row["scores"], row.get("score_difference")
    reached = "steps_to_target" in row
    return {
        "score (range)": _ranged(statistics.fmean(scores), min(scores), max(scores)),
        "minus TorchRL's (95%)": _ranged(gap["mean"], gap["low"], gap["high"]) if gap else "",
        "steps to target": f"{row['steps_to_target']:,}" if reached else "never",
        "seconds to target": f"{row['seconds_to_target']:.1f}" if reached else "never",
    }


def _ranged(*values: float) -> str:
    return "{} ({} to {})".format(*(f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in values))


def _multiple(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _notes(result: Result) -> Iterator[str]:
    for name, row in result["contenders"].items():
        if "skipped" in row:
            yield f"{name} was left out: {row['skipped']}."
        if "without" in row:
            yield f"{name} ran without {', '.join(row['without'])}."
    if len({row.get("precision") for row in _finishers(result).values()}) > 1:
        yield "Rows that name no precision ran in float32."
    if floor := result.get("floor"):
        env = f", and {floor['env'] * 1e6:.1f} us in an environment that isn't pure"
        yield (
            f"Floor of a step: {floor['matrix'] * 1e6:.1f} us of matrix work at "
            f"{floor['gflops']:.0f} GFLOP/s{env if floor['env'] else ''}."
        )
    if "no_floor" in result:
        yield f"No floor is given: {result['no_floor']}."
    if "score_steps" in result:
        yield (
            f"Scores are greedy returns after {result['score_steps']:,} steps. The target is "
            f"{result['target_return']:.4g}, and seconds include compiling."
        )
    if whole := result.get("whole_process"):
        yield from _whole_process(whole)


def _whole_process(whole: WholeProcess) -> Iterator[str]:
    facts = [f"{whole['steps']:,} steps", f"{whole['updates']:,} updates"]
    facts += [f"layers {' '.join(map(str, whole['hidden']))}"] if "hidden" in whole else []
    facts += [f"batch {whole['batch_size']}"] if "batch_size" in whole else []
    yield f"Whole process with {whole['settings']} settings ({', '.join(facts)}):"
    if pure := whole.get("pure"):
        yield f"  {OURS}, pure: {pure['cold']:.1f} s cold, {pure['warm']:.1f} s warm"
    if "cold" in whole:
        yield f"  {OURS}: {whole['cold']:.1f} s cold, {whole['warm']:.1f} s warm"
    if first := whole.get("first_update"):
        wider = f"{first['new_width']:.1f} s with a new width, " if "new_width" in first else ""
        yield f"  First update: {first['cold']:.1f} s cold, {wider}{first['warm']:.1f} s warm"
    if "stable_baselines3" in whole:
        yield (
            f"  Stable-Baselines3, with the same settings: {whole['stable_baselines3']:.1f} s "
            f"({whole['stable_baselines3_updates']:,} updates)"
        )
    if "stable_baselines3_skipped" in whole:
        yield f"  Stable-Baselines3 was left out: {whole['stable_baselines3_skipped']}."


def _height(result: Result) -> float:
    return len(_finishers(result)) + _TITLE_BARS


def _in_columns(results: list[Result]) -> list[list[Result]]:
    """One column, or for many results two of about one height."""
    if len(results) < 4:
        return [results]
    heights = list(map(_height, results))
    cut = min(range(1, len(results)), key=lambda k: max(sum(heights[:k]), sum(heights[k:])))
    return [results[:cut], results[cut:]]


def _draw_panel(axes: Any, result: Result) -> None:
    rows = dict(sorted(_finishers(result).items(), key=lambda entry: entry[1]["steps_per_second"]))
    speeds = [row["steps_per_second"] for row in rows.values()]
    spread = [
        [abs(extreme(row["rounds"]) - row["steps_per_second"]) for row in rows.values()]
        for extreme in (min, max)
    ]
    colours, labels = [], []
    for name, row in rows.items():
        is_ours, is_pure = name.startswith(OURS), row.get("environment") == "pure"
        colours.append(_PURE_COLOUR if is_pure else _HOST_COLOUR if is_ours else _PEER_COLOUR)
        leads = [f" ({_multiple(row[key])} x {peer})" for key, peer in _PEERS.items() if key in row]
        labels.append(f"{row['steps_per_second']:,.0f}{leads[0] if leads and is_ours else ''}")
    bars = axes.barh(list(rows), speeds, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
    axes.bar_label(bars, labels, padding=4)
    axes.set_title(result["workload"], loc="left", fontweight="bold")
    axes.set_xlim(0, 1.75 * max(max(row["rounds"]) for row in rows.values()))
    axes.set_ylim(-0.6, len(rows) - 0.4)
    axes.set_xticks([])  # each bar has its figure
    axes.spines[["top", "right", "bottom"]].set_visible(False)
