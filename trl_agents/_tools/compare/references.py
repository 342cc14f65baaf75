"""A CSV file with the scores that count as 0 and as 1 on each task."""

import csv
import io
import math
import re
from pathlib import Path

from trl_agents._base.errors import InputError
from trl_agents._base.text import from_cell, read_text

Ranges = dict[str, tuple[float, float]]

_COLUMNS = (("env", "task", "game"), ("low", "min", "random"), ("high", "max", "expert", "human"))
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # where the comma is the decimal mark


def read_references(path: Path) -> Ranges:
    text = read_text(path)
    header = next((line for line in text.splitlines() if line.strip(" \t,;")), "")
    separator = max(",;\t", key=header.count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [x.strip() for x in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"Can't read {path}, line {reader.line_num}: {error}.") from error
    lines = {number: cells for number, cells in rows if any(cells)}
    names = [name.lower() for name in lines.pop(min(lines, default=0), [])]
    found = [[k for k, name in enumerate(names) if name in known] for known in _COLUMNS]
    if any(len(places) != 1 for places in found):
        raise InputError(f"The first line of {path} must name the columns env, low and high, once.")
    if not lines:
        raise InputError(f"{path} has no scores under its header.")
    ranges: Ranges = {}
    dotted = [x for cells in lines.values() for x in cells if re.fullmatch(r"[-+]?\d*\.\d+", x)]
    if separator == ";" and dotted and all(map(_THOUSANDS.fullmatch, dotted)):
        whole = dotted[0].replace(".", "")
        raise InputError(f"In {path}, {dotted[0]} is ambiguous. Write {whole} or {dotted[0]}0.")
    for number, cells in lines.items():
        where = f"In {path}, line {number}"
        if len(cells) <= max(found)[0] or any(cells[len(names) :]):
            raise InputError(f"{where} has {len(cells)} cells, not {len(names)}.")
        env, *ends = (from_cell(cells[place]) for (place,) in found)
        if not env:
            raise InputError(f"{where} names no task.")
        low, high = (_number(cell, where) for cell in ends)
        if high <= low:
            raise InputError(f"{where} has a high score of {high:g}, and a low one of {low:g}.")
        if ranges.setdefault(env, (low, high)) != (low, high):
            raise InputError(f"{where} gives {env} other scores than an earlier line.")
    return ranges


def _number(cell: str, where: str) -> float:
    try:
        if math.isfinite(number := float(cell)):
            return number
    except ValueError:
        pass
    raise InputError(f"{where} has {cell!r}, not a number such as -1234.5.")
