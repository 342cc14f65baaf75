"""The errors and warnings that are addressed to the user. Imports nothing heavy."""

import difflib
import importlib
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Something the user gave us can't be used. The message names the cause."""


class RunError(RuntimeError):
    """A run couldn't go on. Its last good checkpoint is untouched.

    After a NaN or an infinity, it has the arguments of the call that gave it. They are None where
    that call wasn't found, or takes no such argument.

    Attributes:
        state: One member's, for `agent.update(state, batch, key)`. Or one pure environment's, for
            `env.step(state, action, key)`.
        batch: That of the update.
        action: That of the environment's step.
        key: That of the update, or of the environment's step or reset.
        hyper: The environment's numbers at the time, to assign to `env.hyper`.
    """

    state: Any = None
    batch: Any = None
    action: Any = None
    key: Any = None
    hyper: Any = None


class Notice(UserWarning):
    """The work goes on, but not quite as it was asked for."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def install_advice(extra: str) -> str:
    return f'In your clone of trl-agents, run: pip install ".[{extra}]"'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}. {install_advice(extra)}") from error


def summary(error: BaseException) -> str:
    """An exception's type and first line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def location(error: BaseException) -> str:
    """The innermost line of the user's own code that `error` passed through."""
    return innermost(traceback.extract_tb(error.__traceback__))


def innermost(frames: Sequence[traceback.FrameSummary]) -> str:
    """The last line of the user's own code or, if there is none, the last outside torch."""
    paths = sysconfig.get_paths()
    ours = str(Path(__file__).parents[1])
    libraries = (paths["stdlib"], paths["purelib"], paths["platlib"], ours, "<")
    of_user = [frame for frame in frames if not frame.filename.startswith(libraries)]
    outside_torch = [
        frame
        for frame in frames
        if "torch" not in Path(frame.filename).parts and not frame.filename.startswith(ours)
    ]
    frame = (of_user or outside_torch or frames)[-1]
    return f"{frame.filename}:{frame.lineno} ({frame.line})"
