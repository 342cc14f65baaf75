"""How further processes are started and ended."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from trl_agents._base.naming import has_main_guard

_PR_SET_PDEATHSIG = 1

STARTED = psutil.Process().create_time()  # a fork inherits it, with all that was imported since

# TorchRL makes "spawn" the default, which takes seconds and runs the user's script again.
CONTEXT = (
    multiprocessing.get_context("fork")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)


def is_a_command() -> bool:
    """Whether this process was started as `trl-agents`, and not by a program of the user's."""
    script = sys.modules["__main__"]
    if spec := getattr(script, "__spec__", None):
        return spec.name == "trl_agents.__main__"
    return Path(getattr(script, "__file__", "")).name == "trl-agents"


def start_without_script(process: BaseProcess) -> None:
    """Start it. Spawning would import the user's script, and so run again one that has no guard."""
    script = sys.modules["__main__"]
    if CONTEXT.get_start_method() == "spawn" and not has_main_guard(script):
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script


def end_with(parent: int) -> None:
    """End this process once `parent` is gone, whatever it is doing: a killed parent can't ask."""
    if sys.platform == "linux":  # works even while native code hangs with the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            watched = psutil.Process(parent)
            while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_with_children(process: BaseProcess) -> None:
    """Kill it if it still runs, with what it has started, such as a simulator."""
    if not process.is_alive():
        return
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.join()
