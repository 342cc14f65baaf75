"""Stretches of one environment's steps, found by following each row's link to the next."""

import torch
from torch import Tensor

from trl_agents._envs.batch import DONE, TRUNCATED
from trl_agents._jit import scan
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest

_WORST = 0.9  # the share of a sequence's priority that its largest error decides, as in R2D2


def following(later: Tensor, starts: Tensor, spare: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The rows of sequences, and where they jump: both [sequences, length].

    A sequence that reaches its environment's newest row goes on at its `spare` one.
    """

    def step(at: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], object]:
        next_row = later[at[0]]
        jumps = next_row == at[0]
        return (torch.where(jumps, spare, next_row), jumps), at

    first = starts, torch.zeros_like(starts, dtype=torch.bool)
    index, jumped = scan(step, first, length=length)[1]
    return index.T, jumped.T


def marked(rows: Nest, jumped: Tensor) -> Nest:
    """With "is_init" after each jump or end, and with the step before a jump truncated."""
    leaves, jumped = tree.by_path(rows), jumped[..., None]
    cut = jumped.roll(-1, 1) & ~leaves[DONE]  # no sequence starts with a jump
    leaves |= {flag: leaves[flag] | cut for flag in (DONE, TRUNCATED)}
    after_end = torch.cat([torch.zeros_like(cut[:, :1]), leaves[DONE][:, :-1]], 1)
    leaves["is_init",] = leaves.get(("is_init",), jumped) | jumped | after_end
    return tree.from_paths(leaves.items())


def squared_error(of_steps: Tensor) -> Tensor:
    """One for each sequence."""
    errors = of_steps.abs().sqrt()
    return (_WORST * errors.amax(1) + (1 - _WORST) * errors.mean(1)).square()
