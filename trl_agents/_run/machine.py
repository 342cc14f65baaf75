"""The process-wide things that a run borrows: a device, threads, processes and signals."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from trl_agents._base.errors import InputError, summary
from trl_agents._torch.precision import exact_cudnn
from trl_agents._torch.threads import ThreadPool, flushes_denormals, use_threads

_WEIGHTS_WORTH_THREADS = 500_000  # below this, waking a thread costs more than it saves
_MOST_THREADS = 8
_ECHO = 0.1  # seconds. `timeout` sends one SIGTERM twice: to the process, and to its group.


def cores() -> int:
    return len(getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0))


def usable_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
        return torch.device(name)
    except Exception as error:
        raise InputError(f"Can't use the device '{name}' ({summary(error)}).") from error


class Threads(NamedTuple):
    """How a run shares out its threads."""

    pool: int  # that members are spread over
    each: int  # torch's, in each of those
    unspread: int  # torch's, if the members turn out not to be machine code
    stored: int  # the setting that gives the same results again, on any number of cores
    large: bool  # whether the networks are worth waking a thread for, even to act


def threads_for(weights: int, asked: int = 0, apart: int = 1) -> Threads:
    """For networks of this size, and so many members that can run `apart`. `asked` may be 0."""
    large = weights >= _WEIGHTS_WORTH_THREADS
    alone = asked or (min(cores(), _MOST_THREADS) if large else 1)
    if apart == 1:
        return Threads(1, alone, alone, alone, large)
    total = asked or max(alone, min(cores(), apart))
    pool = min(total, apart)
    return Threads(pool, total // pool if large else 1, alone, total if large else asked, large)


@contextlib.contextmanager
def using_threads(threads: Threads) -> Iterator[ThreadPool]:
    threads_before, flushed_before = torch.get_num_threads(), flushes_denormals()
    use_threads(threads.each)
    # Adam's moments for a dead unit decay into denormals, which processors handle slowly.
    torch.set_flush_denormal(True)
    try:
        with exact_cudnn(), contextlib.closing(ThreadPool(threads.pool, threads.large)) as pool:
            yield pool
    finally:
        use_threads(threads_before)
        torch.set_flush_denormal(flushed_before)


class Aborted(KeyboardInterrupt):
    """The same signal came again, so the work was dropped where it stood."""

    def __init__(self, signal: int) -> None:
        super().__init__("Stopped at once, without saving. Earlier checkpoints are intact.")
        self.signal = signal


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, to deal with between steps. A repeated one acts now."""
    received: list[int] = []
    first: dict[int, float] = {}

    def note(number: int, frame: object) -> None:
        since = time.monotonic() - first.setdefault(number, time.monotonic())
        if number in received and (number == signal.SIGINT or since > _ECHO):
            raise Aborted(number)
        received.append(number)

    on_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
