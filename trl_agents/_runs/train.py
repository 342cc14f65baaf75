"""`train`: sets a run up, and sees it through."""

import contextlib
import dataclasses
from pathlib import Path

import torch

from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError, notify
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.datasets import DataLike
from trl_agents._envs.source import EnvLike
from trl_agents._runs import closed_world, history, loggers, machine, population, progress
from trl_agents._runs.as_trained import Task, fixed_settings
from trl_agents._runs.evaluation import Evaluator
from trl_agents._runs.loggers import Logger
from trl_agents._runs.loop import Loop
from trl_agents._runs.records import Records, best_state
from trl_agents._runs.revising import Revise
from trl_agents._runs.run import Callback, Interrupted, Run
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._runs.storage.folder import RunFolder
from trl_agents._runs.storage.metrics import Metrics, write_metrics
from trl_agents._runs.trainer import Trainer
from trl_agents._runs.varying import check_one_program
from trl_agents._runs.warm_start import WarmStart
from trl_agents._settings.config import Config
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings
from trl_agents._training import assembly
from trl_agents._transforms import trace_cache
from trl_agents._transforms.tree import Nest
from trl_agents.memory import Memory, _choosing


def train(
    agent: Agent,
    env: EnvLike | DataLike,
    *,
    out: str | Path | None = None,
    callback: Callback | None = None,
    logger: Logger | None = None,
    progress: bool = True,
    memory: Memory | None = None,
    state: State | None = None,
    weights_only: bool = False,
    revise: Revise | None = None,
    **settings: object,
) -> Run:
    """Train `agent`, or a population of it.

    Args:
        env: An id, a `ta.Env`, a `gymnasium.Env`, a vector environment, a TorchRL `EnvBase`, a
            PettingZoo parallel environment, or a factory. For an agent that was made without one,
            its data.
        out: A folder for the configuration, metrics and checkpoints. Without one, nothing is
            written, and nothing is evaluated unless `eval_every` is given.
        callback: Gets a row of metrics for each member whenever they are logged. Returning True
            ends the run there.
        logger: A TorchRL `Logger`, which gets each metric too. It is left open.
        progress: Show a progress bar, if standard error is a terminal.
        memory: Takes the place of the replay or rollout that the settings describe.
        state: Start from this state: one member's for all, or a population's for one each.
        weights_only: Take only its weights and statistics, with new optimizers and counters.
        revise: `revise(state, scores, key)` gives the population's state after each evaluation.
        settings: By the names of the flags: `steps`, `seed`, `seeds`, `vary`, `envs`,
            `batch_size`, `warmup`, `backend`, and so on.

    Raises:
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM. Its `run` is the run so far.
    """
    chosen = assembly.run_settings(agent, settings, memory, **({} if out else {"eval_every": 0}))
    source = assembly.open_source(agent.traits.experience, env, chosen)
    count = source.num_envs if isinstance(source, EnvSource) else None
    if count not in (None, chosen.envs) and "envs" in settings:
        raise InputError(f"envs is {chosen.envs}, but the vector environment has {count}.")
    if weights_only and state is None:
        raise InputError("weights_only needs a `state` to take them from.")
    start = None if state is None else WarmStart(agent, state, weights_only, bool(chosen.vary))
    launch = Launch(agent, source, chosen, callback, logger, progress, memory, revise, start)
    if out is None:
        return launch.run(None)
    folder = RunFolder(out)
    with folder.locked():
        folder.check_unused()
        return launch.run(folder)


def _fixed(config: Config, memory: Memory | None, revise: Revise | None) -> SettingValues:
    """The settings that decide what a run learns, as JSON values."""
    fixed = fixed_settings(config.settings)
    fixed |= {"memory": repr(memory)} if memory else {}
    return fixed | ({"revise": "revise function"} if revise else {})


