"""Names of the form module:object, by which files and flags refer to recipes and wrappers."""

import importlib
import importlib.util
import linecache
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from trl_agents._base.errors import InputError, location, suggestion, summary

RECIPES = "trl_agents.recipes"
SHIPPED_RECIPES = tuple(
    module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "recipes")])
)


def agent_name(given: object) -> str:
    """A shipped agent's name, or a recipe's module:function. Nothing is imported."""
    name = str(given).strip()
    if ":" in name:
        return name
    if name.lower() not in SHIPPED_RECIPES:
        raise InputError(
            f"Unknown agent '{given}'. {suggestion(name.lower(), SHIPPED_RECIPES)} "
            "A recipe of your own is named as module:function."
        )
    return name.lower()


def name_of(thing: Callable[..., object]) -> str:
    """The name under which `imported` finds a function or class, if it is a module's own."""
    module = _script_name() if thing.__module__ == "__main__" else thing.__module__
    return f"{module}:{thing.__qualname__}"


def imported(name: str, noun: str) -> object:
    """What module:object stands for. It is only looked up: the caller checks what it is."""
    module_name, _, attribute = name.rpartition(":")
    if re.search(r"[/\\]|\.py$", module_name):
        raise InputError(
            f"The {noun} '{name}' is named by its file. Name its module, as for `import`: "
            f"{Path(module_name).stem}:{attribute}, from the folder that holds it."
        )
    parts = module_name.split(".")
    if not all(word.isidentifier() for word in [*parts, attribute]):
        raise InputError(
            f"Can't import the {noun} '{name}': it must be module:name, of something at the top "
            "level of a module."
        )
    if module_name in ("__main__", _script_name()):
        module = sys.modules["__main__"]
    elif "__main__" in parts or parts[0] in sys.stdlib_module_names:  # importing some runs them
        raise InputError(f"Can't take the {noun} '{name}' from a program, or from Python itself.")
    else:
        try:
            module = importlib.import_module(module_name)
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and error.name
            if missing and f"{module_name}.".startswith(f"{missing}."):
                raise InputError(
                    f"Can't find the {noun} '{name}': there is no module {missing}. Install it, "
                    "or run this from the folder that holds it."
                ) from error
            raise InputError(
                f"Can't import the {noun} '{name}': {summary(error)}, at {location(error)}."
            ) from error
    if not hasattr(module, attribute):
        known = [word for word in dir(module) if not word.startswith("_")]
        raise InputError(
            f"Can't find the {noun} '{name}': {module_name} has no '{attribute}'. "
            f"{suggestion(attribute, known)}"
        )
    return getattr(module, attribute)


def refuse_code_inside(folder: Path, name: str, noun: str) -> None:
    """A name in a run folder may lead to an import. It must not be of code that came with it."""
    module, colon, _ = name.partition(":")
    parts = module.split(".") if colon else []
    # Finding a module imports its package, so the packages are checked first.
    for count in range(1, len(parts) + 1):
        try:
            spec = importlib.util.find_spec(".".join(parts[:count]))
        except Exception:
            return  # the import fails in the same way, and says why
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        for place in map(Path, filter(None, places)):
            if place.exists() and place.resolve().is_relative_to(folder.resolve()):
                raise InputError(
                    f"The {noun}'s module, {place}, is inside the run folder, and nothing there "
                    "is ever imported. Move it out, or install it."
                )
        if not (spec and spec.submodule_search_locations):
            return


def has_main_guard(script: ModuleType) -> bool:
    lines = linecache.getlines(getattr(script, "__file__", None) or "")  # a notebook has none
    return any(re.match(r"if\b.*(?<![.\w])__name__\b", line) for line in lines)


def _script_name() -> str:
    """The running script's name as a module, if importing it wouldn't run it again."""
    script = sys.modules["__main__"]
    if not has_main_guard(script):
        return "__main__"
    name = script.__spec__.name if script.__spec__ else Path(str(script.__file__)).stem
    return name if name.replace(".", "_").isidentifier() else "__main__"
