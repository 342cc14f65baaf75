"""Runs and states on disk: saving, loading and resuming them."""

import dataclasses
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent, State, check_is_agent, check_is_state
from trl_agents._agent.recipe import Recipe, find_recipe
from trl_agents._agent.traits import Origin
from trl_agents._base.errors import InputError
from trl_agents._base.naming import refuse_code_inside
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.datasets import DataLike, DataSource
from trl_agents._envs.source import EnvLike
from trl_agents._runs import as_trained, identity, migrations, population
from trl_agents._runs.as_trained import check_same_code
from trl_agents._runs.edits import checkpoint_of, edited_numbers
from trl_agents._runs.launch import Given, Launch
from trl_agents._runs.loggers import Logger
from trl_agents._runs.records import best_state
from trl_agents._runs.revising import Revise
from trl_agents._runs.run import Callback, Run
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._runs.storage.folder import RunFolder
from trl_agents._runs.storage.metrics import write_metrics
from trl_agents._settings.config import Config, layered
from trl_agents._settings.fields import SettingValues, by_proper_name
from trl_agents._settings.run import ADJUSTABLE, RunSettings, refuse_idle
from trl_agents._settings.schema import Schema
from trl_agents._training import stored_data
from trl_agents._training.assembly import Source, open_source, subject_of
from trl_agents._training.stored_data import Stored
from trl_agents._transforms import tree
from trl_agents.memory import Memory


def save(what: State | Run, path: str | Path) -> None:
    """Save a state as one file, or a whole run as a folder that `resume` continues."""
    if isinstance(what, Run):
        folder, checkpoint = RunFolder(path), checkpoint_of(what)
        with folder.locked():
            folder.check_unused()
            before = what.config.provenance
            edited = before.get("edited", {}) | edited_numbers(what, checkpoint)
            provenance = before | {"edited": edited}
            folder.write_config(dataclasses.replace(what.config, provenance=provenance))
            columns = list(dict.fromkeys(name for row in what.metrics for name in row))
            write_metrics(folder.metrics_file, columns, what.metrics)
            folder.write_checkpoint(checkpoint, keep=0)
    elif isinstance(what, TensorDictBase):
        check_is_state(what)
        Checkpoint({"state": tree.as_nest(what)}, {}).write(Path(path).expanduser())
    else:
        raise InputError(f"save takes a state or a run, then a path, not {type(what).__name__}.")


def load(
    path: str | Path,
    agent: Agent | None = None,
    checkpoint: str | int = "latest",
    *,
    changed_code: bool = False,
) -> State:
    """The state in a file, or in a run folder, on the CPU. With `agent`, it is checked to fit.

    In a folder, `checkpoint` is "latest", "best", "step:N" or "episode:N". `changed_code` takes an
    agent whose code has been edited since.
    """
    path = Path(path).expanduser()
    if agent is not None:
        check_is_agent(agent)
    if path.is_dir():
        state, saved = stored_state(folder := RunFolder(path), checkpoint)
        if agent is not None and folder.config_file.is_file() and not changed_code:
            part = "" if agent.traits.origin else "policy"
            check_agents_code(folder, folder.read_config(), agent, part)
    elif checkpoint != "latest":
        raise InputError(f"{path} is one file. Only a run folder has checkpoints to choose from.")
    else:
        saved = Checkpoint.read(path)
        nest = tree.map_leaves(lambda leaf: leaf.clone(), saved.tensors["state"])
        whole_run = bool(saved.facts)
        state = population.as_state(nest) if whole_run else _as_saved(nest)
    if agent is not None:
        _check_plays_alike(path, saved, agent)
        agent.unpacked(state[0] if state.ndim else state)
    return state


def load_agent(path: str | Path, *, changed_code: bool = False) -> Agent:
    """The agent that a run folder trained, from its recipe and its settings."""
    return StoredRun.open(path, changed_code=changed_code).agent


