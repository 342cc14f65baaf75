"""The numbers that settings give a state, and whether they have been changed since.

A state keeps a checksum of each as its agent made it. So a run that goes on from that state can
tell a number that was edited or learned from one that only another agent's settings gave.
"""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from trl_agents._transforms.tree import Path

MADE_WITH = "made_with"
# TD3's have the shape of an action, so they are stored among the buffers.
_TARGET_NOISE = ("policy_noise", "noise_clip")

Leaves = Mapping[Path, Tensor]


def numbers(leaves: Leaves) -> dict[Path, Tensor]:
    """Of a state's tensors."""
    return {
        path: x
        for path, x in leaves.items()
        if path[0] != "stages"
        and (
            path[-2:-1] == ("hyper",) or (path[-2:-1] == ("buffers",) and path[-1] in _TARGET_NOISE)
        )
    }


def checksums(leaves: Leaves) -> dict[Path, Tensor]:
    """The entries that note the present numbers of one member: one for each of its learners."""
    found: dict[Path, list[int]] = {}
    for path, value in sorted(numbers(leaves).items()):
        if not _is_a_runs(path, leaves):
            found.setdefault((*path[:-2], MADE_WITH), []).append(_checksum(path, value))
    return {path: torch.tensor(sums) for path, sums in found.items()}


def was_made_with(leaves: Leaves, path: Path, value: Tensor) -> bool:
    """Whether that number of one member's state was `value` at first."""
    sums = leaves.get((*path[:-2], MADE_WITH))
    return sums is not None and _checksum(path, value) in sums.tolist()


def _is_a_runs(path: Path, leaves: Leaves) -> bool:
    """The run says where a schedule starts and how long it is, if that is a share."""
    name = path[-1].removesuffix("_steps").removesuffix("_from")
    return name != path[-1] and (*path[:-1], f"{name}_from") in leaves


def _checksum(path: Path, value: Tensor) -> int:
    return zlib.crc32(f"{path[-1]} {value.tolist()}".encode())
