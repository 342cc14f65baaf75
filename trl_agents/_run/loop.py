"""The training loop: steps, with logs, evaluations and checkpoints as they fall due."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from trl_agents._base.errors import InputError, RunError
from trl_agents._envs.batch import EnvError
from trl_agents._jit import MOMENT
from trl_agents._python_state.code_names import Owner, owner_of
from trl_agents._run import checkpointing
from trl_agents._run.displays import draw_samples
from trl_agents._run.engine import Engine, Revise, revise_members
from trl_agents._run.evaluation import Evaluator
from trl_agents._run.read_once import ReadOnce
from trl_agents._run.run import Callback
from trl_agents._run.tracking import Scores, Tracker
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings
from trl_agents._store import migrations
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.consistency import check_same_numbers, check_same_settings
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row, append_metrics, write_metrics
from trl_agents._torch import tree
from trl_agents._training.lengths import ENDLESS, Length, check_rates_last, fit_schedules
from trl_agents.memory._user_replay import UserReplay


@dataclass
class Loop:
    engine: Engine
    subject: dict[str, object]  # facts about the agent and what it trains on
    tracker: Tracker
    settings: RunSettings
    evaluator: Evaluator | None
    folder: RunFolder | None
    revise: Revise | None
    read_once: ReadOnce
    callbacks: Sequence[Callback] = ()
    # Those of them that also get what is added to a row later.
    loggers: list[Callback] = field(default_factory=list)
    fixed: SettingValues = field(default_factory=dict)  # settings that a resume can't change
    ends: Sequence[int] = ()  # the steps at which it had finished before it was extended
    stopped: bool = False  # by a callback
    # Scores that `revise` gets if the run goes on. So a run ends on the state that was scored.
    unrevised: list[float | None] | None = None
    _refreshed: float = -math.inf
    _unwritten: list[Row] = field(default_factory=list)  # a fast run has a row each millisecond

    @functools.cached_property
    def length(self) -> Length:
        return self._length_of(self.settings.steps)

    def start(self, saved: Checkpoint | None, rows: list[Row], may_stop: bool) -> None:
        """If a callback `may_stop` the run, nothing says beforehand that a rate will run out."""
        engine, length = self.engine, self.length
        fit_schedules(engine.agent.traits, engine.agent_state, length, anew=True)
        try:
            if saved is None:
                engine.stepper.start()
            else:
                self._restore(saved, rows)
        except EnvError as error:
            raise RunError(f"{error}, at step {engine.steps:,}.") from error
        if saved and saved.facts["length"] != length.steps:
            fit_schedules(engine.agent.traits, engine.agent_state, length, anew=False)
        self._check_rates(engine.steps + 1 if may_stop else length.steps)

    def run(self, signals: list[int]) -> Checkpoint:
        """Train up to the last step, a signal, or a callback's stop. Gives the last checkpoint."""
        self.tracker.start_clock()
        try:
            while self.engine.steps < self.settings.steps and not (signals or self.stopped):
                self._until_next_event(signals)
            return self.save(None) if signals else self._finish()
        except EnvError as error:
            self.tracker.check_health(weights_too=False)  # what broke first is the cause
            step = self.engine.steps + self.settings.envs
            raise RunError(f"{error}, at step {step:,}.") from error
        finally:
            self._write_rows()

    def _length_of(self, steps: int) -> Length:
        return Length.of(self.engine.process, steps, tree.first_row(self.engine.state))

    def _check_rates(self, until: int) -> None:
        engine = self.engine
        if engine.steps < self.settings.steps != ENDLESS and engine.agent.traits.schedules:
            done, whole = self._length_of(engine.steps), self._length_of(until)
            ahead = Length(whole.steps - done.steps, whole.updates - done.updates)
            check_rates_last(engine.agent.traits, engine.agent_state, ahead)

    def _restore(self, saved: Checkpoint, rows: list[Row]) -> None:
        check_same_settings(saved, self.fixed)
        self.unrevised = saved.facts.get("unrevised")
        if isinstance(memory := self.engine.process.memory, UserReplay):
            memory.check_holds(saved.facts.get("replay_rows", 1))
        migrations.add_entries(saved, self.engine.agent_state)
        check_same_numbers(saved, self.engine.agent_state)
        checkpointing.restore(self.engine, saved)
        tracker = Checkpoint(saved.tensors.get("records", {}), saved.facts["records"])
        self.tracker.restore(tracker, rows)
        for row in self.tracker.rows if saved.facts["last_scores"] else ():
            if row["step"] == self.engine.steps:  # that evaluation was off the schedule
                row |= self.tracker.evaluation(None, row["member"])
        saved.tensors.clear()  # they map the file, which could then not be removed

    def _until_next_event(self, signals: list[int]) -> None:
        engine, tracker, s = self.engine, self.tracker, self.settings
        if self.revise and self.unrevised:
            tracker.explainer.forget()
            tracker.forgive(revise_members(engine, self.revise, self.unrevised))
            self.unrevised = None
        self._refresh()
        before, episodes_before = engine.steps, engine.episodes[0]
        periods = (s.log_every, s.eval_every if self.evaluator else 0, s.checkpoint_every)
        stop = min(s.steps, *((before // period + 1) * period for period in periods if period))
        every = s.checkpoint_episodes
        episodes_stop = (episodes_before // every + 1) * every if every else math.inf
        while not signals:
            # A step adds at most one to either count for each environment.
            left = min(stop - engine.steps, episodes_stop - engine.episodes[0])
            if left <= 0:
                break
            with engine.stepper.explaining():
                tracker.explainer.run(-int(-left // engine.envs), tracker.diverged)
            if time.monotonic() >= self._refreshed + MOMENT:  # the next event may be far off
                self._write_rows()
        try:
            engine.stepper.check()
        except EnvError as error:
            problem = f"{error}, between steps {before:,} and {engine.steps:,}."
            tracker.explainer.look()
            why = tracker.explainer.of_environment
            raise why.error(f"{problem} {why.text}") if why else RunError(problem) from error

        logs, evaluates, saves = (_crossed(before, engine.steps, period) for period in periods)
        if logs or evaluates:
            tracker.check_health(weights_too=evaluates)
            scores = self._scores() if evaluates else None
            if self.revise and scores is not None:
                self.unrevised = tracker.usable(scores)
            self._publish(tracker.close_window(scores))
        saves |= _crossed(episodes_before, engine.episodes[0], s.checkpoint_episodes)
        if saves and self.folder and engine.steps < s.steps:
            self.save(None)

    def _calls_the_user(self) -> bool:
        modules = (getattr(x, "__module__", None) for x in (*self.callbacks, self.revise) if x)
        return any(owner_of(module) is not Owner.OURS for module in modules)

    def _refresh(self) -> None:
        """After the user's code has run, and now and then, as it may run on another thread."""
        if not self._calls_the_user() and time.monotonic() < self._refreshed + MOMENT:
            return
        self._write_rows()
        try:
            self.read_once.check()
            self._check_rates(self.engine.steps + 1)
            self.engine.stepper.refresh()
        except InputError:  # what was changed can't take effect, or a rate has run out
            self.save(None)
            raise
        self._refreshed = time.monotonic()

    def _finish(self) -> Checkpoint:
        """The last row is off the schedule, so no checkpoint counts it, and a resume drops it."""
        tracker = self.tracker
        tracker.check_health(weights_too=True)
        rows = tracker.rows[-len(self.engine.members) :]
        rows = [row for row in rows if row["step"] == self.engine.steps]  # some may be lost
        logged = tracker.last_row_step == self.engine.steps
        scored = logged and rows and rows[0].get("eval_return") is not None
        scores = None if scored else self._scores()
        checkpoint = self.save(scores)
        if not logged:
            rows = tracker.current_rows(scores)
            tracker.rows += rows
            self._publish(rows)
        elif scores is not None:
            for row in rows:
                row |= tracker.evaluation(scores, row["member"])
            if self.folder:
                write_metrics(self.folder.metrics_file, tracker.columns, tracker.rows)
            added = ("step", "member", *scores)
            for logger in self.loggers:
                logger([{name: row[name] for name in added} for row in rows])
        return checkpoint

    def _scores(self) -> Scores | None:
        return self.evaluator.means() if self.evaluator else None

    def _publish(self, rows: list[Row]) -> None:
        if self.folder:
            self._unwritten += rows
            draw_samples(self.engine, self.folder.path)
        if self._calls_the_user():
            self._write_rows()
            self.read_once.watch_environment()
            self.tracker.explainer.expect_changes()
        for callback in self.callbacks:
            answer = callback([dict(row) for row in rows])
            # Not just anything truthy: a lambda may happen to return what it has written.
            if answer is True or str(getattr(answer, "dtype", "")).endswith("bool"):
                self.stopped |= bool(answer)

    def _write_rows(self) -> None:
        rows, self._unwritten = self._unwritten, []
        if self.folder and rows:
            append_metrics(self.folder.metrics_file, self.tracker.columns, rows)

    def save(self, last_scores: Scores | None) -> Checkpoint:
        self._write_rows()
        self.tracker.check_health(weights_too=True)
        engine, tracker = checkpointing.snapshot(self.engine), self.tracker.saved()
        facts = {
            "records": tracker.facts,
            "episodes": self.engine.episodes[0],
            "members": [m.labels for m in self.engine.members],
            **self.subject,
            "settings": self.fixed,
            "length": self.settings.steps,
            "last_scores": None if last_scores is None else self.tracker.usable(last_scores),
        }
        facts |= {"unrevised": self.unrevised} if self.unrevised else {}
        if isinstance(memory := self.engine.process.memory, UserReplay):
            facts["replay_rows"] = len(memory.buffer)
        tensors = engine.tensors | {"records": tracker.tensors}
        checkpoint = Checkpoint(tensors, engine.facts | facts)
        if self.folder:
            self.folder.write_checkpoint(checkpoint, self.settings.keep, self.ends)
        return checkpoint


def _crossed(before: int, after: int, period: int) -> bool:
    return bool(period) and after // period > before // period
