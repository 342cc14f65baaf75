"""The settings of a run: the keyword arguments of `train`, and its flags."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from trl_agents._base.errors import InputError
from trl_agents._base.naming import name_of
from trl_agents._settings import limits
from trl_agents._settings.experience import OFFLINE, Experience
from trl_agents._settings.fields import (
    SettingValues,
    Table,
    Word,
    by_proper_name,
    canonical,
    setting,
)
from trl_agents._settings.schema import Checked

Precision = Literal["float32", "bfloat16"]

# What a resume may change. None of it alters what the run would have learned, rounding aside.
ADJUSTABLE = (
    "steps",
    "backend",
    "device",
    "threads",
    "workers",
    "checkpoint_every",
    "keep",
    "tensorboard",
)
OF_THE_SOURCE = ("env_kwargs", "wrappers", "mask_from_info")  # which make the environment
ENV = "env."  # starts the name of an environment's number in `vary`
_FOR_DATA = ("data", "online")
IN_CODE = "<made in code>"  # stands in `data` for what has no path
CHECKPOINTS = ("checkpoint_every", "checkpoint_episodes", "keep")
REPORTING = ("log_every", "eval_every", "eval_episodes", "checkpoint_episodes")
# How `--help` arranges the settings.
GROUPS = {
    "run": ("steps", "seed", "seeds", "vary", "paired"),
    "environment": (
        *("env_kwargs", "wrappers", "envs", "workers"),
        *("mask_from_info", "clip_rewards", "info", "step_info"),
    ),
    "experience": (
        *("rollout", "batch_size", "buffer_size", "warmup", "update_every", "updates", "n_step"),
        *("sequence_length", "burn_in", "prioritized", "priority_alpha", "priority_beta"),
        *_FOR_DATA,
    ),
    "machine": ("backend", "precision", "device", "threads"),
    "logging": (*REPORTING, "tensorboard", "checkpoint_every", "keep"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Checked):
    steps: int = setting(100_000, "Environment steps per member, summed over its envs.", low=1)
    seed: int = setting(0, "The seed, or a population's first.", low=0)
    seeds: int = setting(1, "How many seeds to train at once.", low=1, high=limits.MEMBERS)
    vary: Table = setting(Table({}), "Numeric settings to try, each value with every seed.")
    paired: bool = setting(False, "Pair the varied lists by position, not in every combination.")
    env_kwargs: Table = setting(Table({}), "Keyword arguments for the environment.")
    wrappers: tuple[str, ...] = setting(
        (), "Gymnasium wrappers, innermost first: module:Class, or 'module:Class(name=value)'."
    )
    envs: int = setting(1, "Environments for each member.", low=1, high=limits.ROWS)
    workers: int = setting(
        0, "Processes that step the environments (0: this one).", low=0, high=limits.PROCESSES
    )
    mask_from_info: bool = setting(False, "Allow only the actions in info['action_mask'].")
    clip_rewards: bool = setting(False, "Learn from rewards clipped to [-1, 1].")
    info: tuple[str, ...] = setting(
        (), "Numbers in the info at an episode's end to log and evaluate, such as is_success."
    )
    step_info: tuple[str, ...] = setting(
        (), "Numbers in each step's info to store beside its reward, such as a cost."
    )
    data: tuple[str, ...] = setting(
        (), "Learn offline from these Minari data sets: folders, or local ids. A step is an update."
    )
    online: bool = setting(False, "Act in the environment too, with the data in the replay.")

    rollout: int = setting(
        5, "Steps per environment in each on-policy update.", low=1, high=limits.ROWS
    )
    batch_size: int = setting(
        64, "Transitions, or rows of data, in a batch.", low=1, high=limits.ROWS
    )
    buffer_size: int = setting(100_000, "Transitions in each member's replay.", low=1)
    warmup: int = setting(1_000, "Steps of random actions before learning starts.", low=0)
    update_every: int = setting(1, "Environment steps between rounds of updates.", low=1)
    updates: int = setting(1, "Updates in each round.", low=1, high=limits.STEPS_IN_A_ROW)
    n_step: int = setting(1, "Rewards to add up before bootstrapping.", low=1, high=limits.N_STEP)
    sequence_length: int = setting(
        0,
        "Learn from batch_size sequences of this length (0: from single steps).",
        low=0,
        high=limits.N_STEP,
    )
    burn_in: int = setting(
        0,
        "Steps before each sequence that only update a recurrent state.",
        low=0,
        high=limits.N_STEP,
    )
    prioritized: bool = setting(False, "Replay transitions with large errors more often.")
    priority_alpha: float = setting(0.6, "How strongly priorities count.", low=0, vary=True)
    priority_beta: float = setting(
        0.4, "How fully importance weights correct for them.", low=0, high=1, vary=True
    )

    backend: Literal["auto", "eager", "traced", "compiled"] = setting(
        "auto", "Run steps in Python, as a graph, or as machine code."
    )
    precision: Precision = setting("float32", "The dtype of matrix products and convolutions.")
    device: Word = setting(Word("cpu"), "The device, such as cpu or cuda.")
    threads: int = setting(
        0,
        "Threads for the members, or for one large network (0: automatic).",
        low=0,
        high=limits.PROCESSES,
    )

    log_every: int = setting(1_000, "Steps between rows of metrics.", low=1)
    tensorboard: bool = setting(False, "Also log them for TensorBoard, in the run folder.")
    eval_every: int = setting(10_000, "Steps between greedy evaluations (0: never).", low=0)
    eval_episodes: int = setting(10, "Episodes in each evaluation.", low=1, high=limits.EPISODES)
    checkpoint_every: int = setting(50_000, "Steps between checkpoints (0: only the last).", low=0)
    checkpoint_episodes: int = setting(0, "Episodes between checkpoints (0: never).", low=0)
    keep: int | None = setting(
        None,
        "Keep only this many of the newest checkpoints (0: all). By default, all if you set how "
        "often to save, and otherwise the newest two and the last of each finished run.",
        low=0,
    )

    def __post_init__(self) -> None:
        given = self.wrappers if isinstance(self.wrappers, tuple | list) else [self.wrappers]
        object.__setattr__(self, "wrappers", [_wrapper_name(wrapper) for wrapper in given])
        super().__post_init__()
        vary = {}
        for name, values in _flat(self.vary).items():
            values = values.split(",") if isinstance(values, str) else values
            if not hasattr(values, "__len__") or not len(values):
                raise InputError(f"vary needs a list of values for '{name}', not {values!r}.")
            vary[name if name.startswith(ENV) else canonical(name)] = values
        counts = [len(values) for values in vary.values()]
        if self.paired and len(set(counts)) > 1:
            raise InputError("paired needs the same number of values in each list of vary.")
        combinations = math.prod(counts[:1] if self.paired else counts)
        if combinations * self.seeds > limits.MEMBERS:
            raise InputError(
                f"A population has at most {limits.MEMBERS:,} members, and vary gives "
                f"{combinations:,} for each seed, with seeds = {self.seeds:,}. Try fewer."
            )
        object.__setattr__(self, "vary", {name: list(values) for name, values in vary.items()})

    @classmethod
    def for_agent(
        cls, experience: Experience, defaults: Mapping[str, object], given: Mapping[str, object]
    ) -> Self:
        given = by_proper_name(given, cls.names())
        asked = {**defaults, **given}
        asked_for = cls.of({name: asked[name] for name in _FOR_DATA if name in asked})
        if asked_for.data and "data" in experience.unused:
            raise InputError(
                f"data needs an agent that learns from replay, such as iql or td3_bc. This one "
                f"learns from {experience.noun}{'' if experience.needs_env else ', given as env'}."
            )
        if asked_for.online and not asked_for.data:
            raise InputError("online puts data in the replay, so it needs data.")
        experience = OFFLINE if asked_for.offline else experience
        if asked_for.online and "online" in given:  # the data is there to learn from at once
            defaults = {**defaults, "warmup": 0}
        refuse_idle(given, experience.unused, f"this agent learns from {experience.noun}")
        chosen = {**experience.defaults, **overruled(defaults, given), **given}
        settings = cls.of({n: x for n, x in chosen.items() if n not in experience.unused})
        for is_on, names, reason in (
            (settings.prioritized, ("priority_alpha", "priority_beta"), "prioritized is off"),
            (settings.vary, ("paired",), "nothing is varied"),
            (settings.eval_every, ("eval_episodes",), "eval_every is 0"),
        ):
            refuse_idle(given, () if is_on else names, reason)
        return settings.keeping(given)

    def keeping(self, given: Mapping[str, object]) -> Self:
        """With every checkpoint that was asked for."""
        asked = any(name in given and getattr(self, name) for name in CHECKPOINTS[:2])
        return dataclasses.replace(self, keep=0) if asked and self.keep is None else self

    @property
    def offline(self) -> bool:
        return bool(self.data) and not self.online

    def used_for(self, experience: Experience) -> SettingValues:
        unused = (OFFLINE if self.offline else experience).unused
        return {
            name: x for name, x in self.as_dict().items() if name not in unused and x is not None
        }


def overruled(earlier: Mapping[str, object], later: Mapping[str, object]) -> SettingValues:
    """An environment's number is either given or varied. `earlier` gives way to `later` in that."""

    def tables(layer: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
        given, varied = (
            RunSettings.schema().read(x, layer.get(x, {})) for x in ("env_kwargs", "vary")
        )
        return {f"{ENV}{name}": x for name, x in given.items()}, _flat(varied)

    (was_given, was_varied), (given, varied), kept = tables(earlier), tables(later), dict(earlier)
    for name in given.keys() & varied.keys():
        raise InputError(f"'{name}' is varied, and is in env_kwargs too. Leave one out.")
    if was_given.keys() & varied.keys():
        kept["env_kwargs"] = {
            n.removeprefix(ENV): x for n, x in was_given.items() if n not in varied
        }
    if was_varied.keys() & given.keys():
        kept["vary"] = {name: x for name, x in was_varied.items() if name not in given}
    return kept


def _flat(vary: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `env.wind = ...` as a table within this one."""
    table = dict(vary)
    if isinstance(table.get("env"), Mapping):
        table |= {f"{ENV}{name}": values for name, values in table.pop("env").items()}
    return table


def refuse_idle(given: Mapping[str, object], idle: Collection[str], reason: str) -> None:
    """To switch off what is off anyway does no harm."""
    read = RunSettings.schema().read
    if found := [
        x
        for x, value in given.items()
        if x in idle and ((x == "wrappers" and value) or read(x, value))
    ]:
        them = "them" if found[1:] else "it"
        raise InputError(f"{', '.join(found)} would have no effect, as {reason}. Leave {them} out.")


def _wrapper_name(wrapper: object) -> str:
    if not isinstance(wrapper, str | type):
        raise InputError(
            f"wrappers takes classes, or names such as 'module:Class(name=value)', not "
            f"{wrapper!r}. For anything else, pass a function that makes the environment."
        )
    return wrapper.strip() if isinstance(wrapper, str) else name_of(wrapper)