@dataclasses.dataclass
class Launch:
    agent: Agent
    source: assembly.Source
    settings: RunSettings
    callback: Callback | None
    logger: Logger | None
    progress: bool
    memory: Memory | None
    revise: Revise | None
    warm_start: WarmStart | None = None
    env_id: str | None = None  # what a resumed run's file says, for a source that has no id

    def run(
        self,
        folder: RunFolder | None,
        saved: Checkpoint | None = None,
        metrics: Metrics | None = None,
    ) -> Run:
        """Train from the start or from `saved`. Nothing is written until all has been checked."""
        loggers.check(self.logger, self.settings.tensorboard, folder)
        with contextlib.ExitStack() as stack:
            loop, threads = self._loop(stack, folder)
            config, trainer = self._config(), loop.trainer
            loop.fixed = _fixed(config, self.memory, self.revise)
            columns = loop.records.own_columns
            rows = history.earlier_rows(metrics, columns, trainer.members) if metrics else []
            loop.start(saved, rows)
            facts = closed_world.facts(config, self.source, trainer.process)
            with progress.compiling_notice(self.progress), trace_cache.determined_by(facts):
                backend = trainer.prepare(self.settings.backend)
                if backend != "compiled":
                    torch.set_num_threads(threads.unspread)
                if loop.evaluator:
                    loop.evaluator.prepare(backend)
            population.check_all_matter(
                self.agent, trainer.members, trainer.agent_state, trainer.stepper.read
            )
            signals = stack.enter_context(machine.deferred_signals())
            if folder:
                folder.write_config(config)
                if metrics and metrics.path == folder.metrics_file:
                    history.keep_what_was_added(metrics, columns, loop.records.last_row_step)
                folder.set_aside_after(loop.trainer.steps)
                write_metrics(folder.metrics_file, loop.records.columns, loop.records.rows)
                if self.warm_start:  # which a resume couldn't make again
                    loop.save(None)
            loop.callbacks = self._listeners(stack, loop)
            checkpoint = loop.run(signals)
        run = self._result(loop, checkpoint, config, backend)
        if signals:
            raise Interrupted(signals[0], run)
        return run

    def _loop(
        self, stack: contextlib.ExitStack, folder: RunFolder | None
    ) -> tuple[Loop, machine.Threads]:
        s = self.settings
        members = population.members_of(self.agent, s)
        self.agent = population.as_built_for(self.agent, members[0])
        population.check_room(self.agent, self.source, s, self.memory, members)
        states = population.initial_states(self.agent, members, machine.usable_device(s.device))
        states = self.warm_start(states) if self.warm_start else states
        weights = population.weight_count(self.agent, states[0])
        apart = len(members) if population.can_run_apart(states[0], s.backend) else 1
        threads = machine.threads_for(weights, s.threads, apart)
        crew = stack.enter_context(machine.using_threads(threads))
        source, seeds = self.source, tuple(member.seed for member in members)
        s = self.settings = assembly.fitted(
            self.agent, source, dataclasses.replace(s, threads=threads.stored)
        )
        process = assembly.assemble(self.agent, source, s, self.memory, seeds, states[0])
        if process.envs:
            stack.callback(process.envs.close)
        check_one_program(self.agent, members, process, states[0])
        trainer = Trainer(process, members, states, crew)
        evaluator = self._evaluator(stack, trainer.state["agent"])
        if self.revise is not None and not (callable(self.revise) and evaluator):
            raise InputError(
                "revise is a function of each evaluation's scores, so it needs eval_every."
            )
        origin = self.agent.traits.origin
        subject: dict[str, object] = {"spaces": source.signature, "task": list(Task.of(source))}
        subject["agent"] = origin.recipe.name if origin else None
        subject["env"] = (source.id or self.env_id) if isinstance(source, EnvSource) else None
        return Loop(trainer, subject, Records(trainer), s, evaluator, folder, self.revise), threads

    def _evaluator(self, stack: contextlib.ExitStack, state: Nest) -> Evaluator | None:
        s, source = self.settings, self.source
        if not (s.eval_every and isinstance(source, EnvSource)):
            return None
        try:
            evaluator = Evaluator(self.agent, state, source, s.eval_episodes, 0, None, True)
        except InputError as error:
            notify(f"Training without evaluation. {error}")
            return None
        return stack.enter_context(contextlib.closing(evaluator))

    def _listeners(self, stack: contextlib.ExitStack, loop: Loop) -> list[Callback]:
        folder, step = loop.folder, loop.trainer.steps
        found = stack.enter_context(progress.progress_bar(step, self.settings.steps, self.progress))
        if folder and self.settings.tensorboard:
            found.append(
                stack.enter_context(loggers.tensorboard(folder, loop.records.last_row_step))
            )
        if self.logger is not None:
            found.append(loggers.as_scalars(self.logger.log_scalar))
        return found + ([self.callback] if self.callback else [])

    def _config(self) -> Config:
        origin, s = self.agent.traits.origin, self.settings
        of_run = s.used_for(self.agent.traits.experience)
        if self.memory is not None:
            of_run = {name: x for name, x in of_run.items() if name not in _choosing.SETTINGS}
        of_run["vary"] = population.varied_values(self.agent, s)
        env = self.source.id or self.env_id
        if origin is None:
            return Config(None, env, of_run)
        recipe, values = origin.recipe, origin.recipe.schema.stored(origin.values)
        return Config(recipe.name, env, values | of_run, recipe.sha256)

    def _result(self, loop: Loop, checkpoint: Checkpoint, config: Config, backend: str) -> Run:
        trainer, best = loop.trainer, best_state(checkpoint)
        return Run(
            agent=self.agent,
            state=population.as_state(trainer.agent_state),
            best=population.as_state(best) if best else None,
            replay=trainer.replay,
            metrics=loop.records.rows,
            members=trainer.members,
            diverged=loop.records.diverged,
            steps=trainer.steps,
            backend=backend,
            out=loop.folder.path if loop.folder else None,
            config=config,
            checkpoint=checkpoint,
        )
