"""`load` and `load_agent`: the state, the agent and the task of a stored run."""

import dataclasses
import math
from pathlib import Path

from tensordict import TensorDict

from trl_agents._agent import hyperparameters
from trl_agents._agent.agent import Agent, State, check_is_agent
from trl_agents._base.errors import InputError
from trl_agents._base.naming import refuse_code_inside
from trl_agents._datasets.source import DataLike, DataSource
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.source import EnvLike
from trl_agents._recipe.recipe import Origin, Recipe, origin_of
from trl_agents._settings.config import Config, layered
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings
from trl_agents._settings.schema import Schema
from trl_agents._store import consistency, identity, migrations
from trl_agents._store.best import best_state
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.folder import RunFolder
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Source, open_source, subject_of
from trl_agents.recipes import find_recipe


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
            config, part = folder.read_config(), "" if origin_of(agent) else "policy"
            identity.check_agent(folder, config, agent, part)
            saved.facts.setdefault("agent", config.agent)
    elif checkpoint != "latest":
        raise InputError(f"{path} is one file. Only a run folder has checkpoints to choose from.")
    else:
        saved = migrations.as_now(Checkpoint.read(path))
        nest = tree.map_leaves(lambda leaf: leaf.clone(), saved.tensors["state"])
        whole_run = bool(saved.facts)
        state = as_state(nest) if whole_run else TensorDict(nest, nest["counters"]["steps"].shape)
    if agent is not None:
        _check_plays_alike(path, saved, agent)
        agent.unpacked(state[0] if state.ndim else state)
    return state


def load_agent(path: str | Path, *, changed_code: bool = False) -> Agent:
    """The agent that a run folder trained, from its recipe and its settings."""
    return StoredRun.open(path, changed_code=changed_code).agent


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
            config = config if as_written else consistency.trained_config(folder, config, recipe)
            of_agent, rest = layered(recipe.schema, config.settings)
            experience = recipe.experience
        else:
            check_is_agent(agent)
            if origin := origin_of(agent):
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
            identity.check_agent(folder, config, agent)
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
    return as_state(stacked), saved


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


def _stored_recipe(folder: RunFolder, config: Config) -> Recipe:
    refuse_code_inside(folder.path, str(config.agent), "recipe")
    try:
        return find_recipe(str(config.agent))
    except InputError as error:
        raise InputError(
            f"{folder.path} was made by a recipe that isn't here. {error} In Python, ta.load needs "
            "no recipe, and ta.resume takes the agent."
        ) from error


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
    if (origin := origin_of(agent)) is None:
        return
    schema = origin.recipe.schema
    is_own = saved.facts.get("agent") == origin.recipe.name
    then = consistency.fixed_defaults(schema) if is_own else {}
    then |= saved.facts.get("settings", {})  # which lack any that were added since
    for name, value in consistency.fixed_settings(schema.stored(origin.values)).items():
        trained = then.get(name, value)
        if trained != value and not (schema.can_vary(name) or name in origin.unfitted):
            raise InputError(
                f"{path} was trained with {name} = {trained}, and this agent has {value}. "
                "ta.load_agent gives the one that was trained."
            )


def as_state(stacked: Nest) -> State:
    """A copy of stacked tensors as users see it: a lone member has no leading axis.

    Its rates are no longer tied to the run, at whose end they may be 0.
    """
    state = TensorDict(stacked, [len(stacked["counters"]["steps"])]).clone()
    for length in hyperparameters.rate_lengths(tree.by_path(state)).values():
        length.fill_(math.inf)
    return state[0] if len(state) == 1 else state
