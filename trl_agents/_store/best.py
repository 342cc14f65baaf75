"""Each member's best policy so far, as a checkpoint holds it."""

import math

import torch

from trl_agents._store.checkpoint import Checkpoint
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest


def best_state(checkpoint: Checkpoint) -> Nest | None:
    """Each member's best policy so far, stacked. None if none was ever evaluated.

    The last evaluation is weighed only here: it may be off the schedule, and a run that is
    extended must not differ from one that never stopped.
    """
    state, best = checkpoint.tensors["state"], checkpoint.tensors.get("records")
    last_scores = checkpoint.facts["last_scores"]
    if last_scores is None:
        return best or None
    return better_of(best or state, checkpoint.facts["records"]["best_scores"], state, last_scores)


def best_scores(checkpoint: Checkpoint) -> list[float | None]:
    """Those of `best_state`."""
    old = checkpoint.facts["records"]["best_scores"]
    return higher_of(old, checkpoint.facts["last_scores"] or old)


def better_of(
    old: Nest, old_scores: list[float | None], new: Nest, new_scores: list[float | None]
) -> Nest:
    wins = torch.tensor([_beats(*pair) for pair in zip(new_scores, old_scores, strict=True)])

    def choose(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        return torch.where(
            wins.to(after.device).reshape(-1, *[1] * (after.ndim - 1)), after, before
        )

    return tree.map_leaves(choose, old, new)


def higher_of(old: list[float | None], new: list[float | None]) -> list[float | None]:
    return [b if _beats(b, a) else a for a, b in zip(old, new, strict=True)]


def _beats(new: float | None, old: float | None) -> bool:
    return new is not None and new >= (-math.inf if old is None else old)
