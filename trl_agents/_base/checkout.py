"""Running from a clone in which `trl_agents/losses` is no link, as Git makes it on Windows."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_LOSSES = _PACKAGE.parent / "losses" / "__init__.py"


def find_losses_without_the_link() -> None:
    if not (_PACKAGE / "losses").is_dir() and _LOSSES.is_file():
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        wanted = name == "trl_agents.losses"
        return importlib.util.spec_from_file_location(name, _LOSSES) if wanted else None
