"""The process-wide things that a run borrows: a device, threads, processes and signals."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import torch

from trl_agents._base.errors import InputError, summary
from trl_agents._transforms.crew import Crew, flushes_denormals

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


def threads_for(weights: int, apart: int) -> int:
    """As many as suit networks of this size, for so many members that can run `apart`."""
    if apart > 1:
        return min(cores(), apart)
    return min(cores(), _MOST_THREADS) if weights >= _WEIGHTS_WORTH_THREADS else 1


@contextlib.contextmanager
def using_threads(threads: int, apart: int) -> Iterator[Crew]:
    """Members that can run `apart` are spread over the threads. For a lone one, torch has them."""
    threads_before, flushed_before = torch.get_num_threads(), flushes_denormals()
    torch.set_num_threads(threads if apart == 1 else 1)
    # Adam's moments for a dead unit decay into denormals, which processors handle slowly.
    torch.set_flush_denormal(True)
    try:
        with contextlib.closing(Crew(min(threads, apart))) as crew:
            yield crew
    finally:
        torch.set_num_threads(threads_before)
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
