"""A process that only imports the library, and of which workers are forked on Linux.

A new interpreter for each worker would take seconds, and hundreds of megabytes. The server of
`multiprocessing` belongs to the user's program, and lets its forks outlive one that is killed.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from trl_agents._base.errors import RunError

KILL: int = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, any signal kills

_STOPS = (signal.SIGINT, signal.SIGTERM)
_PROGRAM = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as it; it.serve()"
# TorchRL counts GPUs as it is imported. With these, torch answers without starting their driver.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Fork:
    """A fork of the server that calls `work(pipe)`, with the methods of `multiprocessing`'s."""

    def __init__(self, work: Callable[[Connection], object], pipe: Connection) -> None:
        if _server(os.getpid())[0].poll() is not None:
            _server.cache_clear()
        self._requests = _server(os.getpid())[1]  # the server ends when this is closed
        self.exitcode: int | None = None
        self._status, theirs = multiprocessing.Pipe()
        try:
            with theirs:
                self._status.send(work)
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), pipe.fileno(), 1, 2])
            self.pid: int = self._status.recv()
        except (EOFError, OSError) as error:
            raise RunError("The process that starts workers died.") from error

    def is_alive(self) -> bool:
        self.join(0)
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        if self.exitcode is None and self._status.poll(timeout):
            try:
                self.exitcode = self._status.recv()
            except (EOFError, OSError):  # the server was killed, and its forks end with it
                self.exitcode = -KILL


@functools.cache
def _server(owner: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        modules = [x for x in list(sys.modules) if x.startswith("trl_agents.") and "__" not in x]
        arguments = map(str, [theirs.fileno(), owner, ",".join(modules), *sys.path])
        server = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", _PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | _NO_GPUS,
            pass_fds=[theirs.fileno()],
        )
    return server, ours


def serve() -> None:
    """Fork for each request, and report how each fork ended, until the owner is gone."""
    for stop in _STOPS:  # these reach the whole group, and the owner may still need its workers
        signal.signal(stop, signal.SIG_IGN)
    requests, owner = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    gc.disable()
    for module in sys.argv[3].split(","):  # those of the library that the owner has imported
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would copy all pages
    gc.enable()
    os.dup2(1, 2)  # whoever reads the owner's errors may be waiting for their end
    forks: dict[BaseProcess, Connection] = {}
    while os.getppid() == owner:
        if requests in wait([requests, *(fork.sentinel for fork in forks)], timeout=0.5):
            if not (files := socket.recv_fds(requests, 1, 4)[1]):
                break
            status, unneeded = Connection(files[0]), [requests, *forks.values()]
            arguments = status, files[1:], unneeded
            fork = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            fork.start()
            forks[fork] = status
            for file in files[1:]:
                os.close(file)
        for ended in [fork for fork in forks if fork.exitcode is not None]:
            with forks.pop(ended) as status, contextlib.suppress(OSError):
                status.send(ended.exitcode)
    os._exit(0)


def _work(status: Connection, files: list[int], unneeded: list[Connection | socket.socket]) -> None:
    pipe, *outputs = files
    for standard, output in enumerate(outputs, 1):
        os.dup2(output, standard)
        os.close(output)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.set_inheritable(pipe, False)
    for file in unneeded:
        file.close()
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_DFL)
    with status:
        work = status.recv()
        status.send(os.getpid())
    work(Connection(pipe))
