"""What a run remembers about itself: rows of metrics, its best policies, who has diverged."""

import functools
import time
from collections.abc import Mapping, Sequence

import torch

from trl_agents._base.errors import notify
from trl_agents._envs.spaces import Array
from trl_agents._run.engine import Engine
from trl_agents._run.explaining import Explainer, Explanation
from trl_agents._store.best import better_of, higher_of
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.metrics import Row
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.updates import SUMS

Scores = Mapping[str, Array]  # an evaluation: each member's mean, for each of its columns


class Tracker:
    def __init__(self, engine: Engine, evaluated: Sequence[str]) -> None:
        self._engine, self._evaluated, count = engine, evaluated, len(engine.members)
        self._tally = engine.state["tally"]
        self.rows: list[Row] = []
        self.diverged: dict[int, str] = {}
        self.explainer = Explainer(engine)
        self.last_row_step = 0
        self._updates_at_last_row = self._updates()
        self._best: Nest = {}
        self._best_scores: list[float | None] = [None] * count
        self._started = time.perf_counter()

    @functools.cached_property
    def own_columns(self) -> list[str]:
        return list(self.current_rows(None)[0])

    @property
    def columns(self) -> list[str]:
        """The run's own, then any that were added to the file before a resume."""
        return list(dict.fromkeys([*self.own_columns, *(self.rows[0] if self.rows else ())]))

    def start_clock(self) -> None:
        spent = self.rows[-1].get("seconds") if self.rows else None
        self._started = time.perf_counter() - (spent or 0)

    def current_rows(self, scores: Scores | None) -> list[Row]:
        """A row for each member, of averages since the last rows.

        A fast run has one each millisecond, so it works on lists, not on tensors.
        """
        engine, rows = self._engine, []
        counts = engine.agent_state["counters"]["updates"].tolist()
        updates, skipped = counts[0] - self._updates_at_last_row, self._tally["skipped"].tolist()
        seconds = round(time.perf_counter() - self._started, 3)
        episodes, ended = engine.episodes, self._ended()
        for index, totals in enumerate(self._tally["totals"].tolist()):
            member = engine.members[index]
            row: Row = {"step": engine.steps, "member": index, **member.labels}
            if engine.process.envs:
                row |= {"episodes": episodes[index], "updates": counts[index]}
                row |= self._episode_means(*ended[index])
            row |= self.evaluation(scores, index)
            names = engine.process.learner.names
            for name, total, missing in zip(names, totals, skipped[index], strict=True):
                # A loss's output may be named like a setting, as SAC's alpha is.
                label = f"{name}_mean" if name in row or name == "seconds" else name
                row[label] = (
                    float(f"{total / (updates - missing):.6g}") if updates > missing else None
                )
            rows.append(row | {"seconds": seconds})
        return rows

    def close_window(self, scores: Scores | None) -> list[Row]:
        rows = self.current_rows(scores)
        self.rows += rows
        self.last_row_step, self._updates_at_last_row = self._engine.steps, self._updates()
        for name in self._tally.keys() & SUMS:
            self._tally[name].zero_()
        if scores is not None:
            state, usable = self._engine.agent_state, self.usable(scores)
            self._best = better_of(self._best or state, self._best_scores, state, usable)
            self._best_scores = higher_of(self._best_scores, usable)
        return rows

    def evaluation(self, scores: Scores | None, member: int) -> Row:
        return {x: None if scores is None else float(scores[x][member]) for x in self._evaluated}

    def usable(self, scores: Scores) -> list[float | None]:
        returns = scores["eval_return"].tolist()
        return [None if k in self.diverged else x for k, x in enumerate(returns)]

    def check_health(self, weights_too: bool) -> None:
        """Report each member that has newly diverged. Raises once none is left."""
        engine, explainer = self._engine, self.explainer
        problems = {}
        if weights_too:
            problem = f"The weights turned NaN or infinite by step {engine.steps:,}"
            problems = {k: problem for k, sound in enumerate(explainer.finite()) if not sound}
        for index, steps in enumerate(self._tally["broke_at"].tolist()):
            if broken := [(steps[k], name) for k, name in explainer.losses.items() if steps[k]]:
                step, name = min(broken)
                problems[index] = f"The loss '{name}' turned NaN or infinite at step {step:,}"
        fresh = {index: text for index, text in problems.items() if index not in self.diverged}
        if fresh:
            explainer.look()
        found = {k: explainer.of_members.get(k, Explanation("")) for k in fresh}
        fresh = {k: f"{x}. {found[k].text}".rstrip(". ") for k, x in fresh.items()}
        self.diverged |= fresh
        if len(self.diverged) == len(engine.members):
            everyone = " Every member has diverged." if len(engine.members) > 1 else ""
            index = min(fresh or self.diverged, key=lambda k: not (k in found and found[k].call))
            why = found.get(index, Explanation(""))
            advice = " A lower lr, or max_grad_norm, may help." if why.rate_may_help else ""
            raise why.error(f"{self.diverged[index]}.{everyone}{advice}")
        for index, problem in fresh.items():
            member = engine.members[index]
            settings = "".join(f", {name} {value}" for name, value in member.settings.items())
            notify(f"Member {index} (seed {member.seed}{settings}) diverged. {problem}.")

    def forgive(self, members: list[int]) -> None:
        """These members have new weights, so they are diverged no more."""
        self._updates_at_last_row = self._updates()  # their counters may be new as well
        self._tally["broke_at"][members] = 0
        for table in tree.by_path(self._engine.state["memory"]).values():
            for member in self.diverged.keys() & members if table.is_floating_point() else ():
                table[member].nan_to_num_(0, 0, 0)  # in the place of a NaN action, 0 was played
        for member in members:
            self.diverged.pop(member, None)
            self.explainer.of_members.pop(member, None)

    def saved(self) -> Checkpoint:
        facts = {
            "rows": len(self.rows),
            "episodes": self._engine.episodes,
            "diverged": {str(index): problem for index, problem in self.diverged.items()},
            "last_row": [self.last_row_step, self._updates_at_last_row],
            "window": self._ended(),
            "best_scores": self._best_scores,
        }
        return Checkpoint(self._best, facts)

    def restore(self, saved: Checkpoint, rows: list[Row]) -> None:
        facts, device = saved.facts, self._tally["broke_at"].device
        # Later rows are of steps that will now be taken again.
        self.rows = [row for row in rows if row["step"] <= facts["last_row"][0]]
        if (lost := facts["rows"] - len(self.rows)) > 0:
            notify(f"metrics.csv has lost {lost} rows. Going on without them.")
        if self._engine.process.envs:
            self._tally["episodes"].copy_(torch.tensor(facts["episodes"]))
            self._tally["ended"].copy_(torch.tensor(facts["window"], dtype=torch.float64))
        self.diverged = {int(index): problem for index, problem in facts["diverged"].items()}
        self.last_row_step, self._updates_at_last_row = facts["last_row"]
        self._best = tree.map_leaves(lambda leaf: leaf.to(device, copy=True), saved.tensors)
        self._best_scores = facts["best_scores"]

    def _episode_means(self, episodes: float, *sums: float) -> Row:
        means = [total / episodes if episodes else None for total in sums]
        length, *returns = zip(self._engine.process.episode_columns, means, strict=True)
        return dict([*returns, length])

    def _ended(self) -> list[list[float]]:
        """Each member's sums since the last row: episodes, their lengths, and their scores."""
        return self._tally["ended"].tolist() if self._engine.process.envs else []

    def _updates(self) -> int:
        return int(self._engine.agent_state["counters"]["updates"].tolist()[0])
