"""How further processes are started and ended.

This process is never forked: a fork can't use autograd, CUDA or a pool of threads once its parent
has. Nor is the user's script imported again, as it may have no guard.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeAlias

import psutil

from trl_agents._base import fork_server

Process: TypeAlias = BaseProcess | fork_server.Fork
Work = Callable[[Connection], object]

_FORKS = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1


def start(work: Work, if_orphaned: int = fork_server.KILL) -> tuple[Process, Connection]:
    """Call `work` in a clean process, with the other end of the pipe that is returned.

    It gets the signal `if_orphaned` once this process is gone: a killed one can't ask it to end.
    """
    from trl_agents._base.library_state import LibraryState  # it imports torch

    place = os.getcwd(), dict(os.environ), sys.path, sys.argv
    message = (if_orphaned, _FORKS), place, pickle.dumps(LibraryState()), pickle.dumps(work)
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = (fork_server.Fork if _FORKS else _spawned)(_begin, theirs)
    with contextlib.suppress(OSError):  # the next use of the pipe says that it died
        ours.send(message)
    return process, ours


def kill_with_children(process: Process) -> None:
    """Kill it if it still runs, with what it has started, such as a simulator."""
    if not process.is_alive():
        return
    with contextlib.suppress(psutil.Error):
        head = psutil.Process(process.pid)
        for member in [head, *head.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.join()


def _begin(pipe: Connection) -> None:
    ending, place, libraries, work = pipe.recv()
    _end_with_parent(*ending)
    multiprocessing.current_process().daemon = False  # a daemon may start no processes
    folder, variables, sys.path[:], sys.argv[:] = place
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    pickle.loads(libraries).apply()
    pickle.loads(work)(pipe)


def _spawned(work: Work, pipe: Connection) -> BaseProcess:
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=work, args=(pipe,), daemon=True)
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script
    return process


def _end_with_parent(stop: int, is_fork: bool) -> None:
    """Have the signal `stop` sent here once the parent is gone. A fork's parent is the server."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        signal.raise_signal(stop)  # on Windows, `os.kill` would skip the handler

    if not is_fork:
        threading.Thread(target=watch, daemon=True).start()
        return
    # Linux sends it even while native code hangs with the interpreter's lock, as no thread could.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(stop))
    if os.getppid() != parent.pid:
        sys.exit()
