"""Holding a run to what its checkpoints say was trained, since `config.toml` can be edited."""

import contextlib
import dataclasses
import json
import re
from typing import NamedTuple

import gymnasium as gym

from trl_agents._agent.hyperparameters import checksums, numbers, was_made_with
from trl_agents._base.errors import InputError
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._envs.batch import EnvSource
from trl_agents._recipe.recipe import Recipe
from trl_agents._settings.config import Config
from trl_agents._settings.fields import SettingValues, as_stored, canonical, described
from trl_agents._settings.ids import PURE
from trl_agents._settings.run import ADJUSTABLE, CHECKPOINTS, OF_THE_SOURCE, REPORTING, RunSettings
from trl_agents._settings.schema import Schema
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.folder import RunFolder
from trl_agents._store.identity import of_values
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Source
from trl_agents.recipes import find_recipe


class Task(NamedTuple):
    """What tells an environment from another with the same spaces."""

    name: str | None
    time_limit: int | None
    made_with: str | None  # the plain arguments and the wrappers that Gymnasium noted
    arguments: str | None = None  # a checksum of all arguments, the wrappers' too

    @classmethod
    def of(cls, source: Source) -> "Task":
        if not isinstance(source, EnvSource):  # data is known by its checksum, and may move
            return cls(None, None, None)
        limit = None if source.time_limit is None else int(source.time_limit)
        if (spec := source.spec) is None:
            return cls(source.id, limit, None)
        arguments = [
            f"{name}={value}"
            for name, value in sorted(spec.kwargs.items())
            if isinstance(value, int | float | str) and name != "render_mode"
        ]
        wrappers = [wrapper.name for wrapper in spec.additional_wrappers]
        everything = [spec.kwargs | {"render_mode": None}]
        everything += [wrapper.kwargs or {} for wrapper in spec.additional_wrappers]
        return cls(spec.id, limit, ", ".join(arguments + wrappers), of_values(everything))


def title_of(source: EnvSource) -> str:
    """What tells an environment that was made in code from others, in a plot."""
    name, limit, made_with, _ = Task.of(source)
    usual = getattr(gym.registry.get(name or ""), "max_episode_steps", None)
    limited = described({"max_episode_steps": limit}) if name and limit != usual else ""
    return " ".join(filter(None, [name or source.kind, made_with, limited]))


def fixed_settings(settings: SettingValues) -> SettingValues:
    """Those that decide what a run learns, as JSON values."""
    free = (*ADJUSTABLE, *REPORTING, "data")  # data is known by its checksum, and may move
    fixed = {name: x for name, x in settings.items() if name not in free}
    result: SettingValues = json.loads(json.dumps(fixed, default=str))
    return result


def fixed_defaults(schema: Schema) -> SettingValues:
    return fixed_settings(schema.stored(schema.defaults))


def settings_since_added(config: Config) -> SettingValues:
    """What a checkpoint means by lacking a setting: its default, if the setting is one of ours."""
    schemas = [RunSettings.schema(), *_shipped_schema(config)]
    return {name: x for schema in schemas for name, x in fixed_defaults(schema).items()}


def trained_config(
    folder: RunFolder, config: Config, recipe: Recipe | None = None, strict: bool = True
) -> Config:
    """`config` with the settings that were trained. If `strict`, an edit of them is refused.

    Args:
        recipe: A user's, whose settings are otherwise compared as they are spelt.
    """
    if (facts := folder.newest_facts()) is None:
        return config
    run_schema = RunSettings.schema()
    schemas = [run_schema, *([recipe.schema] if recipe else _shipped_schema(config))]
    written = {canonical(name): value for name, value in config.settings.items()}
    written = schemas[-1].expand(written)
    newer = {n: x for n, x in settings_since_added(config).items() if n in written}
    undone: SettingValues = {}
    edits = []
    for name, trained in (newer | facts["settings"]).items():
        schema = next((schema for schema in schemas if name in schema.declarations), None)
        if name not in written and (schema is None or name in schema.in_code):
            continue  # made in code, or no longer a setting
        found = _as_json(name, written, schema)
        if found == trained or (schema and name in schema.in_code):
            continue
        if name not in OF_THE_SOURCE:  # to play a policy elsewhere is fair
            edits.append(f"{name} = {found}, not {trained}")
            undone[name] = trained
    if "task" in facts and config.agent != facts["agent"]:
        edits.append(f"agent = {config.agent}, not {facts['agent']}")
    if edits and strict:
        raise InputError(
            f"{folder.config_file} differs from what was trained: {'; '.join(edits)}. Undo that. "
            "To go on with other settings, give them to `train --from`."
        )
    return dataclasses.replace(config, settings=written | undone)


