"""Starting a run's members from a state that the user gives."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._agent.agent import Agent, State, check_is_state
from trl_agents._agent.hyperparameters import (
    CHECKSUMS,
    entry_for,
    label,
    learned_numbers,
    numbers,
    was_made_with,
)
from trl_agents._base.errors import InputError
from trl_agents._recipe.recipe import origin_of
from trl_agents._run.population import Member
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest, Path

# Weights mean what they did only with these statistics.
_WEIGHTS = ("params", "targets", "buffers", "normalizer", "returns")

Leaves = dict[Path, torch.Tensor]


@dataclass
class WarmStart:
    """One member's `state` goes to every member, and a population's to one each.

    A number is the agent's, unless it was edited or learned in the state and the agent is, in that,
    still the one that made the state.

    Attributes:
        edited: Each member's value of the numbers that were taken from the state.
    """

    state: State
    weights_only: bool
    edited: dict[str, list[object]] = field(default_factory=dict)

    def __call__(self, agent: Agent, members: list[Member], fresh: list[Nest]) -> list[Nest]:
        """The members' states. What belongs to an episode stays new."""
        check_is_state(self.state)
        shape = self.state["counters", "steps"].shape
        state = TensorDict(tree.as_nest(self.state), shape).reshape(-1)
        if len(state) not in (1, len(fresh)):
            raise InputError(
                f"The state has {len(state)} members, and the run {len(fresh)}. Give one member, "
                "or as many as the run has."
            )
        for name, first in members[0].settings.items():
            if others := {member.settings[name] for member in members} - {first}:
                check_sets_no_weights(agent, name, min(others))
        givens = [tree.as_nest(member) for member in state] * len(fresh)
        merged = [self._merged(agent, *pair) for pair in zip(fresh, givens, strict=False)]
        _check_first_values(agent, tree.by_path(givens[0]))
        for path in numbers(merged[0]):
            if any(
                not x[path].equal(tree.by_path(y)[path]) for x, y in zip(merged, fresh, strict=True)
            ):
                self.edited[label(path)] = [x[path].tolist() for x in merged]
        return [tree.from_paths(leaves.items()) for leaves in merged]

    def _merged(self, agent: Agent, fresh: Nest, given: Nest) -> Leaves:
        wanted, taken = self._learned(agent, fresh), self._learned(agent, given)
        for path in sorted(wanted.keys() | taken.keys()):
            shapes = [list(x[path].shape) if path in x else "none" for x in (taken, wanted)]
            if shapes[0] != shapes[1]:
                raise InputError(
                    f"This state is another agent's: for '{'.'.join(path)}' it has {shapes[0]}, "
                    f"and the agent {shapes[1]}. If it was made without a preset, make the agent "
                    "with preset=False."
                )
        own, theirs = tree.by_path(fresh), tree.by_path(given)
        for path, value in {} if self.weights_only else numbers(own).items():
            if path in theirs and was_made_with(theirs, path, value):
                taken[path] = theirs[path]
        return {path: taken.get(path, x).detach().to(x) for path, x in own.items()}

    def _learned(self, agent: Agent, nest: Nest) -> Leaves:
        traits, leaves = agent.traits, tree.by_path(nest)
        left = {*numbers(leaves), *traits.carried, *(p for p in leaves if p[-1] in CHECKSUMS)}
        if self.weights_only:
            leaves = {p: x for role in _WEIGHTS for p, x in traits.entries(nest, role).items()}
        return {path: x for path, x in leaves.items() if path not in left}


def restore_numbers(agent: Agent, names: Iterable[str], state: State) -> None:
    """Undo, in place, what was edited or learned of the numbers that these settings give."""
    own, theirs = _first(agent), numbers(tree.by_path(state))
    for name in names:
        for path in _set_by(agent, name) & theirs.keys():
            theirs[path].copy_(own[path])


def check_sets_no_weights(agent: Agent, name: str, other: object) -> None:
    """Refuse a setting whose `other` value gives other first weights, where a state gives those."""
    _refuse_first_weights(name, {p for p in _changed_by(agent, name, other) if "params" in p})


def _check_first_values(agent: Agent, state: Leaves) -> None:
    """The same without another value: the state must have begun with what the given ones give."""
    if not ((origin := origin_of(agent)) and origin.given):
        return
    again = _first(agent, seed=1)
    others = {
        path
        for path, x in learned_numbers(_first(agent)).items()
        if x.equal(again[path]) and entry_for(path) in state and not was_made_with(state, path, x)
    }
    for name in sorted(origin.given) if others else ():
        _refuse_first_weights(name, others & _set_by(agent, name))


def _refuse_first_weights(name: str, weights: set[Path]) -> None:
    if weights:
        raise InputError(
            f"{name} would have no effect: it sets first weights, and the state that the run "
            "starts from has those. Leave it out, or change them in that state."
        )


def _first(agent: Agent, seed: int = 0) -> Leaves:
    return tree.by_path(agent.init(random.key(seed)))


def _set_by(agent: Agent, name: str) -> set[Path]:
    """The entries of a new state that depend on a numeric setting."""
    origin = origin_of(agent)
    with contextlib.suppress(InputError):  # half of it may not be allowed
        if origin and type(value := origin.values[name]) in (int, float):
            return _changed_by(agent, name, type(value)(value / 2))
    return set()


def _changed_by(agent: Agent, name: str, value: object) -> set[Path]:
    """The entries of a new state that differ with this value. None do, if the networks differ."""
    if (origin := origin_of(agent)) is None or name not in origin.recipe.schema.names:
        return set()
    own, other = _first(agent), _first(origin.remade(**{name: value}))
    shapes = [{p: x.shape for p, x in leaves.items() if "params" in p} for leaves in (own, other)]
    changed = {path for path, x in own.items() if not x.equal(other.get(path, x))}
    return changed if shapes[0] == shapes[1] else set()
