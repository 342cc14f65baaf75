"""Builds C++ into libraries in the cache, side by side, while Python goes on."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch

from trl_agents._jit.compile import cache
from trl_agents._torch import locks, private

T = TypeVar("T")

_HERE = Path(__file__).parent
_FLAGS = (
    *("-w", "-g0"),  # warnings and debugging data take time, and nobody reads them
    "-fwrapv",  # integers overflow as torch's do
    "-fno-tree-slp-vectorize",  # with it, GCC 12 takes the largest of some flags for the smallest
)
# The linker takes half a second to read torch's library. It is loaded already, so an empty one of
# the same name will do.
_LINKS_BY_NAME = sys.platform == "linux"
_EMPTY = ("-shared", "-nostdlib", "-Wl,-soname,libtorch_cpu.so", "-xc++", os.devnull)
_SHIPPED: dict[str, Future[ctypes.PyDLL]] = {}
_HEADERS: dict[Path, Future[None]] = {}  # checked once, as each takes 150 MB


def cached(identity: object) -> Future[ctypes.PyDLL] | None:
    with (entry := entry_for(identity)).locked():
        if not (loaded := _loaded(entry)):
            return None
    (done := Future[ctypes.PyDLL]()).set_result(loaded)
    return done


def library(
    identity: object, text: str, with_prelude: bool, flags: Sequence[str] = ()
) -> Future[ctypes.PyDLL]:
    file = _file(entry := entry_for(identity))
    header, header_built = _prelude() if with_prelude else (None, None)
    builder = _builder(file.with_suffix(".cpp"), file.stem, header, extra=flags)

    def build() -> ctypes.PyDLL:
        if header_built:
            header_built.result()
        with entry.locked():
            if loaded := _loaded(entry):  # another process has built it meanwhile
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
    if name not in _SHIPPED or _has_failed(_SHIPPED[name]):
        text = (_HERE / f"{name}.cpp").read_text()
        _SHIPPED[name] = cached(name) or library(name, text, with_prelude=False)
    return _SHIPPED[name]


def start_shared() -> None:
    """Start building what nearly every graph needs."""
    shipped("loops")
    shipped("small")
    _prelude()


def _file(entry: cache.Entry) -> Path:
    return entry.path / f"{entry.path.name}.so"


def _loaded(entry: cache.Entry) -> ctypes.PyDLL | None:
    try:
        return ctypes.PyDLL(str(_file(entry))) if entry.is_intact() else None
    except OSError:  # a library that it links to has changed
        return None


def _has_failed(work: Future[Any]) -> bool:
    return work.done() and work.exception() is not None  # Ctrl-C ends a compiler too


def _prelude() -> tuple[Path, Future[None]]:
    """The header, which is compiled once: torch's take longer than most kernels."""
    text = (_HERE / "prelude.h").read_text()

    compiler = private.cpp_builder.get_cpp_compiler()
    version = private.cpp_builder.get_compiler_version_info(compiler)
    installed = torch.__file__, os.path.getmtime(torch.__file__)  # clang checks those of headers
    facts = (text, _FLAGS, _LINKS_BY_NAME, _machine(), version, installed)
    entry = cache.Entry(cache.cache_folder() / f"h{cache.hashed(facts)}")
    header = entry.path / "prelude.h"
    if (known := _HEADERS.get(header)) and not _has_failed(known) and entry.path.exists():
        return header, known
    builder = _builder(header, header.name, None, precompiling=True)

    def build() -> None:
        with entry.locked():
            if not entry.is_intact():
                entry.empty()
                header.write_text(text)
                builder.build()
                if _LINKS_BY_NAME:
                    subprocess.run([compiler, *_EMPTY, "-o", f"{header}.so"], check=True)
                entry.seal(entry.path.glob("prelude.h*"))

    entry.path.mkdir(exist_ok=True)
    _HEADERS[header] = _in_background(build)
    return header, _HEADERS[header]


def _builder(
    source: Path,
    name: str,
    header: Path | None,
    precompiling: bool = False,
    extra: Sequence[str] = (),
) -> Any:
    """With the compiler and the flags that Inductor would use."""
    # Trusting the processor's flags saves several trial builds.
    with locks.compiler(), private.inductor_config.patch({"cpp.vec_isa_ok": True}):
        flags = private.cpp_builder.CppTorchOptions(
            private.pick_vec_isa(), extra_flags=_FLAGS, precompiling=precompiling
        )
    if not (header or precompiling):  # our own code, in which a * b + c may round once
        flags._passthrough_args += ["-ffp-contract=fast", shlex.quote(f"-I{_HERE}")]
    if header and _LINKS_BY_NAME:
        flags._passthrough_args += ["-Wl,--no-as-needed", shlex.quote(f"{header}.so")]
        flags._libraries = [x for x in flags._libraries if not x.startswith("torch")]
    flags._passthrough_args += map(shlex.quote, extra)
    flags.precompiled_header = str(header) if header else None
    builder = private.cpp_builder.CppBuilder(name, str(source), flags, str(source.parent))
    cache.keep_paths_whole(builder, source.parents[1])
    return builder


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
    """Its processor and libraries, so that a cluster's nodes can share a cache."""
    variables = [os.environ.get(name) for name in ("CXX", "ATEN_CPU_CAPABILITY")]
    processor = sorted(x for x in torch.cpu.get_capabilities().items() if "num_" not in x[0])
    libraries = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    return processor, libraries, variables, _LINKS_BY_NAME or torch.__file__
