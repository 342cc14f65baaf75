"""Picks the command, and turns errors and warnings into one-line messages."""

import gc
import importlib
import os
import signal
import sys
import warnings

from trl_agents import __version__
from trl_agents._base.errors import InputError, Notice, RunError, suggestion
from trl_agents._base.versions import naming_untested_torch

COMMANDS = {
    "train": "ALGO ENV   train an agent, or many seeds of it",
    "eval": "DIR        play a run's policy greedily",
    "resume": "DIR        finish a run, or extend it",
    "sweep": "FILE       search over agents, environments, settings and seeds",
    "plot": "DIR...     draw learning curves",
    "compare": "DIR...     compare final scores, on each task and across tasks",
    "export": "DIR        write a policy as .onnx or .pt2",
    "collect": "DIR        record a policy's episodes as a Minari data set",
    "benchmark": "[ALGO ENV] compare speed and learning with stock TorchRL",
}


def main() -> int:
    # Torch makes a million objects. Scanning them, at import and at exit, would take seconds.
    gc.set_threshold(100_000)
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # its reader has seen enough, as `head` soon has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141  # as for SIGPIPE
    if "triton" not in sys.modules:  # it would list its frozen objects as leaks
        gc.freeze()
    return status


def run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(__version__ if arguments == ["--version"] else _usage())
        return 0
    command, *rest = arguments
    if os.getcwd() not in sys.path:  # so that my_module:MyEnv-v0 is found, as `python -m` finds it
        sys.path.append(os.getcwd())
    with warnings.catch_warnings(), naming_untested_torch():
        warnings.simplefilter("default", Notice)
        warnings.showwarning = _show_warning
        try:
            if command not in COMMANDS:
                raise InputError(f"Unknown command '{command}'. {suggestion(command, COMMANDS)}")
            importlib.import_module(f"trl_agents._cli.{command}").main(rest)
        except (InputError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or "allocate" in str(error)):
                raise
            print(
                "error: Out of memory. Try a smaller batch, network or population.", file=sys.stderr
            )
            return 2
        except KeyboardInterrupt as stop:
            print(str(stop) or "Stopped.", file=sys.stderr)
            return 128 + int(getattr(stop, "signal", signal.SIGINT))
    return 0


def _usage() -> str:
    lines = [f"  {name:10} {purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: trl-agents COMMAND ...", "", *lines, "", "Each command has --help."])


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