def resume(
    path: str | Path,
    agent: Agent | None = None,
    env: EnvLike | DataLike | None = None,
    *,
    checkpoint: str | int = "latest",
    out: str | Path | None = None,
    callback: Callback | None = None,
    logger: Logger | None = None,
    progress: bool = True,
    memory: Memory | None = None,
    data: Stored | None = None,
    replay: TensorDictReplayBuffer | None = None,
    revise: Revise | None = None,
    changed_code: bool = False,
    **settings: Any,
) -> Run:
    """Finish the run in a folder, or extend it to `steps` in all.

    At its own length it is as if it had never stopped. At another, schedules that are a share of
    the run stretch with it.

    Args:
        agent: Needed if it was composed in code.
        env: Needed if it has no id.
        memory: Needed if `train` was given one, as are `replay` and `revise`.
        data: Needed if it was made in code, or has moved.
        checkpoint: "latest", "step:N" or "episode:N". An older one needs `out`.
        out: Continue in this new folder, and leave the old one as it is.
        changed_code: Go on although the code of the agent or the environment has been edited.
        settings: `steps`, `backend`, `device`, `threads`, `workers`, `checkpoint_every`, `keep`,
            `tensorboard`.
    """
    changes = by_proper_name(settings, RunSettings.names())
    if fixed := [name for name in changes if name not in ADJUSTABLE]:
        raise InputError(f"A resume can't change {fixed[0]}, only {', '.join(ADJUSTABLE)}.")
    if str(checkpoint).lower() == "best":
        raise InputError("The best policy has no replay or environments to resume with.")
    if checkpoint != "latest" and out is None:
        raise InputError(
            "Resuming from an older checkpoint would overwrite what came after it. Give a new "
            "folder with --out."
        )
    # An edit of its settings is refused further on.
    stored = StoredRun.open(path, agent, env, as_written=True, changed_code=changed_code)
    if not changed_code:
        check_same_code(stored.folder, stored.config, identity.of_source(stored.source), None)
    target = stored.folder if out is None else RunFolder(out)
    with target.locked():
        if out is not None:
            target.check_unused()
        changes |= stored_data.as_settings(data)
        if "data" in changes and not stored.settings.data:
            raise InputError("The run had no data. To go on with some, use `state=` in ta.train.")
        recipe = origin.recipe if (origin := stored.agent.traits.origin) else None
        asked = as_trained.asked_checkpoints(stored.config, recipe) | changes
        chosen = dataclasses.replace(stored.settings, **changes).keeping(asked)
        refuse_idle(changes, stored.agent.traits.experience.unused, "the run has no environments")
        saved, same_task, metrics = None, False, stored.folder.read_metrics()
        if stored.folder.saved() or checkpoint != "latest":
            saved = stored.folder.read_checkpoint(str(checkpoint).lower(), or_earlier=True)
            saved.facts.setdefault("length", stored.settings.steps)
            stored = stored.as_it_began(saved)
            stored.check_matches(saved)
            same_task = as_trained.check_same_task(stored.config, saved, stored.source)
            newer = as_trained.settings_since_added(stored.config)
            saved.facts["settings"] = newer | saved.facts["settings"]
            if "steps" in changes and chosen.steps <= saved.facts["steps"] - chosen.envs:
                raise InputError(
                    f"steps counts from the start, and the run has already taken "
                    f"{saved.facts['steps']:,}."
                )
        elif rows := metrics.rows(()):
            _check_nothing_is_lost(stored, chosen, rows[-1]["step"])
        given = Given(memory, data, replay, revise)
        launch = Launch(stored.agent, stored.source, chosen, callback, logger, progress, given)
        launch.env_id = stored.config.env if same_task else None
        launch.provenance = _provenance(stored, saved, chosen)
        return launch.run(target, saved, metrics)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    config: Config
    agent: Agent
    source: Source
    settings: RunSettings

    @classmethod
    def open(
        cls,
        path: str | Path,
        agent: Agent | None = None,
        env: EnvLike | DataLike | None = None,
        env_kwargs: SettingValues | None = None,
        as_written: bool = False,
        changed_code: bool = False,
    ) -> "StoredRun":
        """With the settings that were trained, or `as_written` in a file that may be edited."""
        folder = RunFolder(path)
        config = folder.read_config()
        if (env is None and config.env is None) or (agent is None and config.agent is None):
            missing = "agent" if agent is None and config.agent is None else "environment or data"
            raise InputError(
                f"The {missing} of {folder.path} was made in code. Use ta.load or ta.resume, and "
                "pass it again."
            )
        if agent is None:
            recipe = _stored_recipe(folder, config)
            config = config if as_written else as_trained.trained_config(folder, config, recipe)
            (of_agent, rest), experience = (
                layered(recipe.schema, config.settings),
                recipe.experience,
            )
        else:
            check_is_agent(agent)
            if origin := agent.traits.origin:
                agent = _with_stored_settings(origin, config) or agent
            rest, experience = config.run_settings(), agent.traits.experience
        settings = RunSettings.of(rest if env_kwargs is None else rest | {"env_kwargs": env_kwargs})
        if env is None and experience.needs_env:
            refuse_code_inside(folder.path, str(config.env), "environment")
        for wrapper in settings.wrappers:
            refuse_code_inside(folder.path, wrapper, "wrapper")
        source = open_source(experience, config.env if env is None else env, settings)
        agent = agent or recipe.made(subject_of(source), of_agent, {})
        if not changed_code:
            check_agents_code(folder, config, agent)
        return cls(folder, config, agent, source, settings)

    def as_it_began(self, saved: Checkpoint) -> "StoredRun":
        """With the data or the observations of `saved`, where a new run would get others."""
        source = migrations.data_as_in(saved, self.source, self.settings)
        agent, source = migrations.counters_as_in(saved, self.agent, source)
        return dataclasses.replace(self, agent=agent, source=source)

    def env_source(self) -> EnvSource:
        if isinstance(self.source, DataSource):
            raise InputError(f"{self.folder.path} learned from data, and has no environment.")
        return self.source

    def check_matches(self, saved: Checkpoint) -> None:
        if isinstance(self.source, EnvSource):
            migrations.rename_entries(saved, self.source.spaces)
        found = self.source.signature
        if saved.facts["spaces"] != found:
            raise InputError(
                f"The run was trained on {'; '.join(saved.facts['spaces'])}. It is now given "
                f"{'; '.join(found)}."
            )


