"""`recipe`: a function that builds an agent, with settings that flags and files can give."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

from trl_agents._agent.agent import Agent
from trl_agents._agent.teams.team import groups, team
from trl_agents._base.errors import InputError, suggestion
from trl_agents._base.naming import RECIPES, name_of
from trl_agents._datasets.source import DataLike, DataSource, SampleForm
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.source import EnvLike, source_as_set
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import Group, TeamSpaces
from trl_agents._python_state.reach import Reach
from trl_agents._recipe.weight_limit import WeightBudget
from trl_agents._settings import config, presets, reading
from trl_agents._settings.experience import DATA, REPLAY, ROLLOUTS, UNKNOWN, Experience
from trl_agents._settings.fields import SettingValues, by_proper_name
from trl_agents._settings.presets import Preset, Presets
from trl_agents._settings.run import OF_THE_SOURCE, RunSettings
from trl_agents._settings.schema import Schema
from trl_agents._settings.shares import Share
from trl_agents._torch import generators

Build = Callable[..., Agent]

_EXPERIENCES = {"replay": REPLAY, "rollouts": ROLLOUTS, "data": DATA, None: UNKNOWN}
_SHIPPED: list["Recipe"] = []  # `trl_agents.recipes` makes them all at once
_TAKEN = (*config.HEADER, "preset", "help")


class Options(TypedDict, total=False):
    actions: Sequence[type]
    learns_from: Literal["replay", "rollouts", "data"]
    run: Mapping[str, object]
    for_groups: bool


@overload
def recipe(build: Build, /) -> "Recipe": ...
@overload
def recipe(**options: Unpack[Options]) -> Callable[[Build], "Recipe"]: ...
def recipe(build: Build | None = None, /, **options: Unpack[Options]) -> object:
    """Give `def my_agent(env, s: Settings) -> Agent` all that a shipped agent has.

    `Settings` is a dataclass, whose fields become keyword arguments, flags and entries of
    `config.toml`. The function gets the environment's `Spaces`, and an instance of it.

    Keyword Args:
        actions (Sequence[type]): The kinds of action space that it takes, such as `[Discrete]`.
        learns_from (str): "replay", "rollouts" or "data". One for data gets its `SampleForm`.
        run (Mapping): Its defaults for the settings of a run, such as `{"batch_size": 256}`.
        for_groups (bool): It gets each `Group` of a team in turn, and their agents are joined.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Settings:
        ...     width: int = 32
        >>> @ta.recipe(learns_from="replay")
        ... def narrow(env, s: Settings):
        ...     return ta.dqn(env, hidden=(s.width,))
        >>> agent = narrow("CartPole-v1", width=8)
    """
    return functools.partial(Recipe, **options) if build is None else Recipe(build, **options)


class Recipe:
    """Call it with an environment, and its settings as keyword arguments.

    Attributes:
        Settings: Its dataclass, which the settings of another recipe can extend.
        name: How the command line and a run folder name it.
    """

    def __init__(
        self,
        build: Build,
        actions: Sequence[type] = (),
        learns_from: str | None = None,
        run: Mapping[str, object] | None = None,
        for_groups: bool = False,
    ) -> None:
        self.Settings = _settings_of(build)
        self.schema = Schema(self.Settings)
        _check_names(self.schema)
        if learns_from not in _EXPERIENCES:
            raise InputError(f"learns_from is 'replay', 'rollouts' or 'data', not {learns_from!r}.")
        self.experience = _EXPERIENCES[learns_from]
        self.run_defaults = by_proper_name(run or {}, RunSettings.names())
        RunSettings.of(self.run_defaults)
        self.is_shipped = build.__module__ == f"{RECIPES}.{build.__name__}"
        self.name = build.__name__ if self.is_shipped else name_of(build)
        self._build, self.for_groups = build, for_groups
        self._actions = (actions,) if isinstance(actions, type) else tuple(actions)
        file = Path(inspect.getfile(build))
        names = [build.__name__, "teams"] if for_groups else [build.__name__]
        beside = [file.parent / "presets" / f"{name}.toml" for name in names if file.is_file()]
        self._presets_file = next(filter(Path.is_file, beside), None)
        self.file = file
        functools.update_wrapper(self, build, updated=())
        self._document()
        if self.is_shipped:
            _SHIPPED.append(self)

    def __call__(
        self, /, env: EnvLike | Spaces | DataLike, *, preset: bool | str = True, **settings: object
    ) -> Agent:
        opened = functools.cache(lambda: self._opened(env, {}))
        own, of_run = config.layered(self.schema, self._asked_preset(preset, env, opened))
        given = by_proper_name(settings, self.schema.names)
        source = opened() if of_run.keys().isdisjoint(OF_THE_SOURCE) else self._opened(env, of_run)
        subject = source.spaces if isinstance(source, EnvSource) else source
        agent = self.made(subject, own | self.schema.expand(given), of_run, given)
        if not reading.in_a_recipe():  # which may well pass on all that it has
            check_have_effect(agent, given)
        return agent

    def __repr__(self) -> str:
        return f"<recipe {self.name}>"

    def __reduce__(self) -> str:
        return self._build.__qualname__

    def preset(self, task: str | None, spaces: Callable[[], Spaces] | None = None) -> Preset:
        """The one for a task or its family. Failing that, the one for the actions of `spaces`."""
        known = Presets(self._presets_file)
        found = known.for_task(task) if task else Preset()
        has_general = not {presets.CONTINUOUS, presets.DISCRETE}.isdisjoint(known.names)
        if not found.name and spaces and has_general and self.experience.needs_env:
            found = known.for_actions(spaces().any_continuous)
        try:
            config.layered(self.schema, found.settings)
        except InputError as error:
            raise InputError(f"In {self._presets_file}: {error}") from error
        return found

    def named_preset(self, name: str) -> Preset:
        if not (found := self.preset(name)).name:
            known = ", ".join(Presets(self._presets_file).names) or "none"
            raise InputError(f"{self.name} has no preset for {name}. It has: {known}.")
        return found

    def values(
        self,
        given: Mapping[str, object],
        run: RunSettings | None = None,
        experience: Experience | None = None,
    ) -> SettingValues:
        """Every setting, checked. What a preset leaves open is fitted to `run`."""
        given = self.schema.expand(by_proper_name(given, self.schema.names))
        unfitted = presets.unfitted(given)
        values = self.schema.complete({n: x for n, x in given.items() if n not in unfitted})
        if not unfitted:
            return values
        run, experience = run or self._default_run({}), experience or self.experience
        return self.schema.complete(presets.fitted(values | unfitted, run, experience))

    def made(
        self,
        subject: Spaces | SampleForm,
        chosen: SettingValues,
        of_run: Mapping[str, object],
        given: Collection[str] = (),
    ) -> Agent:
        """The agent for these spaces.

        Args:
            of_run: Adds to its defaults for a run.
            given: The names of the settings that the user gave.
        """
        unfitted, run = presets.unfitted(chosen), self._default_run(of_run)
        values = {
            name: dataclasses.replace(x, usual=run.steps) if isinstance(x, Share) else x
            for name, x in self.values(chosen, run).items()
        }
        settings = self.Settings(**values)
        budget = WeightBudget(self.name, self.schema, values)
        # Building a layer draws weights, which `init` replaces.
        with generators.private(), budget, reading.noting(settings) as read:
            agent = self._fitted(subject, settings)
        unread = frozenset(values.keys() - read)
        unread -= set() if self.is_shipped else _read_later(agent, settings)
        unread |= self.schema.idle(settings)
        named = frozenset(x for name in given for x in self.schema.shorthands.get(name, [name]))
        agent.traits = dataclasses.replace(
            agent.traits,
            name=self.name,
            origin=Origin(self, subject, values, settings, of_run, unfitted, unread, named),
            run_defaults={**agent.traits.run_defaults, **self.run_defaults, **of_run},
        )
        return agent

    def _default_run(self, of_run: Mapping[str, object]) -> RunSettings:
        return RunSettings.of({**self.experience.defaults, **self.run_defaults, **of_run})

    def _opened(self, env: Any, of_run: SettingValues) -> EnvSource | Spaces | SampleForm:
        """What a run of its agent will meet."""
        if isinstance(env, Spaces | SampleForm):
            return env
        run = RunSettings.of(self.run_defaults | of_run)
        if not self.experience.needs_env:
            return DataSource(env, run.env_kwargs).form
        return source_as_set(env, run)

    def _asked_preset(
        self, asked: bool | str, env: Any, opened: Callable[[], Any]
    ) -> SettingValues:
        """Bare spaces name no task, and get none unless it is named."""
        if isinstance(asked, str):
            return self.named_preset(asked).settings
        if not (asked and self._presets_file) or isinstance(env, Spaces | SampleForm):
            return {}
        task = env if isinstance(env, str) else None
        if task is None and isinstance(source := opened(), EnvSource):
            task = source.id or (source.spec.id if source.spec else None)
        return self.preset(task, lambda: opened().spaces).settings

    def _fitted(self, subject: Spaces | SampleForm, settings: object) -> Agent:
        if isinstance(subject, SampleForm):
            return self._built(subject, settings)
        if self.for_groups:
            return self._for_team(subject, settings)
        if isinstance(subject, TeamSpaces) and self._actions:
            raise InputError(
                f"This environment has several agents, and {self.name} is for one."
                + self._suggestion(lambda other: other.for_groups)
                + f" In Python, ta.team can also give a group to {self.name}."
            )
        spaces = subject.each if isinstance(subject, Group) else subject
        if self._actions and not self.acts_in(spaces):
            fitting = self._suggestion(lambda other: other.acts_in(spaces))
            raise InputError(f"{self.name} can't act in {spaces.action}.{fitting}")
        return self._built(spaces, settings)

    def _suggestion(self, fits: Callable[["Recipe"], bool]) -> str:
        names = ", ".join(sorted(other.name for other in _SHIPPED if fits(other)))
        return f" Use one of: {names}." if self.is_shipped else ""

    def acts_in(self, spaces: Spaces) -> bool:
        return isinstance(spaces.action, self._actions)

    def _for_team(self, spaces: Spaces, settings: object) -> Agent:
        if isinstance(spaces, Group):
            return self._built(spaces, settings)
        found, at_random = groups(spaces), getattr(settings, "random_groups", ())
        for name in set(at_random) - {name.lower() for name in found}:
            raise InputError(f"There is no group '{name}'. {suggestion(name, found)}")
        if {name.lower() for name in found} <= set(at_random):
            raise InputError("random_groups names every group, so none would learn.")
        policies: dict[str, Agent | Literal["random"]] = {
            name: "random" if name.lower() in at_random else self._built(group, settings)
            for name, group in found.items()
        }
        return team(spaces, policies)

    def _built(self, subject: Spaces | SampleForm, settings: object) -> Agent:
        agent = self._build(subject, *([] if self.Settings is _NoSettings else [settings]))
        if not isinstance(agent, Agent):
            raise InputError(f"{self.name} must return an agent, not {type(agent).__name__}.")
        found = agent.traits.experience
        if found is not self.experience and not (self.experience is UNKNOWN and found.needs_env):
            raise InputError(
                f"The agent of {self.name} learns from {found.noun}. Say so: "
                f"@ta.recipe(learns_from='{found.noun}')."
            )
        return agent

    def _document(self) -> None:
        """Show the settings in `help()` and in editors."""
        schema, parameter = self.schema, inspect.Parameter
        defaults = {"preset": True} | dict.fromkeys(schema.shorthands) | schema.defaults
        names = [parameter(name, parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
        env = parameter("env", parameter.POSITIONAL_OR_KEYWORD)
        self.__signature__ = inspect.Signature([env, *names], return_annotation=Agent)
        lines = [f"    {name}: {about.help}" for name, about in schema.declarations.items()]
        preset = (
            "    preset: Start from the settings that suit this environment, or the task named."
        )
        self.__doc__ = "\n".join([inspect.getdoc(self._build) or "", "", "Args:", preset, *lines])


def check_have_effect(agent: Agent, names: Iterable[str]) -> None:
    """Refuse settings of its recipe that had no part in making `agent`."""
    origin = origin_of(agent)
    assert origin is not None
    for name in names:
        if origin.unread.issuperset(origin.recipe.schema.shorthands.get(name, [name])):
            raise InputError(
                f"{name} would have no effect: {origin.recipe.name} doesn't use it with this "
                "environment and these other settings. Leave it out."
            )


def _read_later(agent: Agent, settings: object) -> set[str]:
    """The settings that the user's code in it may read when it runs, as a stage may."""
    reach = Reach(agent)
    if not reach.has(settings):
        return set()
    return set(dir(settings)) if reach.reflects else reach.attributes


