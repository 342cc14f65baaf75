"""Sets a run up, new or resumed, and sees it through."""

import contextlib
import dataclasses

from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, notify
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.pure.batch import PureSource
from trl_agents._jit import using_backend
from trl_agents._recipe.recipe import origin_of
from trl_agents._run import displays, loggers, machine, population
from trl_agents._run.engine import Engine, Revise
from trl_agents._run.evaluation import Evaluator, evaluation_columns
from trl_agents._run.loggers import Logger
from trl_agents._run.loop import Loop
from trl_agents._run.population import check_one_program
from trl_agents._run.read_once import ReadOnce
from trl_agents._run.run import Callback, Interrupted, Run
from trl_agents._run.tracking import Tracker
from trl_agents._run.warm_start import WarmStart
from trl_agents._settings.config import Config
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import ENV, RunSettings
from trl_agents._store import identity, loading, migrations
from trl_agents._store.best import best_state
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.consistency import Task, fixed_settings, title_of
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Metrics, write_metrics
from trl_agents._torch.threads import use_threads
from trl_agents._training import assembly, stored_data
from trl_agents._training.stored_data import Stored
from trl_agents.memory import Memory, _choosing, _user_replay
from trl_agents.memory._user_replay import UserReplay


@dataclasses.dataclass(frozen=True)
class Given:
    """The parts of a run that no file can hold, so that a resume must be given them again."""

    memory: Memory | None
    data: Stored | None
    replay: TensorDictReplayBuffer | None
    revise: Revise | None


