"""Whether something fits in the machine's free memory, asked before it is allocated."""

import contextlib
from pathlib import Path

import psutil

from trl_agents._base.errors import InputError

_NEGLIGIBLE = 10**7  # bytes that aren't worth asking the system about


def free_bytes() -> int:
    amounts = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, ValueError):  # a container may allow less
        amounts.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):  # and so may `ulimit -v`
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            amounts.append(max(0, cap - process.memory_info().vms))
    return int(min(amounts))


def check_capacity(needs: dict[str, int]) -> None:
    """Refuse these bytes if they don't fit together. Each is named, with its settings."""
    total = sum(needs.values())
    if total > _NEGLIGIBLE and total > (free := free_bytes()):
        noun = max(needs, key=needs.__getitem__)
        size, whole = _gigabytes(needs[noun]), _gigabytes(total)
        rest = "" if size == whole or needs[noun] > free else f" of the run's {whole}"
        raise InputError(
            f"{noun} would take about {size}{rest}, and {_gigabytes(free)} of memory is free. "
            "Choose smaller sizes."
        )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
