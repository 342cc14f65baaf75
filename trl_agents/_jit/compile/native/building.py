"""Builds C++ into libraries in the cache, side by side, while Python goes on."""

import ctypes
import functools
import hashlib
import os
import platform
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch

from trl_agents._jit.compile import cache
from trl_agents._torch import locks

T = TypeVar("T")

_HERE = Path(__file__).parent
_FLAGS = (
    "-fwrapv",  # integers overflow as torch's do
    "-fno-tree-slp-vectorize",  # with it, GCC 12 takes the largest of some flags for the smallest
)
_SHIPPED: dict[str, Future[ctypes.PyDLL]] = {}


def library(identity: object, source: Callable[[], str], prelude: bool) -> Future[ctypes.PyDLL]:
    """`source` is asked for only if the cache lacks it. `prelude` puts `prelude.h` before it."""
    entry = entry_for(identity)
    file = entry.path / f"{entry.path.name}.so"
    with entry.locked():
        if loaded := _loaded(entry, file):
            (done := Future[ctypes.PyDLL]()).set_result(loaded)
            return done
    header, header_built = _prelude(entry.path.parent) if prelude else (None, None)
    builder, text = _builder(file.with_suffix(".cpp"), file.stem, header), source()

    def build() -> ctypes.PyDLL:
        if header_built:
            header_built.result()
        with entry.locked():
            if loaded := _loaded(entry, file):  # another process has built it meanwhile
                return loaded
            entry.empty()
            file.with_suffix(".cpp").write_text(text, "utf-8")
            builder.build()
            entry.seal([file])
            return ctypes.PyDLL(str(file))

    return _in_background(build)


def entry_for(identity: object) -> cache.Entry:
    """It is named after everything that the machine code depends on."""
    return cache.Entry(
        cache.cache_folder() / f"k{cache.hashed((identity, _own_code(), _machine()))}"
    )


def shipped(name: str) -> Future[ctypes.PyDLL]:
    """The library of one of the C++ files in this folder."""
    known = _SHIPPED.get(name)
    if known is None or (known.done() and known.exception()):  # Ctrl-C ends a compiler too
        _SHIPPED[name] = library(name, (_HERE / f"{name}.cpp").read_text, prelude=False)
    return _SHIPPED[name]


def _loaded(entry: cache.Entry, file: Path) -> ctypes.PyDLL | None:
    try:
        return ctypes.PyDLL(str(file)) if entry.is_intact() else None
    except OSError:  # a library that it links to has changed
        return None


def _prelude(folder: Path) -> tuple[Path, Future[None]]:
    """The header, which is compiled once: torch's take longer than most kernels."""
    text = (_HERE / "prelude.h").read_text()
    from torch._inductor.cpp_builder import get_compiler_version_info, get_cpp_compiler

    facts = (text, _FLAGS, _machine(), get_compiler_version_info(get_cpp_compiler()))
    entry = cache.Entry(folder / f"h{cache.hashed(facts)}")
    header = entry.path / "prelude.h"
    builder = _builder(header, header.name, None, precompiling=True)

    def build() -> None:
        with entry.locked():
            if not entry.is_intact():
                entry.empty()
                header.write_text(text)
                builder.build()
                entry.seal(entry.path.glob("prelude.h*"))

    return header, _in_background(build)


def _builder(source: Path, name: str, header: Path | None, precompiling: bool = False) -> Any:
    """With the compiler and the flags that Inductor would use."""
    from torch._inductor import config, cpp_builder, cpu_vec_isa

    # Trusting the processor's flags saves several trial builds.
    with locks.compiler(), config.patch({"cpp.vec_isa_ok": True}):
        flags = cpp_builder.CppTorchOptions(
            cpu_vec_isa.pick_vec_isa(), extra_flags=_FLAGS, precompiling=precompiling
        )
    flags.precompiled_header = str(header) if header else None
    return cpp_builder.CppBuilder(name, str(source), flags, str(source.parent))


def _in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread of its own, as a pool's would be lost in a fork."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@functools.cache
def _own_code() -> str:
    files = sorted(x for x in _HERE.parents[1].rglob("*") if x.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _machine() -> object:
    variables = [os.environ.get(name) for name in ("CXX", "ATEN_CPU_CAPABILITY")]
    capabilities = sorted(torch.cpu.get_capabilities().items())
    return torch.__version__, torch.__file__, capabilities, sys.version, platform.node(), variables
