"""Runs Inductor on several cores. It is Python, so each needs a process.

A fork has the graph, the user's operators and Inductor at no cost, and it only writes text. If it
fails in any way, this process does its job, and so meets the real error.
"""

import contextlib
import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from typing import Generic, TypeVar

import psutil

Job = TypeVar("Job", bound=Callable[[], str])

_MOST = 8  # each takes a few hundred megabytes, and so does the C++ compiler after it
_STALLED = 3.0  # seconds without work: it waits for a lock of a thread that a fork doesn't have


def side_by_side(
    large: Sequence[Job], small: Sequence[Job]
) -> Generator[tuple[Job, str | None], None, None]:
    """Each job once: with its text if a fork has done it, or with None if the caller is to."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1  # elsewhere it is unsafe
    pending, mine, forks = list(large), list(small), list[_Fork[Job]]()
    if cores == 1 or len(large) + len(small) == 1:
        pending, mine = [], pending + mine
    try:
        while pending or mine or forks:
            while pending and len(forks) < min(cores + 1, _MOST):
                job = pending.pop(0)
                try:
                    forks.append(_Fork(job))
                except OSError:  # there is no memory for one
                    mine.append(job)
            ready = wait([x.pipe for x in forks], 0 if mine else _STALLED)
            for fork in [x for x in forks if x.pipe in ready or not (ready or mine or x.works())]:
                forks.remove(fork)
                yield fork.job, fork.end()
            if mine:
                yield mine.pop(0), None
    finally:
        for fork in forks:
            fork.end()


class _Fork(Generic[Job]):
    def __init__(self, job: Job) -> None:
        self.job, self._worked = job, -1.0
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (pid := os.fork()):
                try:
                    gc.freeze()  # the parent's garbage may have finalizers
                    gc.disable()  # and its own ends with it
                    self.pipe.close()
                    theirs.send_bytes(job().encode())
                finally:
                    os._exit(0)
        self._process = psutil.Process(pid)

    def works(self) -> bool:
        """Whether it has used the processor since this was last asked."""
        with contextlib.suppress(psutil.Error):
            before, self._worked = self._worked, sum(self._process.cpu_times())
            return self._worked > before
        return False

    def end(self) -> str | None:
        try:
            return self.pipe.recv_bytes().decode() if self.pipe.poll() else None
        except (EOFError, OSError):
            return None
        finally:
            self.pipe.close()
            with contextlib.suppress(psutil.Error):
                self._process.kill()
                self._process.wait()
