"""Whose code something is, and which names that code uses."""

import dis
import enum
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_LIBRARIES = {"torch", "torchrl", "tensordict", "numpy", "gymnasium", "typing_extensions"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_STANDARD = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
_REFLECTION = {"getattr", "setattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "globals"}

UNTRACED: list[object] = []


def untraced(part: T) -> T:
    """Marks a class of ours, or a method that users override, whose Python no trace runs."""
    UNTRACED.append(part)
    return part


class Owner(enum.IntEnum):
    PYTHON = 0
    OURS = 1
    LIBRARY = 2
    USER = 3


class Names(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    reflects: bool  # it may use attributes that it doesn't name


@functools.cache
def owner_of(module: str | None) -> Owner:
    """Any package that we don't know counts as the user's."""
    package = _package(module)
    if package == "trl_agents":
        return Owner.OURS
    if package in _LIBRARIES:
        return Owner.LIBRARY
    file = _file(package)  # a file of the user's may have the name of a standard module
    is_standard = not file or (file.startswith(_STANDARD) and not file.startswith(_INSTALLED))
    return Owner.PYTHON if package in sys.stdlib_module_names and is_standard else Owner.USER


def owner_of_class(kind: type) -> Owner:
    """One that `type` or `make_dataclass` has made claims a standard module, which lacks it."""
    module = kind.__module__
    is_made = (
        module in ("abc", "types") and vars(sys.modules[module]).get(kind.__name__) is not kind
    )
    return Owner.USER if is_made else owner_of(module)


def is_dependency(module: str | None, of: str | None) -> bool:
    """Whether `module` is in another package, which pip has installed."""
    package = _package(module)
    return package not in (_package(of), "__main__") and _file(package).startswith(_INSTALLED)


@functools.lru_cache(maxsize=4_096)
def names_in(code: CodeType) -> Names:
    attributes, variables, strings = set[str](), set[str](), set[str]()
    for part in _nested(code):
        strings.update(x for x in part.co_consts if isinstance(x, str) and x.isidentifier())
        for step in dis.get_instructions(part):
            if step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                variables.add(step.argval)
            elif step.opcode in dis.hasname:
                is_of_new_object = step.opname == "STORE_ATTR" and part.co_name == "__init__"
                attributes.update(() if is_of_new_object else [step.argval])
    reflects = not _REFLECTION.isdisjoint(attributes | variables)
    if reflects:
        attributes |= strings
        variables |= strings if "globals" in variables else set()
    # An installed package looks things up in its own objects, and would have us watch everything.
    reflects &= not code.co_filename.startswith(_INSTALLED)
    return Names(frozenset(attributes), frozenset(variables), reflects)


@functools.lru_cache(maxsize=1_024)
def inherited_names(kind: type) -> frozenset[str]:
    """The attributes that the bases of `kind` in the libraries, or in this one, define or use."""
    found, left_out = set[str](), set[str]()
    for base in kind.__mro__:
        if owner_of_class(base) in (Owner.OURS, Owner.LIBRARY):
            found.update(vars(base), vars(base).get("__annotations__", ()))
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                if isinstance(function, FunctionType):
                    found.update(function.__code__.co_names)
                    left_out.update([name] if function in UNTRACED else ())
    return frozenset(name for name in found - left_out if not name.startswith("__"))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _file(package: str) -> str:
    return getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
