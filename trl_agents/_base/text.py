"""Reading text files, and passing text on so that nothing takes it for markup."""

import re
from collections.abc import Sequence
from pathlib import Path

import webencodings

from trl_agents._base.errors import InputError

_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # what a spreadsheet would compute, or that with guards


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or what its byte-order mark says. Every line ends with a line feed."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"Can't read {path}: save it as UTF-8 text.") from error
    return re.sub(r"\r\n?", "\n", text)


def as_cell(value: object) -> object:
    """For a CSV file. An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def printable(text: str) -> str:
    """With control characters spelt out, since a terminal would obey them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns, which are never cut to fit a terminal."""
    lines = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
