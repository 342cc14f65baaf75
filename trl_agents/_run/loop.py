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
from trl_agents._run.engine import Trainer
from trl_agents._run.evaluation import Evaluator
from trl_agents._run.read_once import ReadOnce
from trl_agents._run.revising import Revise, revise_members
from trl_agents._run.run import Callback
from trl_agents._run.samples import draw_samples
from trl_agents._run.tracking import Records, Scores
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings
from trl_agents._store import migrations
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.consistency import check_same_numbers
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row, append_metrics, write_metrics
from trl_agents._torch import tree
from trl_agents._training.lengths import ENDLESS, Length, check_rates_last, fit_schedules
from trl_agents.memory._user_replay import Lent


@dataclass
class Loop:
    trainer: Trainer
    subject: dict[str, object]  # facts about the agent and what it trains on
    records: Records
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

    @functools.cached_property
    def length(self) -> Length:
        return self._length_of(self.settings.steps)

    def start(self, saved: Checkpoint | None, rows: list[Row], may_stop: bool) -> None:
        """If a callback `may_stop` the run, nothing says beforehand that a rate will run out."""
        trainer, length = self.trainer, self.length
        fit_schedules(trainer.agent.traits, trainer.agent_state, length, anew=True)
        try:
            if saved is None:
                trainer.stepper.start()
            else:
                self._restore(saved, rows)
        except EnvError as error:
            raise RunError(f"{error}, at step {trainer.steps:,}.") from error
        if saved and saved.facts["length"] != length.steps:
            fit_schedules(trainer.agent.traits, trainer.agent_state, length, anew=False)
        self._check_rates(trainer.steps + 1 if may_stop else length.steps)

    def run(self, signals: list[int]) -> Checkpoint:
        """Train up to the last step, a signal, or a callback's stop. Gives the last checkpoint."""
        self.records.start_clock()
        try:
            while self.trainer.steps < self.settings.steps and not (signals or self.stopped):
                self._until_next_event(signals)
            return self.save(None) if signals else self._finish()
        except EnvError as error:
            self.records.check_health(weights_too=False)  # what broke first is the cause
            step = self.trainer.steps + self.settings.envs
            raise RunError(f"{error}, at step {step:,}.") from error

    def _length_of(self, steps: int) -> Length:
        return Length.of(self.trainer.process, steps, tree.first_row(self.trainer.state))

    def _check_rates(self, until: int) -> None:
        trainer = self.trainer
        if trainer.steps < self.settings.steps != ENDLESS and trainer.agent.traits.schedules:
            done, whole = self._length_of(trainer.steps), self._length_of(until)
            ahead = Length(whole.steps - done.steps, whole.updates - done.updates)
            check_rates_last(trainer.agent.traits, trainer.agent_state, ahead)

    def _restore(self, saved: Checkpoint, rows: list[Row]) -> None:
        for name in (
            saved.facts["settings"].keys() & {"memory", "replay", "revise"} - self.fixed.keys()
        ):
            made = saved.facts["settings"][name]
            raise InputError(f"The run's {made} was made in code. Pass it again, as `{name}`.")
        self.unrevised = saved.facts.get("unrevised")
        if "replay" in self.fixed.keys() - saved.facts["settings"].keys():
            raise InputError("The run has a replay already, and a resume can't change it.")
        for name, value in saved.facts["settings"].items():
            if self.fixed.get(name, value) != value:
                raise InputError(
                    f"The run was trained with {name} = {value}, and a resume can't change that to "
                    f"{self.fixed[name]}."
                )
        if isinstance(memory := self.trainer.process.memory, Lent):
            memory.check_holds(saved.facts.get("replay_rows", 1))
        migrations.add_entries(saved, self.trainer.agent_state)
        check_same_numbers(saved, self.trainer.agent_state)
        checkpointing.restore(self.trainer, saved)
        records = Checkpoint(saved.tensors.get("records", {}), saved.facts["records"])
        self.records.restore(records, rows)
        for row in self.records.rows if saved.facts["last_scores"] else ():
            if row["step"] == self.trainer.steps:  # that evaluation was off the schedule
                row |= self.records.evaluation(None, row["member"])
        saved.tensors.clear()  # they map the file, which could then not be removed

    def _until_next_event(self, signals: list[int]) -> None:
        trainer, records, s = self.trainer, self.records, self.settings
        if self.revise and self.unrevised:
            records.forgive(revise_members(trainer, self.revise, self.unrevised))
            self.unrevised = None
        self._refresh()
        before, episodes_before = trainer.steps, trainer.episodes[0]
        periods = (s.log_every, s.eval_every if self.evaluator else 0, s.checkpoint_every)
        stop = min(s.steps, *((before // period + 1) * period for period in periods if period))
        every = s.checkpoint_episodes
        episodes_stop = (episodes_before // every + 1) * every if every else math.inf
        while not signals:
            # A step adds at most one to either count for each environment.
            left = min(stop - trainer.steps, episodes_stop - trainer.episodes[0])
            if left <= 0:
                break
            with trainer.stepper.explaining():
                trainer.stepper.run(-int(-left // trainer.envs))
        try:
            trainer.stepper.check()
        except EnvError as error:
            raise RunError(f"{error}, between steps {before:,} and {trainer.steps:,}.") from error

        logs, evaluates, saves = (_crossed(before, trainer.steps, period) for period in periods)
        if logs or evaluates:
            records.check_health(weights_too=evaluates)
            scores = self._scores() if evaluates else None
            if self.revise and scores is not None:
                self.unrevised = records.usable(scores)
            self._publish(records.close_window(scores))
        saves |= _crossed(episodes_before, trainer.episodes[0], s.checkpoint_episodes)
        if saves and self.folder and trainer.steps < s.steps:
            self.save(None)

    def _calls_the_user(self) -> bool:
        modules = (getattr(x, "__module__", None) for x in (*self.callbacks, self.revise) if x)
        return any(owner_of(module) is not Owner.OURS for module in modules)

    def _refresh(self) -> None:
        """After the user's code has run, and now and then, as it may run on another thread."""
        if not self._calls_the_user() and time.monotonic() < self._refreshed + MOMENT:
            return
        try:
            self.read_once.check()
            self._check_rates(self.trainer.steps + 1)
            self.trainer.stepper.refresh()
        except InputError:  # what was changed can't take effect, or a rate has run out
            self.save(None)
            raise
        self._refreshed = time.monotonic()

    def _finish(self) -> Checkpoint:
        """The last row is off the schedule, so no checkpoint counts it, and a resume drops it."""
        records = self.records
        records.check_health(weights_too=True)
        rows = records.rows[-len(self.trainer.members) :]
        rows = [row for row in rows if row["step"] == self.trainer.steps]  # some may be lost
        logged = records.last_row_step == self.trainer.steps
        scored = logged and rows and rows[0].get("eval_return") is not None
        scores = None if scored else self._scores()
        checkpoint = self.save(scores)
        if not logged:
            rows = records.current_rows(scores)
            records.rows += rows
            self._publish(rows)
        elif scores is not None:
            for row in rows:
                row |= records.evaluation(scores, row["member"])
            if self.folder:
                write_metrics(self.folder.metrics_file, records.columns, records.rows)
            added = ("step", "member", *scores)
            for logger in self.loggers:
                logger([{name: row[name] for name in added} for row in rows])
        return checkpoint

    def _scores(self) -> Scores | None:
        return self.evaluator.means() if self.evaluator else None

    def _publish(self, rows: list[Row]) -> None:
        if self.folder:
            append_metrics(self.folder.metrics_file, self.records.columns, rows)
            draw_samples(self.trainer, self.folder.path)
        if self._calls_the_user():
            self.read_once.watch_environment()
        for callback in self.callbacks:
            answer = callback([dict(row) for row in rows])
            # Not just anything truthy: a lambda may happen to return what it has written.
            if answer is True or str(getattr(answer, "dtype", "")).endswith("bool"):
                self.stopped |= bool(answer)

    def save(self, last_scores: Scores | None) -> Checkpoint:
        self.records.check_health(weights_too=True)
        trainer, records = checkpointing.snapshot(self.trainer), self.records.saved()
        facts = {
            "records": records.facts,
            "episodes": self.trainer.episodes[0],
            "members": [{"seed": m.seed, **m.settings} for m in self.trainer.members],
            **self.subject,
            "settings": self.fixed,
            "length": self.settings.steps,
            "last_scores": None if last_scores is None else self.records.usable(last_scores),
        }
        facts |= {"unrevised": self.unrevised} if self.unrevised else {}
        if isinstance(memory := self.trainer.process.memory, Lent):
            facts["replay_rows"] = len(memory.buffer)
        tensors = trainer.tensors | {"records": records.tensors}
        checkpoint = Checkpoint(tensors, trainer.facts | facts)
        if self.folder:
            self.folder.write_checkpoint(checkpoint, self.settings.keep, self.ends)
        return checkpoint


def _crossed(before: int, after: int, period: int) -> bool:
    return bool(period) and after // period > before // period
