"""Copies and checks of many small tensors at once, where a call for each would cost too much."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trl_agents._torch import private, tree
from trl_agents._torch.tables import Index


class Copy:
    """What some tensors held, to be put back. Of those that `rows` names, only these rows."""

    _whole: list[Tensor]
    _kept: list[Tensor]

    def __init__(
        self,
        tensors: Mapping[tree.Path, Tensor],
        rows: Mapping[tree.Path, Index],
        spare: "Copy | None" = None,
    ) -> None:
        """`spare` is an older copy of the same tensors, whose memory this one may take."""
        self.rows = rows
        self._tables = [
            (tensors[path], index, tensors[path][index]) for path, index in rows.items()
        ]
        if spare and spare.rows.keys() == rows.keys():
            self._whole, self._kept = spare._whole, spare._kept
            private.foreach_copy_(self._kept, self._whole)
        else:
            self._whole = [x for path, x in tensors.items() if path not in rows]
            self._kept = [x.clone() for x in self._whole]

    def put_back(self) -> None:
        private.foreach_copy_(self._whole, self._kept)
        for table, index, values in self._tables:
            table[index] = values


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Numbers that change when torch writes into these tensors."""
    return [x._version for x in tensors if not x.is_inference()]


def finite_rows(tensors: Sequence[Tensor]) -> list[bool]:
    """Whether each row is finite, in all of these tensors."""
    norms = private.foreach_norm(list(tensors), 1)
    if math.isfinite(torch.stack(norms).sum()):
        return [True] * len(tensors[0])
    return torch.stack([x.reshape(len(x), -1).isfinite().all(1) for x in tensors]).all(0).tolist()
