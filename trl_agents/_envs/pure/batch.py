"""A batch of pure environments, which resets and truncates them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from trl_agents import random
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._base.trials import trial
from trl_agents._envs.actions import Actions
from trl_agents._envs.batch import Batch, EnvError, EnvSource, Seeds, kind_of
from trl_agents._envs.pure import hyper
from trl_agents._envs.pure.env import Env
from trl_agents._envs.pure.rules import Rules
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._jit import current_backend, jit, repeat, scan
from trl_agents._settings.fields import checked
from trl_agents._torch import context, devices, tables, tree
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

_MOST_AT_ONCE = 256
_VERIFIED_STEPS = 4
_TRIAL_ENVS = 32


class PureBatch(Batch):
    """Episode k has a key of its own, whichever slot plays it, and slots take them in turn."""

    def __init__(self, rules: Rules, count: int, longest: int | None, adapts: bool) -> None:
        super().__init__(rules.spaces, count)
        self.rules, self.longest, self.adapts = rules, longest, adapts and rules.adapts
        self._start_each = _for_each(self._start_one)
        self._step_each = _for_each(self._step_one)
        self._restart_each = _for_each(self._restart_one)

    def init(self, key: Key, values: Mapping[str, object] = {}) -> Nest:
        key = key.cpu() if self.rules.env.on_cpu else key
        first = hyper.changed(self.rules.env, self.rules.hyper, values)
        first = {name: x.to(key.device).expand(self.count, *x.shape) for name, x in first.items()}
        episodes = torch.arange(self.count, device=key.device)
        return self._start_each(first, key.expand(self.count), episodes)

    def with_values(self, envs: Nest, values: Mapping[str, object]) -> Nest:
        return self.init(envs["key"][0], values) if values else envs

    def step(self, envs: Nest, action: Tensor) -> tuple[Nest, Nest]:
        """The next state, and the outcome. That also has the final "state" of each environment."""
        stepped = self._step_each(envs, action)
        envs = stepped["env"]
        if self.rules.env.lazy_reset:
            envs = repeat(self._restart_next, envs, envs["is_init"].sum())
        return envs, stepped["outcome"]

    def check(self, envs: Nest) -> None:
        """Raise if any of these environments has ever given a value that can't be used."""
        if not any(envs["faults"].flatten().tolist()):
            return
        *strayed, unusable = envs["faults"].flatten(0, -2).any(0).tolist()
        name = self.rules.name
        if any(strayed):
            field = self.spaces.fields[strayed.index(True)]
            raise EnvError(
                f"The '{'.'.join(field.key)}' of {name} was NaN, infinite or outside {field.space}"
            )
        if unusable:
            numbers = "' or '".join(["reward", *self.spaces.step_info])
            raise EnvError(f"The '{numbers}' of {name} was NaN or infinite")

    def _start_one(self, values: hyper.Values, key: Key, episode: Tensor) -> Nest:
        with self.rules.having(values):
            first = self.rules.reset(random.fold_in(random.fold_in(key, episode), 0))
        return {
            "state": first.state,
            "observation": first.observation,
            "is_init": torch.ones(1, dtype=torch.bool),
            "key": key,
            "episode": episode,
            "length": torch.zeros((), dtype=torch.int64),
            "score": torch.zeros((), dtype=torch.float64),
            "faults": torch.cat([first.faults, torch.zeros(1, dtype=torch.bool)]),
        } | ({"hyper": values} if values else {})

    def _restart_one(self, ended: Nest, episode: Tensor) -> Nest:
        values = ended.get("hyper", {})
        if self.adapts:
            key = random.fold_in(random.fold_in(ended["key"], episode), streams.ADAPT)
            with self.rules.having(values):
                adapted = self.rules.adapt(ended.get("state", {}), key, values)
            # What it makes of an episode that isn't over may be of no use, even to a reset.
            over = ended["is_init"][0] & (ended["length"] > 0)
            values = tree.map_leaves(
                lambda a, b: a if a is b else a.where(over, b), adapted, values
            )
        fresh = self._start_one(values, ended["key"], episode + self.count)
        return fresh | {"faults": fresh["faults"] | ended["faults"]}

    def _restart_next(self, envs: Nest) -> Nest:
        """The first of those whose episode is over."""
        slot = (envs["is_init"][:, 0] & (envs["length"] > 0)).long().argmax(0, keepdim=True)
        ended = tree.map_leaves(lambda leaf: leaf[slot], envs)
        fresh = self._restart_each(ended, ended["episode"])
        return tree.map_leaves(lambda leaf, row: tables.put(leaf, (slot,), row), envs, fresh)

    def _step_one(self, env: Nest, action: Tensor) -> Nest:
        env, length = {"state": {}} | env, env["length"] + 1
        key = random.fold_in(random.fold_in(env["key"], env["episode"]), length)
        with self.rules.having(env.get("hyper", {})):
            after, reward, terminated, truncated = self.rules.step(env["state"], action, key)
            info = self.rules.info(after.state)
        if self.longest is not None:
            truncated = truncated | (length >= self.longest)
        done, score = terminated | truncated, env["score"] + reward
        reported = {name: info[name].float() for name in self.spaces.step_info}
        is_usable = functools.reduce(
            Tensor.__and__, map(torch.isfinite, [reward, *reported.values()])
        )
        faults = env["faults"] | torch.cat([after.faults, ~is_usable[None]])
        going_on = env | {
            "state": after.state,
            "observation": after.observation,
            "is_init": done[None],
            "length": length,
            "score": score,
            "faults": faults,
        }
        ending = {"reward": reward, "done": done, "terminated": terminated, "truncated": truncated}
        ending |= reported
        outcome = {
            "next": after.observation | {name: value[None] for name, value in ending.items()},
            "score": score,
            "length": torch.where(done, length, 0),
            "state": after.state,
        }
        outcome |= {"info": {x: info[x] for x in self.spaces.info}} if self.spaces.info else {}
        if self.rules.env.lazy_reset:
            return {"env": going_on, "outcome": outcome}
        fresh = self._restart_one(going_on, env["episode"])
        chosen = tree.map_leaves(
            lambda a, b: a if a is b else torch.where(done, a, b), fresh, going_on
        )
        return {"env": chosen, "outcome": outcome}


