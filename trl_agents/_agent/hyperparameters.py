"""The numbers that settings give a state, and whether they have been changed since.

A state keeps a checksum of each as its agent made it. So a run that goes on from that state can
tell a number that was edited or learned from one that only another agent's settings gave.
"""

import re
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from trl_agents._torch.tree import Path

_MADE_WITH, _BEGAN_WITH = CHECKSUMS = "made_with", "began_with"  # of numbers, and of learned ones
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


def learned_numbers(leaves: Leaves) -> dict[Path, Tensor]:
    """Small weights outside any layer. A setting, such as `alpha`, may give their first values."""
    return {
        path: x
        for path, x in leaves.items()
        if path[-2:-1] == ("params",) and x.ndim < 2 and not re.search("weight|bias", path[-1])
    }


def label(path: Path) -> str:
    """What `config.toml` calls a number."""
    return ".".join((*path[1:-2], path[-1]))


def checksums(leaves: Leaves) -> dict[Path, Tensor]:
    """The entries that note the present numbers of one member, for each of its learners."""
    found: dict[Path, list[int]] = {}
    for path, value in sorted((numbers(leaves) | learned_numbers(leaves)).items()):
        if not _is_a_runs(path, leaves):
            found.setdefault(entry_for(path), []).append(_checksum(path, value))
    return {path: torch.tensor(sums) for path, sums in found.items()}


def was_made_with(leaves: Leaves, path: Path, value: Tensor) -> bool:
    """Whether that number of one member's state was `value` at first."""
    sums = leaves.get(entry_for(path))
    return sums is not None and _checksum(path, value) in sums.tolist()


def entry_for(path: Path) -> Path:
    """Where its checksum is."""
    return (*path[:-2], _BEGAN_WITH if path[-2] == "params" else _MADE_WITH)


def rate_lengths(leaves: Leaves) -> dict[Path, Tensor]:
    """The lengths that a run gave its learning rates. Outside a run they are infinite."""
    return {
        p: x for p, x in leaves.items() if p[-1].endswith(".lr_steps") and _is_a_runs(p, leaves)
    }


def _is_a_runs(path: Path, leaves: Leaves) -> bool:
    """The run says where a schedule starts and how long it is, if that is a share."""
    name = path[-1].removesuffix("_steps").removesuffix("_from")
    return name != path[-1] and (*path[:-1], f"{name}_from") in leaves


def _checksum(path: Path, value: Tensor) -> int:
    return zlib.crc32(f"{path[-1]} {value.tolist()}".encode())