@dataclasses.dataclass
class Launch:
    agent: Agent
    source: assembly.Source
    settings: RunSettings
    callback: Callback | None
    logger: Logger | None
    progress: bool
    given: Given
    warm_start: WarmStart | None = None
    env_id: str | None = None  # what a resumed run's file says, for a source that has no id
    provenance: SettingValues = dataclasses.field(default_factory=dict)  # a name, or a resumed one
    must_evaluate: bool = False

    def run(
        self,
        folder: RunFolder | None,
        saved: Checkpoint | None = None,
        metrics: Metrics | None = None,
    ) -> Run:
        """Train from the start or from `saved`. Nothing is written until all has been checked."""
        loggers.check_loggers(self.logger, self.settings.tensorboard, folder)
        with contextlib.ExitStack() as stack:
            loop, threads = self._loop(stack, folder)
            config, engine = self._config(), loop.engine
            loop.ends = config.provenance.get("ended", ())
            loop.fixed |= fixed_settings(config.settings)
            columns = loop.tracker.own_columns
            labels = [member.labels for member in engine.members]
            logged = migrations.logged(saved, columns)
            rows = metrics.as_rows_of(columns, labels, logged) if metrics else []
            loop.start(saved, rows, may_stop=self.callback is not None)
            if isinstance(memory := engine.process.memory, UserReplay):
                stack.callback(memory.flush)
            with displays.compiling_notice(self.progress):
                backend = engine.prepare(self.settings.backend)
                if backend != "compiled":
                    use_threads(threads.unspread)
                if loop.evaluator:
                    loop.evaluator.prepare(backend)
            population.check_all_matter(
                self.agent, engine.members, engine.agent_state, engine.stepper.read
            )
            signals = stack.enter_context(machine.deferred_signals())
            if folder:
                folder.write_config(config)
                if metrics and metrics.path == folder.metrics_file:
                    metrics.keep_what_was_added(columns, loop.tracker.last_row_step)
                folder.set_aside_after(loop.engine.steps)
                write_metrics(folder.metrics_file, loop.tracker.columns, loop.tracker.rows)
                if self.warm_start:  # which a resume couldn't make again
                    loop.save(None)
            loop.callbacks = self._listeners(stack, loop, config)
            checkpoint = loop.run(signals)
        run = self._result(loop, checkpoint, config, engine.stepper.backend)
        if signals:
            raise Interrupted(signals[0], run)
        if not (loop.length.updates or loop.stopped):
            notify(f"The run made no update in its {run.steps:,} steps, so nothing was learned.")
        return run

    def _loop(
        self, stack: contextlib.ExitStack, folder: RunFolder | None
    ) -> tuple[Loop, machine.Threads]:
        s = self.settings
        members = population.members_of(self.agent, self.source, s)
        self.agent = population.as_built_for(self.agent, members[0])
        memory, revise = self._memory(), self.given.revise
        population.check_capacity(self.agent, self.source, s, memory, members)
        states = population.initial_states(self.agent, members, machine.usable_device(s.device))
        states = self.warm_start(self.agent, members, states) if self.warm_start else states
        weights = population.weight_count(self.agent, states[0])
        apart = len(members) if population.can_run_apart(states[0], s.backend) else 1
        threads = machine.threads_for(weights, s.threads, apart)
        pool = stack.enter_context(machine.using_threads(threads))
        source, seeds = self.source, tuple(member.seed for member in members)
        s = self.settings = assembly.fitted(
            self.agent, source, dataclasses.replace(s, threads=threads.stored)
        )
        data = stored_data.loaded(self.given.data, self.agent, s)
        process = assembly.assemble(self.agent, source, s, memory, seeds, states[0], data)
        if process.envs:
            stack.callback(process.envs.close)
        check_one_program(self.agent, members, process, states[0])
        with using_backend("eager" if s.backend == "eager" else "traced"):  # for the first resets
            engine = Engine(process, members, states, pool)
        evaluator = self._evaluator(stack, engine)
        if revise is not None and not (callable(revise) and evaluator):
            raise InputError(
                "revise is a function of each evaluation's scores, so it needs eval_every."
            )
        origin = origin_of(self.agent)
        subject: dict[str, object] = {"spaces": source.signature, "task": list(Task.of(source))}
        subject["agent"] = origin.recipe.name if origin else None
        subject["env"] = (source.id or self.env_id) if isinstance(source, EnvSource) else None
        columns = evaluation_columns(source.spaces) if isinstance(source, EnvSource) else []
        tracker = Tracker(engine, columns)
        read_once = ReadOnce(self.agent, source, process.envs, s.envs * len(members))
        loop = Loop(engine, subject, tracker, s, evaluator, folder, revise, read_once)
        if memory:
            loop.fixed["replay" if isinstance(memory, UserReplay) else "memory"] = repr(memory)
        if isinstance(source, PureSource):
            loop.fixed |= {f"{ENV}{name}": x.tolist() for name, x in source.rules.hyper.items()}
        loop.fixed |= {"revise": "revise function"} if revise else {}
        loop.fixed |= {"transitions": stored_data.checksum(data)} if data else {}
        return loop, threads

    def _memory(self) -> Memory | None:
        s, memory, replay = self.settings, self.given.memory, self.given.replay
        if replay is None:
            return memory
        if "buffer_size" in self.agent.traits.experience.unused:
            noun = self.agent.traits.experience.noun
            raise InputError(f"This agent learns from {noun}, so it can't use a replay.")
        if memory is not None or s.data:
            raise InputError("replay takes the place of memory and data. Put the data in it.")
        if s.seeds > 1 or s.vary:
            raise InputError("A replay of your own serves one agent, so seeds and vary can't.")
        return UserReplay(replay, s, self.agent.traits.in_sequences)

    def _evaluator(self, stack: contextlib.ExitStack, engine: Engine) -> Evaluator | None:
        s, source = self.settings, self.source
        if not (s.eval_every and isinstance(source, EnvSource)):
            return None
        state = engine.state["agent"]
        values = [population.env_values(x.settings) for x in engine.members]
        try:
            evaluator = Evaluator(
                self.agent, state, source, s.eval_episodes, 0, None, "select", values
            )
        except InputError as error:
            if self.must_evaluate:
                raise
            notify(f"Training without evaluation. {error}")
            return None
        return stack.enter_context(contextlib.closing(evaluator))

    def _listeners(self, stack: contextlib.ExitStack, loop: Loop, config: Config) -> list[Callback]:
        folder, step = loop.folder, loop.engine.steps
        found = stack.enter_context(displays.progress_bar(step, self.settings.steps, self.progress))
        members, settings = loop.engine.members, loggers.hparams(config, loop.engine.agent_state)
        if self.logger is not None:
            if hasattr(self.logger, "log_hparams"):
                self.logger.log_hparams(settings)
            loop.loggers.append(loggers.as_scalars(self.logger.log_scalar, members))
        if folder and self.settings.tensorboard:
            board = loggers.tensorboard(folder, loop.tracker.last_row_step, members, settings)
            loop.loggers.append(stack.enter_context(board))
        return found + loop.loggers + ([self.callback] if self.callback else [])

    def _config(self) -> Config:
        origin, s = origin_of(self.agent), self.settings
        of_run = s.used_for(self.agent.traits.experience)
        if self.given.memory is not None or self.given.replay is not None:
            used = _user_replay.SETTINGS if self.given.memory is None else ()
            idle = set(_choosing.SETTINGS) - set(used)
            of_run = {name: x for name, x in of_run.items() if name not in idle}
        of_run["vary"] = population.varied_values(self.agent, self.source, s)
        env = self.source.id or self.env_id
        code = identity.of_agent(self.agent) | identity.of_source(self.source)
        edited = self.warm_start.edited if self.warm_start else {}
        task = title_of(self.source) if isinstance(self.source, EnvSource) and not env else None
        provenance = {"code": code, "edited": edited, "task": task} | self.provenance
        if origin is None:
            return Config(None, env, of_run, provenance)
        recipe, values = origin.recipe, origin.recipe.schema.stored(origin.values)
        return Config(recipe.name, env, values | of_run, provenance)

    def _result(self, loop: Loop, checkpoint: Checkpoint, config: Config, backend: str) -> Run:
        engine, best = loop.engine, best_state(checkpoint)
        return Run(
            agent=self.agent,
            state=loading.as_state(engine.agent_state),
            best=loading.as_state(best) if best else None,
            replay=engine.replay,
            metrics=loop.tracker.rows,
            members=engine.members,
            diverged=loop.tracker.diverged,
            steps=engine.steps,
            backend=backend,
            out=loop.folder.path if loop.folder else None,
            config=config,
            checkpoint=checkpoint,
        )
