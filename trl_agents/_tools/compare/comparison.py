"""`compare`: from runs to each task's scores, and to figures across the tasks."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trl_agents._base.errors import InputError, suggestion
from trl_agents._envs.spaces import Array
from trl_agents._run.run import Run
from trl_agents._settings.fields import checked
from trl_agents._settings.ids import PURE
from trl_agents._tools.compare import display, estimates
from trl_agents._tools.compare.references import Ranges, read_references
from trl_agents._tools.compare.results import Cell, Results, Score
from trl_agents._tools.plot.curves import ENOUGH_SEEDS, Curve, as_runs, configs, middle, read_curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Reference = str | Path | Mapping[str, tuple[float, float]]
Say = Callable[[str], None]

_SAME_STEPS = 0.01  # a run may pass its steps by less than its number of environments
_LEVELS = 51


@dataclass(frozen=True)
class Comparison:
    """Print it for the tables. `results` has every figure, as JSON values."""

    results: Results

    def __repr__(self) -> str:
        return display.as_text(self.results)

    def figure(self) -> "Figure":
        """The figures across tasks, with Matplotlib."""
        return display.as_figure(self.results)

    def save(self, path: str | Path) -> None:
        """The figure as .png, .svg or .pdf, the tables as .md or .tex, or the scores as .csv."""
        display.write(self.results, Path(path).expanduser())


def compare(
    *runs: Run | str | Path, y: str | None = None, reference: Reference | None = None
) -> Comparison:
    """Final scores for each task, and across tasks, with 95% intervals (Agarwal et al., 2021).

    Across tasks, it gives the interquartile mean of normalised scores, performance profiles, and
    the probability that one method beats another.

    Args:
        runs: What `train` gave, run folders, or folders that hold some, such as a sweep's.
        y: A column of the metrics, in which higher is better. By default "eval_return" or, if
            some run wasn't evaluated, "return".
        reference: Each task's scores that count as 0 and 1, or a CSV file of them with the columns
            env, low and high. By default, the lowest and highest score among these runs.
    """
    given = as_runs(runs, "compare")
    ranges, notes = None if reference is None else _ranges(reference), list[str]()
    evaluated = [x.settings.get("eval_every") for x in configs(given)]
    if y is None and not all(evaluated):
        notes.append("Scores are the last training returns, as not every run was evaluated.")
    y = y or ("eval_return" if all(evaluated) else "return")
    curves = read_curves(given, "step", y, notes.append, as_scores=True)
    curves.sort(key=lambda curve: (curve.env, curve.label))
    methods = sorted({curve.label for curve in curves})
    results = Results(
        column=y,
        scores=[],
        cells=[],
        tasks=[],
        overall=[],
        improvement=[],
        profiles={},
        notes=notes,
    )
    normalized: dict[str, list[Array]] = {method: [] for method in methods}
    for env, same in itertools.groupby(curves, lambda curve: curve.env):
        found = _add_task(results, list(same), ranges)
        if lacking := [method for method in methods if method not in found]:
            notes.append(f"{env} doesn't count across tasks: it lacks {', '.join(lacking)}.")
            continue
        results["tasks"].append(env)
        for method in methods:
            normalized[method].append(found[method])
    notes += _inequalities([cell for cell in results["cells"] if cell["steps"]])
    if results["tasks"]:
        _add_overall(results, normalized)
        if ranges is None:
            notes.append("Scores are normalised by each task's lowest and highest in these runs.")
    else:
        notes.append(
            "No task has all the methods. Runs with one name, from --name, are one method."
        )
    return Comparison(results)


def _ranges(reference: Reference) -> Ranges:
    if not isinstance(reference, Mapping):
        return read_references(Path(reference).expanduser())
    ranges = {}
    for env, ends in reference.items():
        if np.shape(ends) != (2,):
            raise InputError(f"The reference for {env} is a low and a high score, not {ends!r}.")
        low = checked(f"The low score of {env}", ends[0])
        ranges[env] = low, checked(f"The high score of {env}", ends[1], above=low)
    return ranges


def _add_task(results: Results, curves: list[Curve], ranges: Ranges | None) -> dict[str, Array]:
    """Gives the normalised scores of the methods that have a figure."""
    env, found = curves[0].env, dict[str, Array]()
    finals = [float(rows[-1, 1]) for curve in curves for rows in curve.seeds.values()]
    if (worst := min(filter(math.isfinite, finals), default=None)) is None:
        return found
    rows = {curve.label: list(_scores(curve, worst)) for curve in curves}
    steps = {
        method: _common_steps(scores, results["notes"].append) for method, scores in rows.items()
    }
    # Its last score may be from just before it diverged.
    steps |= {curve.label: None for curve in curves if curve.unfinished}
    counted = [x["score"] for method in rows if steps[method] for x in rows[method]] or [worst]
    low, high = (min(counted), max(counted)) if ranges is None else _range_of(env, ranges)
    for method, scores in rows.items():
        values, count = np.array([x["score"] for x in scores]), len(scores)
        cell = Cell(env=env, method=method, seeds=count, steps=None, iqm=None, low=None, high=None)
        if steps[method]:
            found[method] = (values - low) / (high - low) if high > low else np.ones(count)
            for score, value in zip(scores, found[method], strict=True):
                score["normalized"] = float(value)
            iqm, *ends = (float(x[0]) for x in middle(values[:, None]))
            cell.update({"steps": steps[method], "iqm": iqm})
            cell.update({"low": ends[0], "high": ends[1]} if count > 1 else {})
        results["cells"].append(cell)
        results["scores"] += scores
    return found


def _scores(curve: Curve, worst: float) -> Iterator[Score]:
    for seed, points in sorted(curve.seeds.items()):
        diverged = seed in curve.diverged
        yield Score(
            env=curve.env,
            method=curve.label,
            seed=seed,
            steps=curve.ends[seed],
            score=worst if diverged else float(points[-1, 1]),
            normalized=None,
            diverged=diverged,
        )


def _common_steps(scores: list[Score], say: Say) -> int | None:
    cell = f"{scores[0]['method']} on {scores[0]['env']}"
    if diverged := [str(x["seed"]) for x in scores if x["diverged"]]:
        say(f"In {cell}, the task's lowest score stands for seed {', '.join(diverged)}.")
    most = max(x["steps"] for x in scores)
    short = [x for x in scores if not (x["diverged"] or _alike(x["steps"], most))]
    if short:
        named = ", ".join(f"seed {x['seed']} has {x['steps']:,}" for x in short)
        say(f"{cell} has no figure, as its seeds' steps differ: {named}, and others {most:,}.")
    return None if short else most


def _alike(first: int, second: int) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_STEPS)


def _range_of(env: str, ranges: Ranges) -> tuple[float, float]:
    found = ranges.get(env) or ranges.get(env.removeprefix(PURE))
    if found is None:
        raise InputError(f"The reference has no scores for {env}. {suggestion(env, ranges)}")
    return found


def _inequalities(cells: list[Cell]) -> Iterator[str]:
    for env, same in itertools.groupby(cells, lambda cell: cell["env"]):
        steps = {cell["method"]: cell["steps"] or 0 for cell in same}
        if not _alike(min(steps.values()), max(steps.values())):
            each = ", ".join(f"{method} {count:,}" for method, count in steps.items())
            yield f"The methods ran for unequal steps on {env}: {each}."
    most = max((cell["seeds"] for cell in cells), default=0)
    if fewer := [
        f"{x['method']} on {x['env']} has {x['seeds']}" for x in cells if x["seeds"] < most
    ]:
        yield f"Seeds are unequal: {', '.join(fewer)}, not {most}. Each task weighs the same."
    if any(1 < cell["seeds"] < ENOUGH_SEEDS for cell in cells):
        yield f"Below {ENOUGH_SEEDS} seeds, intervals are rough, and too narrow across tasks."


def _add_overall(results: Results, normalized: dict[str, list[Array]]) -> None:
    found = {method: estimates.iqm(tasks) for method, tasks in normalized.items()}
    ranked = sorted(found, key=lambda method: -found[method].value)
    everything = np.concatenate([x for tasks in normalized.values() for x in tasks])
    levels = np.linspace(min(0, everything.min()), max(1, everything.max()), _LEVELS).tolist()
    for method in ranked:
        iqm, low, high = found[method]
        results["overall"].append({"method": method, "iqm": iqm, "low": low, "high": high})
        results["profiles"][method] = [
            {"above": level, "share": x.value, "low": x.low, "high": x.high}
            for level, x in zip(levels, estimates.profile(normalized[method], levels), strict=True)
        ]
    # The best against each of the others, if all pairs would be too many to read.
    pairs = list(itertools.combinations(ranked, 2))
    for method, over in pairs if len(ranked) <= display.MOST_METHODS else pairs[: len(ranked) - 1]:
        chance, low, high = estimates.improvement(normalized[method], normalized[over])
        results["improvement"].append(
            {"method": method, "over": over, "probability": chance, "low": low, "high": high}
        )
