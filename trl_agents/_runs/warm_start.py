"""Starting a run's members from a state that the user gives."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict

from trl_agents._agent.agent import Agent, State, check_is_state
from trl_agents._base.errors import InputError, notify
from trl_agents._transforms import tree
from trl_agents._transforms.tree import Nest, Path

# Weights mean what they did only with these statistics.
_WEIGHTS = ("params", "targets", "buffers", "normalizer", "returns")


@dataclass(frozen=True)
class WarmStart:
    """One member's `state` goes to every member, and a population's to one each."""

    agent: Agent
    state: State
    weights_only: bool
    varied: bool  # whether the members have numbers of their own, which then hold

    def __call__(self, fresh: list[Nest]) -> list[Nest]:
        """The members' states. What belongs to an episode stays new."""
        check_is_state(self.state)
        state = TensorDict(tree.as_nest(self.state), self.state["counters", "steps"].shape).reshape(
            -1
        )
        if len(state) not in (1, len(fresh)):
            raise InputError(
                f"The state has {len(state)} members, and the run {len(fresh)}. Give one member, "
                "or as many as the run has."
            )
        givens = [self._taken(tree.as_nest(member)) for member in state]
        wanted = self._taken(fresh[0])
        for path in sorted(wanted.keys() | givens[0].keys()):
            shapes = [list(x[path].shape) if path in x else "none" for x in (givens[0], wanted)]
            if shapes[0] != shapes[1]:
                raise InputError(
                    f"This state is another agent's: for '{'.'.join(path)}' it has {shapes[0]}, "
                    f"and the agent {shapes[1]}."
                )
        members = [tree.by_path(nest) for nest in fresh]
        numbers = self.agent.traits.numbers(fresh[0])
        shared = {p: x for p, x in numbers.items() if all(m[p].equal(x) for m in members)}
        if differing := [
            p[-1] for p, x in shared.items() if not all(g.get(p, x).to(x).equal(x) for g in givens)
        ]:
            whose = ("agent", "state") if self.varied else ("state", "agent")
            notify(f"Going on with the {whose[0]}'s {', '.join(differing)}, not the {whose[1]}'s.")
        kept = numbers if self.varied else {}
        return [
            tree.from_paths(
                (path, x if path in kept else given.get(path, x).detach().to(x))
                for path, x in member.items()
            )
            for member, given in zip(members, givens * len(fresh), strict=False)
        ]

    def _taken(self, nest: Nest) -> dict[Path, torch.Tensor]:
        traits = self.agent.traits
        if self.weights_only:
            found = {p: x for role in _WEIGHTS for p, x in traits.entries(nest, role).items()}
            numbers = traits.numbers(nest)
            return {path: x for path, x in found.items() if path not in numbers}
        return {path: x for path, x in tree.by_path(nest).items() if path not in traits.carried}
