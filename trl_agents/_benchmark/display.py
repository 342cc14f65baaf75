"""Benchmark results as a table and as a chart."""

import statistics
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from trl_agents._base.errors import require
from trl_agents._benchmark.results import Result
from trl_agents._runs.plot import plain_text
from trl_agents._runs.storage.files import writing


def print_table(result: Result) -> None:
    table = Table(title=result["workload"], box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("")
    for heading in ("steps/s", "spread", "x TorchRL", "of floor", "peak MB", "score (range)"):
        table.add_column(heading, justify="right")
    notes = []
    for name, row in result["contenders"].items():
        if "skipped" in row:
            notes.append(f"{name} was left out: {row['skipped']}.")
            continue
        scores = row.get("scores")
        table.add_row(
            name,
            f"{row['steps_per_second']:,.0f}",
            f"{min(row['rounds']):,.0f}-{max(row['rounds']):,.0f}",
            f"{row['times_torchrl']:.1f}" if "times_torchrl" in row else "",
            f"{row['share_of_floor']:.0%}" if "share_of_floor" in row else "",
            f"{row['peak_megabytes']:,.0f}",
            f"{statistics.median(scores):.0f} ({min(scores):.0f} to {max(scores):.0f})"
            if scores
            else "",
        )
    if floor := result.get("floor"):
        notes.append(
            f"Floor of a step: {floor['matrix'] * 1e6:.1f} us of matrix work at "
            f"{floor['gflops']:.0f} GFLOP/s, and {floor['env'] * 1e6:.1f} us in the environment."
        )
    if "score_steps" in result:
        notes.append(f"Scores are medians over seeds, after {result['score_steps']:,} steps.")
    if whole := result.get("whole_process"):
        rival = whole.get("stable_baselines3")
        notes.append(
            f"Whole process, {whole['steps']:,} steps with {whole['settings']} settings: "
            f"{whole['cold']:.1f} s cold, {whole['warm']:.1f} s warm"
            + (f"; Stable-Baselines3 {rival:.1f} s." if rival else ".")
        )
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 110)
    console.print(table, *notes, sep="\n")


@plain_text()
def draw_chart(results: list[Result], path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(
        figsize=(8, 0.4 + 1.9 * len(results)), layout="constrained"
    )
    for axes, result in zip(
        figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True
    ):
        rows = {name: row for name, row in result["contenders"].items() if "skipped" not in row}
        rows = dict(sorted(rows.items(), key=lambda entry: entry[1]["steps_per_second"]))
        speeds = [row["steps_per_second"] for row in rows.values()]
        spread = [
            [abs(extreme(row["rounds"]) - row["steps_per_second"]) for row in rows.values()]
            for extreme in (min, max)
        ]
        colours = ["#2b6cb0" if name.startswith("trl-agents") else "#a0aec0" for name in rows]
        bars = axes.barh(list(rows), speeds, xerr=spread, color=colours)
        labels = [
            f"{row['steps_per_second']:,.0f}"
            + (f" ({row['times_torchrl']:.1f}x)" if "times_torchrl" in row else "")
            for row in rows.values()
        ]
        axes.bar_label(bars, labels, padding=4)
        axes.set_title(result["workload"], loc="left")
        axes.margins(x=0.22)
        axes.spines[["top", "right"]].set_visible(False)
    machine = results[0]["machine"]
    axes.set_xlabel(
        f"Environment steps a second ({machine['processor']}, threads: {machine['threads']})"
    )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
