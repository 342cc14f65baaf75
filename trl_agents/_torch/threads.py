"""Threads for machine code, which runs without Python's lock."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

_SETTING = threading.Lock()


class ThreadPool:
    """The calling thread, and helpers that compute exactly as it did when this was made.

    Attributes:
        always_pays: Whether even the shortest job, acting, is worth waking a helper for.
    """

    def __init__(self, size: int, always_pays: bool = False) -> None:
        self.size, self.always_pays = size, always_pays
        settings = torch.get_num_threads(), flushes_denormals()
        # A pool for each, so that a job finds its data in the same core's cache every time.
        self._helpers = [
            concurrent.futures.ThreadPoolExecutor(1, "trl-agents", _adopt, settings)
            for _ in range(size - 1)
        ]

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """At most `size` jobs, side by side."""
        if len(jobs) == 1:
            return [jobs[0]()]
        others = [helper.submit(job) for helper, job in zip(self._helpers, jobs[1:], strict=False)]
        try:
            first = jobs[0]()
        except Exception:
            concurrent.futures.wait(others)
            raise
        return [first, *(other.result() for other in others)]

    def close(self) -> None:
        for helper in self._helpers:
            helper.shutdown(wait=False)


def flushes_denormals() -> bool:
    return bool(torch.tensor(torch.finfo(torch.float32).tiny) / 2 == 0)


def use_threads(count: int) -> None:
    """`torch.set_num_threads` for this thread. That also sets the count of every later thread."""
    usual: list[int] = []
    with _SETTING:
        torch.get_num_threads()  # a thread's first call into torch would overwrite its count
        _in_new_thread(lambda: usual.append(torch.get_num_threads()))
        torch.set_num_threads(count)
        _in_new_thread(lambda: torch.set_num_threads(*usual))


def _in_new_thread(job: Callable[[], None]) -> None:
    (thread := threading.Thread(target=job)).start()
    thread.join()


def _adopt(threads: int, flushes: bool) -> None:
    use_threads(threads)
    torch.set_flush_denormal(flushes)
