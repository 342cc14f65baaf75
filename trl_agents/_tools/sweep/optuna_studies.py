"""Asking Optuna for trials.

Optuna keeps nothing. We note what it proposed, the runs hold the scores, and it is told of both
for each round. So a sweep that is killed has no second record that could disagree with its runs.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from types import ModuleType

from trl_agents._base.errors import notify, require
from trl_agents._store.folder import folder_name
from trl_agents._tools.sweep.notes import digest, read_note, write_note
from trl_agents._tools.sweep.search import Choices, Range, SweepSettings, Trial

_FEWEST_ROUNDS, _MOST_AT_RANDOM = 4, 10  # only later rounds can learn from the scores

# For each setting, the index of its choice, or how far along its interval it lies.
Point = dict[str, float]
# None for a trial whose run failed.
Score = Callable[[Trial], float | None]


class Study:
    """The search at one point of the grid."""

    def __init__(
        self, base: Trial, ranges: dict[str, Range], sweep: SweepSettings, out: Path
    ) -> None:
        self._optuna = require("optuna", "optuna")
        self._base, self._sweep = base, sweep
        self._ranges = {name: x for name, x in ranges.items() if base.has(name)}
        spans = {name: astuple(x) for name, x in self._ranges.items()}
        identity = [base.setup(sweep), base.searched, spans, sweep.search_seed]
        self._file = (
            out / "studies" / f"{folder_name(base.agent, base.env)}-{digest(identity)}.json"
        )
        self._points: list[Point] = read_note(self._file) if self._file.exists() else []

    @property
    def trials(self) -> list[Trial]:
        return [self._trial(point) for point in self._points[: self._sweep.trials]]

    def ask(self, score: Score) -> bool:
        """Add the next round's trials. False if there are enough, or only many failures."""
        sweep, base = self._sweep, self._base
        usual = min(sweep.trials_in_a_job(base), math.ceil(sweep.trials / _FEWEST_ROUNDS))
        if (count := min(sweep.ask or usual, sweep.trials - len(self._points))) < 1:
            return False
        scores = [score(trial) for trial in self.trials]
        if len(scores) >= _MOST_AT_RANDOM and all(x is None for x in scores):
            notify(f"Giving up on {base.agent} for {base.env}, as {len(scores)} trials all failed.")
            return False
        self._points += self._proposed(count, scores)
        write_note(self._file, self._points)
        return True

    def _proposed(self, count: int, scores: list[float | None]) -> list[Point]:
        optuna, kinds = self._optuna, self._optuna.distributions
        space = {
            name: kinds.CategoricalDistribution(range(len(x.values)))
            if isinstance(x, Choices)
            else kinds.FloatDistribution(0, 1)
            for name, x in self._ranges.items()
        }
        seed = int(digest([self._sweep.search_seed, len(self._points)]), 16)
        at_random = min(_MOST_AT_RANDOM, math.ceil(self._sweep.trials / _FEWEST_ROUNDS))
        with _quiet(optuna):
            # The liar counts the round's earlier trials as bad, so that the later ones differ.
            sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=at_random, constant_liar=True
            )
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for point, score in zip(self._points, scores, strict=True):
                value = -float("inf") if score is None else score
                study.add_trial(optuna.create_trial(params=point, distributions=space, value=value))
            return [study.ask(space).params for _ in range(count)]

    def _trial(self, point: Point) -> Trial:
        return self._base.also_trying(
            {
                name: x.values[int(point[name])] if isinstance(x, Choices) else x.at(point[name])
                for name, x in self._ranges.items()
            }
        )


@contextlib.contextmanager
def _quiet(optuna: ModuleType) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(level)
