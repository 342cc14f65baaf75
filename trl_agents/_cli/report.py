"""What the commands print at the end."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trl_agents._base.text import aligned

if TYPE_CHECKING:
    from trl_agents._run.run import Run
    from trl_agents._store.metrics import Row


def report(run: "Run") -> None:
    print(f"Trained for {run.steps:,} steps on the {run.backend} backend. Saved in {run.out}")
    histories: list[list[Row]] = [[] for _ in run.members]
    for row in run.metrics:
        histories[row["member"]].append(row)
    for index, member in enumerate(run.members):
        result = _result(run, index, histories[index] or [{"return": None}])
        print(f"{member_label(member.labels)}: {result}")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(aligned([headings, *rows]))


def member_label(member: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in member.items())


def _result(run: "Run", index: int, rows: "list[Row]") -> str:
    if index in run.diverged:
        return f"diverged. {run.diverged[index]}"
    last_scores = run.checkpoint.facts["last_scores"]
    greedy = last_scores[index] if last_scores else rows[-1].get("eval_return")
    if greedy is not None:
        info = [(name, x) for name, x in rows[-1].items() if name.startswith("eval_info/")]
        more = (f", {name.partition('/')[2]} {x:.3g}" for name, x in info if x is not None)
        return f"greedy return {greedy:.1f}{''.join(more)}"
    if "return" not in rows[-1]:  # it learned from data
        named = ("step", "member", "seed", *run.members[index].settings)
        shown = {n: x for n, x in rows[-1].items() if not (n in named or "/" in n or x is None)}
        return member_label(shown)
    training = next((row["return"] for row in reversed(rows) if row["return"] is not None), None)
    return "no episode finished" if training is None else f"training return {training:.1f}"