def stored_state(folder: RunFolder, choice: str | int) -> tuple[State, Checkpoint]:
    choice = str(choice).strip().lower()
    saved = folder.read_checkpoint("latest" if choice == "best" else choice)
    stacked = best_state(saved) if choice == "best" else saved.tensors["state"]
    if stacked is None:
        raise InputError(f"{folder.path} has no best policy, as it hasn't been evaluated.")
    return population.as_state(stacked), saved


def state_to_go_on_from(path: Path, choice: str, member: int | None) -> State:
    states = stored_state(RunFolder(path), choice)[0].reshape(-1)
    return states[chosen_members(member, len(states))]


def one_member(folder: RunFolder, checkpoint: str, member: int | None) -> State:
    states = stored_state(folder, checkpoint)[0].reshape(-1)
    index, *others = chosen_members(member, len(states))
    if others:
        raise InputError(f"{folder.path} has {len(states)} members. Choose one with --member.")
    return states[index]


def chosen_members(member: int | None, count: int) -> list[int]:
    if member is not None and not 0 <= member < count:
        raise InputError(f"There is no member {member}: they go from 0 to {count - 1}.")
    return list(range(count)) if member is None else [member]


def _check_nothing_is_lost(stored: StoredRun, chosen: RunSettings, logged: int) -> None:
    """A run that was killed before its first checkpoint starts over, and logs the same again."""
    first = min(stored.settings.checkpoint_every or chosen.steps, chosen.steps)
    if logged >= first + chosen.envs:
        raise InputError(
            f"{stored.folder.path} has metrics up to step {logged:,}, and no checkpoint. To start "
            "over, move metrics.csv away."
        )


def _as_saved(nest: tree.Nest) -> State:
    return TensorDict(nest, nest["counters"]["steps"].shape)


def _stored_recipe(folder: RunFolder, config: Config) -> Recipe:
    refuse_code_inside(folder.path, str(config.agent), "recipe")
    try:
        return find_recipe(str(config.agent))
    except InputError as error:
        raise InputError(
            f"{folder.path} was made by a recipe that isn't here. {error} In Python, ta.load needs "
            "no recipe, and ta.resume takes the agent."
        ) from error


def check_agents_code(folder: RunFolder, config: Config, agent: Agent, part: str = "") -> None:
    """All of it, or the one `part`."""
    origin, code = agent.traits.origin, identity.of_agent(agent)
    if origin and config.agent and origin.recipe.is_shipped != (":" not in config.agent):
        raise InputError(
            f"{folder.path} was made by {config.agent}, not by {origin.recipe.name}. If the "
            "weights mean the same to it, give --changed-code, or changed_code=True."
        )
    code = {name: x for name, x in code.items() if part in ("", name)}
    check_same_code(folder, config, code, origin.recipe.file if origin else None)


def _with_stored_settings(origin: Origin, config: Config) -> Agent | None:
    """What the user left to a default or a preset is as it was, whatever those are now."""
    schema = origin.recipe.schema
    if config.agent != origin.recipe.name:
        return None
    stored = schema.defaults | layered(schema, _plain(config, schema))[0]
    left = stored.keys() - origin.given - set(schema.in_code)
    changes = {name: schema.read(name, stored[name]) for name in left}
    return None if changes.items() <= origin.values.items() else origin.remade(**changes)


def _plain(config: Config, schema: Schema) -> SettingValues:
    return {name: x for name, x in config.settings.items() if name not in schema.in_code}


def _check_plays_alike(path: Path, saved: Checkpoint, agent: Agent) -> None:
    """Its numbers may differ, as the state has its own."""
    if (origin := agent.traits.origin) is None:
        return
    schema = origin.recipe.schema
    for name, value in as_trained.fixed_settings(schema.stored(origin.values)).items():
        trained = saved.facts.get("settings", {}).get(name, value)
        if trained != value and not (schema.can_vary(name) or name in origin.unfitted):
            raise InputError(
                f"{path} was trained with {name} = {trained}, and this agent has {value}. "
                "ta.load_agent gives the one that was trained."
            )


def _provenance(stored: StoredRun, saved: Checkpoint | None, chosen: RunSettings) -> SettingValues:
    """Code counts from the first step that it takes."""
    before, steps = stored.config.provenance, saved.facts["steps"] if saved else 0
    if steps >= chosen.steps:
        return {"code": {}} | before
    code = identity.of_agent(stored.agent) | identity.of_source(stored.source)
    found = before | {"code": code}
    if saved and steps >= saved.facts["length"]:
        found["ended"] = [*before.get("ended", ()), steps]
    try:
        check_agents_code(stored.folder, stored.config, stored.agent)
        check_same_code(stored.folder, stored.config, identity.of_source(stored.source), None)
    except InputError:
        earlier = {"until_step": steps} | before.get("code", {})
        found["earlier_code"] = [*before.get("earlier_code", ()), earlier]
    return found
