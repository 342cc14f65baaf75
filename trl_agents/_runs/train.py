"""`train`: sets a run up, and sees it through."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, notify
from trl_agents._envs.datasets import DataLike, DataSource
from trl_agents._envs.hosts.base import Array, Seeds
from trl_agents._envs.hosts.opening import open_envs
from trl_agents._envs.source import EnvLike, EnvSource
from trl_agents._runs import loggers, machine, population, progress
from trl_agents._runs.data_trainer import DataTrainer
from trl_agents._runs.env_trainer import EnvTrainer
from trl_agents._runs.evaluation import Evaluator, check_fit
from trl_agents._runs.loop import Loop
from trl_agents._runs.records import Records, best_state
from trl_agents._runs.run import Callback, Interrupted, Run
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._runs.storage.folder import Row, RunFolder
from trl_agents._settings.config import Config
from trl_agents._settings.experience import Experience
from trl_agents._settings.fields import canonical
from trl_agents._settings.run import ADJUSTABLE, REPORTING, RunSettings


def train(
    agent: Agent,
    env: EnvLike | DataLike,
    *,
    out: str | Path | None = None,
    callback: Callback | None = None,
    logger: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train `agent`, or a population of it, from the start.

    Args:
        env: An id, a `gymnasium.Env`, a vector environment, a TorchRL `EnvBase`, a PettingZoo
            parallel environment, or a factory. For an agent that was made without one, its data.
        out: A folder for the configuration, metrics and checkpoints. Without one, nothing is
            written, and nothing is evaluated unless `eval_every` is given.
        callback: Gets a row of metrics for each member whenever they are logged. Returning True
            ends the run there.
        logger: A TorchRL `Logger`, which gets each metric too. It is left open.
        progress: Show a progress bar, if standard error is a terminal.
        settings: By the names of the flags: `steps`, `seed`, `seeds`, `vary`, `envs`,
            `batch_size`, `warmup`, `backend`, and so on.

    Raises:
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM. Its `run` is the run so far.
    """
    if not isinstance(agent, Agent):
        raise InputError(f"Expected an agent, such as ta.dqn(env), not {type(agent).__name__}.")
    own = agent.traits.recipe.settings if agent.traits.recipe else None
    if misplaced := [name for name in settings if own and canonical(name) in own.names()]:
        raise InputError(f"'{misplaced[0]}' is a setting of the agent: pass it where that is made.")
    defaults = dict(agent.traits.run_defaults) | ({} if out else {"eval_every": 0})
    chosen = RunSettings.for_agent(agent.traits.experience, defaults, settings)
    source = open_source(agent.traits.experience, env, chosen)
    count = source.num_envs if isinstance(source, EnvSource) else None
    if count not in (None, chosen.envs) and "envs" in settings:
        raise InputError(f"envs is {chosen.envs}, but the vector environment has {count}.")
    training = Training(agent, source, chosen, callback, logger, progress)
    if out is None:
        return training.run(None)
    folder = RunFolder(out)
    with folder.locked():
        folder.check_unused()
        return training.run(folder)


def open_source(experience: Experience, env: Any, settings: RunSettings) -> EnvSource | DataSource:
    if not experience.needs_env:
        return DataSource(env, settings.env_kwargs)
    return EnvSource(env, settings.env_kwargs, settings.mask_from_info)


def _fixed(config: Config) -> dict[str, Any]:
    """The settings that decide what a run learns, as JSON values."""
    fixed = {name: x for name, x in config.settings.items() if name not in ADJUSTABLE + REPORTING}
    result: dict[str, Any] = json.loads(json.dumps(fixed, default=str))
    return result


@dataclasses.dataclass
class Training:
    agent: Agent
    source: EnvSource | DataSource
    settings: RunSettings
    callback: Callback | None
    logger: Any
    progress: bool

    def run(
        self,
        folder: RunFolder | None,
        saved: Checkpoint | None = None,
        rows: list[Row] | None = None,
    ) -> Run:
        """Train from the start or from `saved`. Nothing is written until all has been checked."""
        loggers.check(self.logger, self.settings.tensorboard, folder)
        with contextlib.ExitStack() as stack:
            loop = self._loop(stack, folder)
            config, trainer = self._config(), loop.trainer
            loop.fixed = _fixed(config)
            loop.start(saved, rows or [])
            with progress.compiling_notice(self.progress):
                backend = trainer.prepare()
            population.check_all_matter(self.agent, trainer.members, trainer.state, trainer.read)
            signals = stack.enter_context(machine.deferred_signals())
            if folder:
                folder.write_config(config)
                folder.set_aside_after(loop.trainer.steps)
                folder.start_metrics(loop.records.columns, loop.records.rows)
            loop.callbacks = self._listeners(stack, loop)
            checkpoint = loop.run(signals)
        run = self._result(loop, checkpoint, config, backend)
        if signals:
            raise Interrupted(signals[0], run)
        return run

    def _loop(self, stack: contextlib.ExitStack, folder: RunFolder | None) -> Loop:
        s = self.settings
        members = population.members_of(self.agent, s)
        self.agent = population.as_built_for(self.agent, members[0])
        state = population.initial_states(self.agent, members, machine.usable_device(s.device))
        threads = stack.enter_context(machine.torch_settings(state, s.threads))
        s = self.settings = dataclasses.replace(s, threads=threads)
        if isinstance(source := self.source, DataSource):
            learner = DataTrainer(self.agent, members, state, source, s)
            return Loop(learner, Records(learner), s, None, folder)
        check_fit(self.agent, source)
        s = self.settings = dataclasses.replace(s, envs=source.num_envs or s.envs)
        seeds = Seeds(tuple(member.seed for member in members), s.envs)
        envs = stack.enter_context(contextlib.closing(open_envs(source, seeds, s.workers)))
        trainer = EnvTrainer(self.agent, members, state, envs, s)
        return Loop(trainer, Records(trainer), s, self._evaluator(stack, state, source), folder)

    def _evaluator(
        self, stack: contextlib.ExitStack, state: dict[str, Any], source: EnvSource
    ) -> Callable[[], Array] | None:
        s = self.settings
        if not s.eval_every:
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
        recipe, s = self.agent.traits.recipe, self.settings
        values: Mapping[str, Any] = recipe.settings.as_dict() if recipe else {}
        own = s.used_for(self.agent.traits.experience)
        own["vary"] = population.varied_values(self.agent, s)
        return Config(recipe.name if recipe else None, self.source.id, {**values, **own})

    def _result(self, loop: Loop, checkpoint: Checkpoint, config: Config, backend: str) -> Run:
        trainer, best = loop.trainer, best_state(checkpoint)
        return Run(
            agent=self.agent,
            state=population.as_state(trainer.state),
            best=population.as_state(best) if best else None,
            replay=trainer.batches.as_replay_buffer(self.settings.seed),
            metrics=loop.records.rows,
            members=trainer.members,
            diverged=loop.records.diverged,
            steps=trainer.steps,
            backend=backend,
            out=loop.folder.path if loop.folder else None,
            config=config,
            checkpoint=checkpoint,
        )
