"""`metrics.csv`, which may have been through a spreadsheet since it was written."""

import csv
import io
import itertools
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_agents._base.errors import InputError, notify
from trl_agents._base.text import as_cell, from_cell, read_text
from trl_agents._store.files import replacing, writing

Row = dict[str, Any]

_COUNTS = ("step", "member", "seed", "episodes", "updates")
_KEEP_BYTES = "surrogateescape"  # a note in another encoding is written back as it was


@dataclass(frozen=True)
class Metrics:
    """The file's cells as text: only its reader knows which columns must hold numbers."""

    path: Path
    columns: list[str]
    lines: dict[int, dict[str, str]]  # by their numbers

    @classmethod
    def read(cls, path: Path) -> "Metrics":
        text = read_text(path, _KEEP_BYTES) if path.exists() else ""
        header = text.lstrip().partition("\n")[0]
        try:
            separator = csv.Sniffer().sniff(header, ",;\t").delimiter if header else ","
        except csv.Error as error:
            raise _unreadable(path, "its first line must name the columns") from error
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise _unreadable(path, f"line {reader.line_num}: {error}") from error
        lines = {number: cells for number, cells in numbered if "".join(cells).strip()}
        if not lines:
            return cls(path, [], {})
        names = _names(path, lines.pop(min(lines)))
        # Columns that were added after ours may be left unfilled.
        width = 1 + max(k for k, name in enumerate(names) if name in (*_COUNTS, "seconds"))
        width = width if "seconds" in names else len(names)
        if not text.endswith("\n") and len(lines.get(reader.line_num, names)) < width:
            del lines[reader.line_num]  # a killed run was writing it
        for number, cells in lines.items():
            if len(cells) < width or "".join(cells[len(names) :]).strip():
                raise _unreadable(path, f"line {number} has {len(cells)} cells, not {len(names)}")
        filled = {k for cells in lines.values() for k, cell in enumerate(cells) if cell.strip()}
        kept = {k: name for k, name in enumerate(names) if name or k in filled}
        columns = list(kept.values())
        for name in (name for name in columns if columns.count(name) > 1):
            raise _unreadable(path, f"two columns are named '{name}'")
        named = {
            number: {name: cells[k] if k < len(cells) else "" for k, name in kept.items()}
            for number, cells in lines.items()
        }
        return cls(path, columns, named)

    def rows(self, numbers: Collection[str], needed: Collection[str] = ()) -> list[Row]:
        """In the order in which they were logged. An empty cell is None.

        Args:
            numbers: The columns that hold numbers. Any other stays text.
            needed: More such columns, which must have a value in every row.
        """
        needed = {"step", *needed}
        for name in sorted(needed - set(self.columns)) if self.lines else ():
            raise _unreadable(self.path, f"it has no column '{name}'")
        numeric, rows = {*numbers, *needed}, {}
        for line, cells in self.lines.items():
            row = {
                name: self._number(line, name, cell, name in needed)
                if name in numeric
                else cell or None
                for name, cell in cells.items()
            }
            place = (row["step"], (row.get("member") or 0) if "member" in numeric else line)
            if place in rows:
                raise _unreadable(self.path, f"line {line} repeats a member's step {row['step']}")
            rows[place] = row
        return [rows[place] for place in sorted(rows)]

    def as_rows_of(self, columns: list[str], members: list[Row], logged: list[str]) -> list[Row]:
        """Of a run with these `columns` and `members`, followed by those that the user added.

        Args:
            logged: The columns that the run had when it wrote the file.
        """
        rows = self.rows(columns, needed=["member"] * (len(members) > 1))
        known = {k: {"member": k, **labels} for k, labels in enumerate(members)}
        lacking = ", ".join(name for name in logged if name not in (*self.columns, *known[0]))
        if rows and lacking:
            notify(f"{self.path} lacks {lacking}, which its earlier rows will go without.")
        blank = dict.fromkeys(columns)
        return [blank | known.get(row.get("member") or 0, {}) | row for row in rows]

    def keep_what_was_added(self, columns: list[str], last_kept: int) -> None:
        """Later rows are logged anew, and nothing would bring back the user's cells in them."""
        later = [row for row in self.rows(()) if row["step"] > last_kept]
        added = [name for name in self.columns if name not in columns]
        if noted := ", ".join(f"'{name}'" for name in added if any(row[name] for row in later)):
            names = (self.path.with_name(f"metrics-{k}.csv") for k in itertools.count(1))
            copy = next(path for path in names if not path.exists())
            with replacing(copy) as partial:
                shutil.copyfile(self.path, partial)
            notify(
                f"The rows after step {last_kept:,} are logged anew, without your {noted}. The "
                f"file as it was is kept as {copy}."
            )

    def _number(self, line: int, name: str, cell: str, needed: bool) -> float | None:
        cell = cell.strip()
        if not (cell or needed):
            return None
        try:
            number = int(cell) if cell.removeprefix("-").isdigit() else float(cell)
            if name in _COUNTS and number != int(number):
                raise ValueError
        except (ValueError, OverflowError):
            wanted = "a whole number" if name in _COUNTS else "a number such as 12.5"
            problem = f"line {line} has {cell!r} for {name}, not {wanted}"
            raise _unreadable(self.path, problem) from None
        return int(number) if name in _COUNTS else number


def write_metrics(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    with replacing(path) as partial:
        _write(partial, "w", [list(map(as_cell, columns)), *_cells(columns, rows)])


def append_metrics(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    with writing(path):
        _write(path, "a", _cells(columns, rows))


def _cells(columns: Sequence[str], rows: Sequence[Row]) -> list[list[object]]:
    return [[row.get(name) for name in columns] for row in rows]


def _write(path: Path, mode: str, lines: list[list[object]]) -> None:
    with path.open(mode, newline="", encoding="utf-8", errors=_KEEP_BYTES) as file:
        csv.writer(file, lineterminator="\n").writerows(lines)


def _names(path: Path, header: list[str]) -> list[str]:
    names = [from_cell(cell.strip()) for cell in header]
    names = names if "step" in names else [name.lower() for name in names]
    if "step" not in names:
        raise _unreadable(path, "its first line must name the columns, and has no 'step'")
    return names


def _unreadable(path: Path, problem: str) -> InputError:
    return InputError(f"Can't read {path}: {problem}. Mend it, or move it away.")
