"""Stored transitions, checked against an environment's spaces and put in the form of its steps."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._envs.batch import DONE, REAL, REWARD, TERMINATED, TRUNCATED
from trl_agents._envs.spaces import MASK, OF_A_BATCH, Field, Leaf, Spaces, value_range
from trl_agents._torch import tree
from trl_agents._torch.tree import Path, path_of

STEPS = "steps_to_next_obs"
PADDING = ("mask",)  # false in the rows that `split_trajectories` adds
_ROUNDING = 1e-5  # an action may be beyond its bound by this share of the range
# Of the run that collected them. A loss would take these for its own.
_STALE = OF_A_BATCH - {STEPS} | {"collector"}


def checked_transitions(data: TensorDictBase, spaces: Spaces, noun: str) -> TensorDict:
    """One row for each, with actions as Gymnasium has them. Entries of the user's own are kept.

    Args:
        noun: What messages call the data.
    """
    if not data.ndim:
        raise InputError(f"{noun} has no batch size. Give it one, as TensorDict(..., [rows]) does.")
    rows = _Rows(data.reshape(-1), noun, any(x.key == PADDING for x in spaces.fields))
    found = {key: x for key, x in rows.leaves.items() if _STALE.isdisjoint(key)}
    for field in spaces.fields:
        for key in (field.key, ("next", *field.key)):
            found[key] = rows.observed(key, field)
    found["action",] = rows.actions(spaces.action_fields[0].space)  # a composite has no replay
    found[REWARD] = rows.shaped(REWARD, (1,)).float()
    found |= rows.flags()
    if (STEPS,) in found:
        found[STEPS,] = steps = rows.shaped((STEPS,), (1,)).long()
        rows.refuse((STEPS,), steps < 1, steps, "is below 1")
    if (MASK,) in found and isinstance(spaces.action, Discrete):
        _check_masks(rows, found, int(spaces.action.start))
    for key, leaf in found.items():
        if leaf.is_floating_point():
            rows.refuse(key, ~leaf.isfinite(), leaf, "isn't a finite number")
    if not rows.real.any():
        raise InputError(f"{noun} has no rows.")
    whole = TensorDict(tree.from_paths(found.items()), [len(rows.real)])
    return whole if rows.real.all() else whole[rows.real]


class _Rows:
    """Reads entries. An error names the entry, and the first row that is at fault."""

    def __init__(self, data: TensorDictBase, noun: str, observes_mask: bool) -> None:
        leaves = ((key, x) for key, x in data.items(True, True) if isinstance(x, Tensor))
        self.leaves: dict[Path, Tensor] = {path_of(key): x.detach().cpu() for key, x in leaves}
        self._noun, self.real = noun, torch.ones(len(data), dtype=torch.bool)
        if REAL in self.leaves:  # padding, or a step that only reset
            self.real = self.shaped(REAL, ()).bool()
        if not observes_mask and self.leaves.get(PADDING, torch.empty(0)).dtype == torch.bool:
            self.real = self.real & self.shaped(PADDING, ()).bool()
            del self.leaves[PADDING]

    def shaped(self, key: Path, shape: tuple[int, ...]) -> Tensor:
        """A lone number may have a dimension of its own, or none."""
        if key not in self.leaves:
            known = ", ".join(sorted(map(".".join, self.leaves))) or "nothing"
            raise InputError(
                f"{self._noun} has no '{'.'.join(key)}', from row 0 on. It has {known}."
            )
        leaf = self.leaves[key]
        if leaf.shape[1:] != shape and not {tuple(leaf.shape[1:]), shape} <= {(), (1,)}:
            raise InputError(
                f"{self._noun} has '{'.'.join(key)}' of shape {list(leaf.shape[1:])}, from row 0 "
                f"on. This environment's has {list(shape)}."
            )
        return leaf.reshape(len(leaf), *shape)

    def refuse(self, key: Path, wrong: Tensor, values: Tensor, problem: str) -> None:
        wrong = wrong & self.real.reshape(-1, *[1] * (wrong.ndim - 1))
        if wrong.any():
            place = tuple(int(x) for x in np.unravel_index(wrong.numpy().argmax(), wrong.shape))
            raise InputError(
                f"{self._noun} has {values[place].tolist()} for '{'.'.join(key)}' in row "
                f"{place[0]:,}, which {problem}."
            )

    def observed(self, key: Path, field: Field) -> Tensor:
        if not isinstance(field.space, Box):
            return self._chosen(key, field.space).to(field.dtype)
        leaf = self.shaped(key, field.shape)
        if not field.dtype.is_floating_point and leaf.dtype != field.dtype:
            self.refuse(key, leaf.to(field.dtype) != leaf, leaf, f"isn't in {field.space}")
        return leaf.to(field.dtype)

    def actions(self, space: Leaf) -> Tensor:
        key = ("action",)
        if not isinstance(space, Box):
            return self._chosen(key, space)
        leaf = self.shaped(key, space.shape).float()
        low, high = (torch.tensor(x, dtype=torch.float32) for x in (space.low, space.high))
        slack = _ROUNDING * (high - low)
        self.refuse(key, (leaf < low - slack) | (leaf > high + slack), leaf, f"isn't in {space}")
        return leaf.clamp(low, high)

    def flags(self) -> dict[Path, Tensor]:
        """Without "terminated", nothing would tell a task's end from a time limit."""
        terminated = self._flag(TERMINATED)
        found = {key: self._flag(key) for key in (TRUNCATED, DONE) if key in self.leaves}
        done = found.get(DONE, terminated | found.get(TRUNCATED, False))
        truncated = found.get(TRUNCATED, done & ~terminated)
        disagree = done != (terminated | truncated)
        self.refuse(DONE, disagree, done, "disagrees with 'terminated' and 'truncated'")
        return {DONE: done, TERMINATED: terminated, TRUNCATED: truncated}

    def _flag(self, key: Path) -> Tensor:
        leaf = self.shaped(key, (1,))
        self.refuse(key, (leaf != 0) & (leaf != 1), leaf, "is neither true nor false")
        return leaf.bool()

    def _chosen(self, key: Path, space: Discrete | MultiDiscrete | MultiBinary) -> Tensor:
        """Whole numbers in a space. A Discrete one's may be one-hot, as TorchRL's often are."""
        given = self.leaves.get(key)
        if (
            isinstance(space, Discrete)
            and given is not None
            and given.shape[1:] == (int(space.n),) != (1,)
        ):
            unclear = (given.sum(1) != 1) | ((given != 0).sum(1) != 1)
            self.refuse(key, unclear, given, f"isn't one of {space}")
            return given.long().argmax(1) + int(space.start)
        leaf = self.shaped(key, space.shape or ())
        low, high = map(torch.as_tensor, value_range(space))
        whole = leaf.long()
        self.refuse(
            key, (whole != leaf) | (whole < low) | (whole >= high), leaf, f"isn't in {space}"
        )
        return whole


def _check_masks(rows: _Rows, found: dict[Path, Tensor], start: int) -> None:
    actions, mask, after = found["action",], found[MASK,].bool(), found["next", MASK].bool()
    index = (actions - start).clamp(0, mask.shape[1] - 1)  # padding may hold anything
    rows.refuse(("action",), ~mask.gather(1, index[:, None])[:, 0], actions, "its mask forbids")
    stuck = ~after.any(1) & ~found[DONE][:, 0]
    rows.refuse(("next", MASK), stuck, after, "allows no action, though the episode goes on")
