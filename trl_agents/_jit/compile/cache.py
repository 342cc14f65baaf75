"""Where machine code is kept: in a folder that nobody else can write to, with checksums."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shlex
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import torch
from filelock import FileLock

from trl_agents._base.errors import notify
from trl_agents._torch import private
from trl_agents._torch.generators import SEEDING
from trl_agents._torch.patches import Function, Patches

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

INDUCTOR = Patches()  # for our own calls of it. The value is its cache.


@dataclass(frozen=True)
class Entry:
    """A folder for one graph. Loading a library that was cut short would kill the process."""

    path: Path

    def locked(self) -> FileLock:
        self.path.mkdir(exist_ok=True)
        return FileLock(self.path / "lock")

    def is_intact(self) -> bool:
        try:
            sealed = json.loads((self.path / "sha256.json").read_bytes())
            return bool(sealed) and sealed == self._checksums(self.path / name for name in sealed)
        except (OSError, ValueError, TypeError):
            return False

    def seal(self, files: Iterable[Path]) -> None:
        kept = (path for path in files if path.is_file() and path.suffix != ".lock")
        (self.path / "sha256.json").write_text(json.dumps(self._checksums(kept)))

    def empty(self) -> None:
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()

    def _checksums(self, files: Iterable[Path]) -> dict[str, str]:
        return {
            str(path.relative_to(self.path)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in files
        }


def hashed(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]


def cache_folder() -> Path:
    """The first private one among that which the user chose, their own, and a temporary one."""
    refused = []
    for path, wanted in _candidates():
        if not (problem := _made_private(path)):
            break
        refused += [f"{path} {problem}"] if wanted or os.path.lexists(path) else []
    else:
        path = _for_this_process()
        refused = refused or ["No folder for it can be made"]
    if refused:
        notify(
            f"Keeping compiled code in {path}. {'. '.join(refused)}. Remove what is in the way, "
            f"or set {_VARIABLE} to a folder of your own."
        )
    return path


@contextlib.contextmanager
def for_inductor(path: Path) -> Iterator[None]:
    """Make `path` Inductor's cache, in this thread."""
    _redirect_inductor()
    path.mkdir(exist_ok=True)
    # Precompiled headers, and what worker processes build, would go to its usual folders.
    is_shared = any(_made_private(Path(usual)) for usual in (private.HEADER_DIR, _chosen()))
    cautious = {"cpp_cache_precompile_headers": False, "compile_threads": 1} if is_shared else {}
    private.clear_caches()  # they hold paths
    try:
        # It also rewinds torch's generator, which would repeat another thread's draws.
        with (
            INDUCTOR.applied(str(path)),
            private.inductor_config.patch(cautious),
            SEEDING.applied(torch.Generator()),
        ):
            yield
    finally:
        private.clear_caches()


def keep_paths_whole(builder: Any, cache: Path) -> None:
    """Inductor joins a compiler's arguments, quotes only some, and splits them at spaces."""
    installed = Path(torch.__file__).parent, sys.prefix, sys.base_prefix
    folders = cache, tempfile.gettempdir(), *installed  # Inductor's headers are in the second
    paths = sorted((Path(x).as_posix() for x in folders), key=len, reverse=True)
    marks = {path: f"\0{k}\0" for k, path in enumerate(paths) if shlex.quote(path) != path}
    line = builder.get_command_line()
    for path, mark in marks.items():
        line = line.replace(path, mark)
    words = shlex.split(line)
    for path, mark in marks.items():
        words = [word.replace(mark, path) for word in words]
    builder.get_command_line = functools.partial(shlex.join, words)


@functools.cache
def _redirect_inductor() -> None:
    """In each module that has imported `cache_dir`. Later ones import our wrapper."""
    stock = private.cache_dir
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("cache_dir") is stock:
            INDUCTOR.replace(module, "cache_dir", lambda _: INDUCTOR.value)

    def made(init: Function, builder: Any, *args: object, **kwargs: object) -> None:
        init(builder, *args, **kwargs)
        keep_paths_whole(builder, Path(INDUCTOR.value))

    INDUCTOR.replace(private.cpp_builder.CppBuilder, "__init__", made)


def _chosen() -> str:
    return os.path.abspath(os.environ.get(_VARIABLE) or private.default_cache_dir())


def _candidates() -> Iterator[tuple[Path, bool]]:
    """Each with whether the user asked for it."""
    # Torch sets the variable to its default when it is imported.
    if (chosen := _chosen()) != os.path.abspath(private.default_cache_dir()):
        yield Path(chosen, "trl_agents"), True
    try:
        own = platformdirs.user_cache_path("trl-agents", appauthor=False)
    except (RuntimeError, KeyError):  # a user without a home
        own = Path()
    if own.is_absolute():
        yield own, False
    if hasattr(os, "geteuid"):
        yield Path(tempfile.gettempdir(), f"trl-agents-{os.geteuid()}"), False


def _made_private(path: Path) -> str | None:
    """Make the folder if it isn't there. Gives the reason why it can't be used, if there is one."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        link, inner, outer = path.lstat(), path.stat(), path.parent.stat()
    except OSError as error:
        return f"can't be made ({error.strerror})"
    if hasattr(os, "geteuid"):  # Windows has no such modes, and its users' folders are private
        if {link.st_uid, inner.st_uid} != {os.geteuid()} or outer.st_uid not in (0, os.geteuid()):
            return "belongs to another user, or lies in a folder that does"
        replaceable = outer.st_mode & stat.S_IWOTH and not outer.st_mode & stat.S_ISVTX
        if replaceable or inner.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return "can be written to or replaced by other users"
    return None if os.access(path, os.W_OK) else "can't be written to"


@functools.cache
def _for_this_process() -> Path:
    path = tempfile.mkdtemp(prefix="trl-agents-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
