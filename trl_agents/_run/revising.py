"""Letting the user change a population between evaluations, as population-based training does."""

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import State
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._run.engine import Engine
from trl_agents._torch import tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents.random import Key

Revise = Callable[[State, Tensor, Key], State]


def revise_members(engine: Engine, revise: Revise, scores: list[float | None]) -> list[int]:
    """A score of None is a diverged member's. Gives the members whose weights were changed."""
    state, device = engine.agent_state, engine.state["keys"].device
    ranked = torch.tensor([-math.inf if x is None else x for x in scores], device=device)
    key = random.fold_in(random.key(engine.members[0].seed, device), engine.steps)
    with torch.no_grad(), KeyedRandomness(random.fold_in(key, streams.IMPLICIT)):
        result = revise(TensorDict(state, [len(scores)]).clone(), ranked, key)
        if not isinstance(result, TensorDictBase):
            raise InputError(f"revise must return the state, not {type(result).__name__}.")
        leaves, structure = tree.flatten(state)
        template = tree.Template(leaves, structure, "The state that revise returns")
        revised = tree.unflatten(template.leaves_of(result), structure)
        old, new = (engine.agent.traits.entries(x, "params") for x in (state, revised))
        same = [x.isclose(new[p], 0, 0, True).reshape(len(x), -1).all(1) for p, x in old.items()]
        tree.map_leaves(Tensor.copy_, state, revised)
    changed: list[int] = (~torch.stack(same).all(0)).nonzero()[:, 0].tolist()
    return changed
