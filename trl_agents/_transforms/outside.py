"""Functions whose results come from outside Python's objects, where no watch can follow."""

import builtins
import datetime
import importlib
import os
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
    *(datetime.datetime.now, datetime.datetime.today, datetime.date.today),
    *(os.urandom, uuid.uuid1, uuid.uuid4, secrets.randbelow, secrets.randbits, secrets.choice),
    *(open, input, os.stat, os.listdir, os.path.exists, os.path.isfile, importlib.import_module),
    *(np.load, np.loadtxt, np.genfromtxt, np.fromfile, torch.load),
)
METHODS = frozenset({"read_text", "read_bytes"})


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
