"""What imported modules hold. A program may change that, and a clean process would lack it."""

import gc
import hashlib
import io
import os
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from gymnasium import Space

Digests = dict[str, dict[str, bytes]]  # by module, then by a global's or a class attribute's name

# The script's parts are pickled by value, and these libraries change as they are used.
_LIBRARIES = ("trl_agents", "torch", "torchrl", "tensordict", *sys.stdlib_module_names)
_LEFT_OUT = {"__main__", "__mp_main__", *_LIBRARIES}
INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib")))
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_CODE = ".__code__"
_UNPICKLED = (types.ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))


def users_modules() -> list[str]:
    files = {n: getattr(x, "__dict__", {}).get("__file__") for n, x in list(sys.modules.items())}
    files = {n: x for n, x in files.items() if isinstance(x, str) and not x.startswith(INSTALLED)}
    elsewhere = {x for folder in sys.path if folder not in INSTALLED for x in _installed_in(folder)}
    return [name for name, file in files.items() if file not in elsewhere]


def _installed_in(folder: str) -> Iterator[str]:
    """The files that pip has put there, as with `--user` or `--target`."""
    for record in Path(folder).absolute().glob("*.dist-info/RECORD"):
        for line in record.read_text("utf-8", "replace").splitlines():
            yield os.path.normpath(f"{record.parent.parent}/{line.partition(',')[0]}")


def digests(modules: Iterable[str]) -> Digests:
    found = {x: sys.modules.get(x) for x in modules if x.partition(".")[0] not in _LEFT_OUT}
    return {name: dict(_entries(x, name)) for name, x in found.items() if x is not None}


def first_difference(theirs: Digests) -> str | None:
    """From what another process holds, among the modules that both have."""
    for module, ours in digests(theirs).items():
        for name in sorted(ours.keys() | theirs[module].keys()):
            pair = ours.get(name), theirs[module].get(name)
            if pair[0] != pair[1] and (all(pair) or not name.endswith(_CODE)):
                return name
    return None


def _entries(holder: object, label: str) -> Iterator[tuple[str, bytes]]:
    for name, value in list(vars(holder).items()):
        is_note = name.startswith("__") and not callable(value)  # of Python's, such as `__spec__`
        if is_note or not name.isidentifier():
            continue
        if isinstance(value, types.ModuleType) and value.__name__ == f"{label}.{name}":
            continue  # a package has those of its modules that happen to be imported
        if name == "metadata" and isinstance(value, dict):  # Gymnasium 1.3's vectors write into it
            value = {key: x for key, x in value.items() if key != "autoreset_mode"}
        yield (place := f"{label}.{name}"), _digest(value)
        # Its file may have been edited since. A loader such as pytest's rewrites it in one process.
        if (
            isinstance(value, types.FunctionType)
            and type(value.__globals__.get("__loader__")) is SourceFileLoader
        ):
            yield place + _CODE, _digest(value.__code__)
        if isinstance(value, type) and f"{value.__module__}.{value.__qualname__}" == place:
            yield from _entries(value, place)


def _digest(value: object, within: tuple[object, ...] = ()) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), within)
    pickler.fast = True  # which objects are one differs from process to process
    try:
        pickler.dump(value)
    except Exception:
        return type(value).__qualname__.encode()
    return hashlib.sha256(file.getbuffer()).digest()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, within: tuple[object, ...]) -> None:
        super().__init__(file)
        self._within = within  # the functions whose closures led here

    def persistent_id(self, value: object) -> object:
        """For what is pickled with an address, in the order of its hashes, or with a generator."""
        if isinstance(value, (Space, *GENERATORS)):  # without a seed, unlike in each process
            return repr(value) if isinstance(value, Space) else "a generator"
        if isinstance(value, set | frozenset):
            return sorted(map(_digest, value))
        if isinstance(value, torch.Tensor):
            return value.detach().cpu().double().numpy().tobytes()
        if isinstance(value, _UNPICKLED):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, type):  # a local one is pickled as a cycle, which has no end here
            return value.__module__, value.__qualname__
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, list(map(_digest, value.co_consts))
        if isinstance(value, types.FunctionType):
            place = value.__module__, value.__qualname__, value.__code__.co_firstlineno
            return place, self._held_by(value)
        return None

    def _held_by(self, function: types.FunctionType) -> bytes | None:
        if function in self._within or str(function.__module__).partition(".")[0] in _LIBRARIES:
            return None
        cells = [gc.get_referents(cell) for cell in function.__closure__ or ()]
        held = (cells, function.__defaults__, function.__kwdefaults__)
        return _digest(held, (*self._within, function))
