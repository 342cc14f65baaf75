"""The releases of torch that are tested, and how an error mentions another."""

import contextlib
import sys
from collections.abc import Iterator

from trl_agents._base.errors import InputError, summary

OLDEST, NEWEST = (2, 11), (2, 16)


class MovedNameError(InputError):
    """This torch lacks a private name."""


def moved_name(error: Exception) -> MovedNameError:
    return MovedNameError(f"A part of torch has moved ({summary(error)}). {_both()}")


def if_untested() -> str:
    """A space and a sentence to end a message with, or nothing."""
    if "torch" not in sys.modules:
        return ""
    release = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    return "" if OLDEST <= release <= NEWEST else f" {_both()}"


@contextlib.contextmanager
def naming_untested_torch() -> Iterator[None]:
    """In a note under the traceback of any error."""
    try:
        yield
    except Exception as error:
        note = if_untested().strip()
        if note not in "".join([str(error), *getattr(error, "__notes__", ())]):
            error.add_note(note)
        raise


def _both() -> str:
    tested = " to ".join(".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return (
        f"This is torch {sys.modules['torch'].__version__}, and trl-agents is tested on {tested}."
    )
