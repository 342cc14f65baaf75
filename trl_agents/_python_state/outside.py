"""Functions whose results come from outside Python's objects, where no watch can follow."""

import builtins
import datetime
import glob
import importlib
import io
import os
import pathlib
import secrets
import time
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_FUNCTIONS = (
    *(getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")),
    *(time.localtime, time.gmtime, time.strftime, time.ctime, getattr(time, "clock_gettime", None)),
    *(
        datetime.datetime.utcnow,
        datetime.datetime.now,
        datetime.datetime.today,
        datetime.date.today,
    ),
    *(os.urandom, uuid.uuid1, uuid.uuid4, secrets.randbelow, secrets.randbits, secrets.choice),
    *(open, input, os.stat, os.listdir, os.path.exists, os.path.isfile, importlib.import_module),
    *(os.scandir, os.walk, os.path.getmtime, os.path.getsize, os.path.isdir, glob.glob, glob.iglob),
    *(np.load, np.loadtxt, np.genfromtxt, np.fromfile, torch.load),
)
METHODS = frozenset({"read_text", "read_bytes"})
# These names have other uses, so they only count in code that can reach a path or a file.
FILE_METHODS = frozenset(
    {"open", "exists", "is_file", "is_dir", "stat", "glob", "rglob", "iterdir"}
    | {"read", "readline", "readlines"}
)


def is_file(value: object) -> bool:
    return value is pathlib.Path or issubclass(type(value), pathlib.Path | io.IOBase)


def reads_outside(value: object) -> bool:
    return isinstance(value, types.FunctionType | types.BuiltinFunctionType) and value in _FUNCTIONS


def named(paths: Iterable[tuple[str, ...]], namespace: Mapping[str, object]) -> Iterator[str]:
    """Those of these dotted names that stand for such a function."""
    for first, *rest in sorted(paths):
        value = namespace.get(first, vars(builtins).get(first))
        for name in rest:
            if type(value) is types.ModuleType:
                value = vars(value).get(name)
            elif type(value) is type:
                value = getattr(value, name, None)
        if reads_outside(value):
            yield ".".join([first, *rest])


def among(holders: Iterable[object], names: frozenset[str], depth: int = 1) -> Iterator[str]:
    """Such functions that these names lead to, from those of `holders` that are modules."""
    for holder in holders:
        if type(holder) is types.ModuleType or holder is datetime.datetime:
            found = {x: getattr(holder, x) for x in sorted(names & {*vars(holder)})}
            yield from (f"{holder.__name__}.{k}" for k, x in found.items() if reads_outside(x))
            yield from among(found.values(), names, depth - 1) if depth else ()