@dataclasses.dataclass(frozen=True)
class _NoSettings:
    pass


def _settings_of(build: Build) -> type:
    parameters = list(inspect.signature(build).parameters) if inspect.isfunction(build) else []
    if len(parameters) == 1:
        return _NoSettings
    kind = build.__annotations__.get(parameters[1]) if len(parameters) == 2 else None
    if isinstance(kind, str):  # the other annotations may name what isn't imported
        holder = type("Holder", (), {"__annotations__": {"kind": kind}})
        kind = typing.get_type_hints(holder, localns=build.__globals__)["kind"]
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise InputError("A recipe is `def name(env, s: Settings)`, where Settings is a dataclass.")
    return kind


def _check_names(schema: Schema) -> None:
    for name in schema.names:
        if name in RunSettings.names():
            raise InputError(
                f"'{name}' is a setting of every run. Give its default as "
                f"@ta.recipe(run={{'{name}': ...}}), or rename yours."
            )
        if name in _TAKEN or schema.names.count(name) > 1:
            raise InputError(f"The name '{name}' is taken. Rename that setting.")
        if name != name.lower().lstrip("_"):
            raise InputError(f"The setting '{name}' needs a name in lower case, to be a flag.")


@dataclass(frozen=True)
class Origin:
    """How a recipe made an agent, so that a run can record it and vary it.

    Attributes:
        values: The recipe's settings, by name.
        settings: The same, as its dataclass.
        of_run: What a preset gave as defaults for a run.
        unfitted: What a preset left to the run: its number of minibatches.
        unread: The settings that had no part in making it.
        given: The names of those that the user gave.
    """

    recipe: Recipe
    subject: Spaces | SampleForm
    values: SettingValues
    settings: Any
    of_run: Mapping[str, object]
    unfitted: SettingValues
    unread: frozenset[str]
    given: frozenset[str]

    def remade(self, **changes: object) -> Agent:
        values = self.values | self.recipe.schema.expand(changes)
        return self.recipe.made(self.subject, values, self.of_run, self.given)


def origin_of(agent: Agent) -> Origin | None:
    """None for an agent that was composed without a recipe."""
    return agent.traits.origin