def asked_checkpoints(config: Config, recipe: Recipe | None) -> SettingValues:
    """What a run's file says of how often to save, where no default or preset explains it."""
    usual = [RunSettings.schema().defaults]
    if recipe:
        usual += [{**recipe.experience.defaults}, recipe.run_defaults]
        usual += [recipe.preset(config.env).settings]
    return {
        name: value
        for name in CHECKPOINTS[:2]
        if (value := config.settings.get(name)) and all(value != x.get(name) for x in usual)
    }


def check_same_task(config: Config, saved: Checkpoint, source: Source) -> bool:
    """Refuse another one. Gives False if only the user can know, as it has no name."""
    if not isinstance(source, EnvSource):  # its checksum has been compared
        return True
    now = Task.of(source)
    # A checkpoint that doesn't name its task leaves only `config` to go by.
    then = Task(*saved.facts.get("task", (config.env, now.time_limit, now.made_with)))
    names = [name for name in (now.name, source.id) if name]
    # The run's settings tell two ids apart. What an id registers may change with Gymnasium.
    by_spec = then.name and now.name and not (source.id and saved.facts.get("env", config.env))
    if then.name and names and not any(same_task(then.name, name) for name in names):
        change = f"on {then.name}, and a resume can't change that to {now.name}"
    elif then.time_limit != now.time_limit:
        change = (
            f"with max_episode_steps = {then.time_limit}, and a resume can't change that to "
            f"{now.time_limit}"
        )
    elif by_spec and (then.made_with or "") != (now.made_with or ""):
        was, given = (f"{task.name}({task.made_with or ''})" for task in (then, now))
        change = f"on {was}, and a resume can't change that to {given}"
    elif by_spec and then.arguments and now.arguments not in (None, then.arguments):
        change = f"with other arguments for {now.name} or its wrappers"
    else:
        return bool(now.name or not then.name)
    raise InputError(
        f"The run was trained {change}. To go on from its state there, use `train --from`, or "
        "`state=` in ta.train."
    )


def check_same_settings(saved: Checkpoint, now: SettingValues) -> None:
    """`now` has the `fixed_settings`, and a name for each part that was made in code."""
    then = saved.facts["settings"]
    for name in then.keys() & {"memory", "replay", "revise"} - now.keys():
        raise InputError(f"The run's {then[name]} was made in code. Pass it again, as `{name}`.")
    if "replay" in now.keys() - then.keys():
        raise InputError("The run has a replay already, and a resume can't change it.")
    for name, value in then.items():
        if now.get(name, value) != value:
            raise InputError(
                f"The run was trained with {name} = {value}, and a resume can't change that to "
                f"{now[name]}."
            )


def check_same_numbers(saved: Checkpoint, fresh: Nest) -> None:
    """Refuse an agent that was made with another number than the one that the run began with."""
    for member in range(len(fresh["counters"]["steps"])):
        then, now = (
            {path: x[member] for path, x in tree.by_path(nest).items() if len(x) > member}
            for nest in (saved.tensors["state"], fresh)
        )
        made = checksums(now)
        for path, value in numbers(now).items():
            is_new = was_made_with(made, path, value) and not was_made_with(then, path, value)
            if is_new and then.get(path, value).tolist() != value.tolist():
                raise InputError(
                    f"The run was trained with another {path[-1]} than {value.tolist()}, and a "
                    "resume can't change that. Go on with `state=` in ta.train."
                )


def same_task(first: str, second: str) -> bool:
    """Its module may move, and an id without a version stands for any."""
    names = {name.removeprefix(PURE).rpartition(":")[2] for name in (first, second)}
    return len(names) == 1 or any(re.sub(r"-v\d+$", "", name) in names - {name} for name in names)


def _shipped_schema(config: Config) -> list[Schema]:
    return [find_recipe(config.agent).schema] if config.agent in SHIPPED_RECIPES else []


def _as_json(name: str, written: SettingValues, schema: Schema | None) -> object:
    """As a checkpoint would hold it, however it is spelt."""
    value = written[name] if name in written or not schema else schema.defaults[name]
    with contextlib.suppress(InputError):  # it then differs, and that is said
        value = as_stored(schema.read(name, value)) if schema else value
    return fixed_settings({name: value})[name]