class PureSource(EnvSource):
    def __init__(self, env: Env[object], id: str | None = None, limit: object = None) -> None:
        self.env, self.id, self.spaces, self.parts = env, id, _spaces(env), [env]
        self.kind = kind_of(env)
        limit = env.max_episode_steps if limit is None else limit
        self.time_limit = None if limit is None else checked("max_episode_steps", limit, int, low=1)

    @functools.cached_property
    @trial("Trying the environment")
    def rules(self) -> Rules:
        rules = Rules(self.env, self.spaces)
        rules.verify(_VERIFIED_STEPS)
        return rules

    def open(
        self, seeds: Seeds, *, workers: int = 0, borrow: bool = True, longest: int | None = None
    ) -> PureBatch:
        if workers:
            raise InputError(
                "workers would have no effect, as a pure environment is stepped inside the "
                "program. Leave it out."
            )
        limits = [limit for limit in (self.time_limit, longest) if limit]
        return PureBatch(
            self.rules, seeds.per_member, min(limits, default=None), seeds.purpose == "train"
        )

    def hyper_value(self, name: str, value: object) -> float:
        first = self.rules.hyper
        kind: Any = type(first[name].flatten()[0].item()) if name in first else float
        hyper.changed(self.env, first, {name: (number := checked(f"env.{name}", value, kind))})
        if name not in self.rules.read:
            raise InputError(f"Can't vary 'env.{name}': {self.rules.name} never reads it.")
        return number

    def at_once(self, wanted: int) -> int:
        return min(wanted, _MOST_AT_ONCE)


@trial("Trying the environment")
def play_randomly(source: PureSource, steps: int) -> None:
    """Try it on random actions, and raise if it gives a value outside its space."""
    envs, actions = source.open(Seeds((0,), _TRIAL_ENVS)), Actions.plain(source.spaces)
    blanks = ((k, tables.blank((_TRIAL_ENVS, *x.shape), x.dtype)) for k, x in actions.parts.items())
    like = tree.from_paths(blanks)["action"]

    def step(state: Nest, key: Key) -> tuple[Nest, None]:
        drawn = actions.drawn(key, like, state["observation"].get(MASK))
        return envs.step(state, actions.playable(drawn))[0], None

    first, later = random.split(random.key(0))
    try:
        envs.check(scan(step, envs.init(first), random.split(later, steps))[0])
    except EnvError as error:
        raise InputError(f"{error}, within {steps:,} steps of random actions.") from None


def _spaces(env: Env[object]) -> Spaces:
    if isinstance(spaces := getattr(env, "spaces", None), Spaces):  # a team's, or TorchRL's
        return spaces
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), Space):
            raise InputError(f"{type(env).__name__} needs a Gymnasium space as its {name}.")
    return Spaces(env.observation_space, env.action_space)  # type: ignore[arg-type]


def _for_each(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """`function` for each row: its graph vmapped or, so that breakpoints work, a loop."""

    def one_row(*arguments: Any) -> Nest:
        device = arguments[-1].device
        with devices.on(device):  # since an environment names none
            result = function(*arguments)
        return devices.moved(result, device)

    traced = trial("Tracing the environment, on tensors that have no values")(one_row)
    mapped = torch.vmap(jit(traced, "eager"))

    def all_rows(*arguments: object) -> Nest:
        if current_backend() != "eager" or context.in_trace() or context.in_transform():
            return mapped(*arguments)
        leaves, structure = tree.flatten(arguments)
        rows = [one_row(*tree.unflatten(row, structure)) for row in zip(*leaves, strict=True)]
        return tree.map_leaves(lambda *xs: torch.stack(xs), *rows)

    return all_rows
