"""Whose code something is, and which names that code uses."""

import dis
import enum
import functools
import itertools
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple, TypeVar

from trl_agents._python_state.imported_state import INSTALLED

T = TypeVar("T")

_LIBRARIES = {"torch", "torchrl", "tensordict", "numpy", "gymnasium", "typing_extensions"}
_LIBRARIES |= {"jax", "jaxlib", "flax", "gymnax"}
_STANDARD = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
_LOOKUPS = {"getattr", "setattr", "hasattr", "attrgetter", "methodcaller"}
_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "globals"}
_DOTS = ("LOAD_METHOD", "LOAD_ATTR")
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"

UNTRACED: list[object] = []
# Our packages whose objects only call what they are given. The others take parts with methods.
ONLY_CALLING = ["trl_agents._torch", "trl_agents._python_state"]


def untraced(part: T) -> T:
    """Marks a class of ours, or a method that users override, whose Python no trace runs."""
    UNTRACED.append(part)
    return part


def only_calls(package: str) -> None:
    """Marks a package of ours that uses no attribute of the user's objects, and only calls them."""
    ONLY_CALLING.append(package)


class Owner(enum.IntEnum):
    PYTHON = 0
    OURS = 1
    LIBRARY = 2
    USER = 3


class Names(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    reflects: bool  # it may use attributes that it doesn't name
    searched: frozenset[str]  # the globals in which it looks up a name that it computes
    imports: frozenset[str]
    keys: frozenset[object]  # the literals in `name[key]` and `name.get(key)`
    paths: frozenset[tuple[str, ...]]  # each global, with the attributes that follow it directly
    whole: frozenset[str]  # the names whose values it uses in any other way


@functools.cache
def owner_of(module: str | None) -> Owner:
    """Any package that we don't know counts as the user's."""
    package = _package(module)
    if package == "trl_agents":
        return Owner.OURS
    if package in _LIBRARIES:
        return Owner.LIBRARY
    file = _file(package)  # a file of the user's may have the name of a standard module
    is_standard = not file or (file.startswith(_STANDARD) and not file.startswith(INSTALLED))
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
    return package not in (_package(of), "__main__") and _file(package).startswith(INSTALLED)


@functools.lru_cache(maxsize=4_096)
def names_in(code: CodeType) -> Names:
    attributes, variables, strings, literals = set[str](), set[str](), set[str](), set[str]()
    searched, imports, keys, whole = set[str](), set[str](), set[object](), set[str]()
    paths, reflects = set[tuple[str, ...]](), False
    for part in nested(code):
        strings.update(x for x in part.co_consts if isinstance(x, str) and x.isidentifier())
        steps = [x for x in dis.get_instructions(part) if x.opname != "EXTENDED_ARG"]
        for k, step in enumerate(steps):
            name, last = step.argval, steps[k - 1]
            if step.opname == "IMPORT_NAME":
                imports.add("." * steps[k - 2].argval + name)
            elif step.opname == "MATCH_CLASS":
                literals.update(last.argval, ["__match_args__"] if step.arg else [])
            elif step.opname == "CONTAINS_OP" or (
                step.opname == "COMPARE_OP" and name in ("==", "!=")
            ):
                attributes.update(() if last.opname == "LOAD_CONST" else ["__eq__"])
            elif step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                variables.add(name)
                chain = itertools.takewhile(lambda x: x.opname in _DOTS, steps[k + 1 :])
                base = ["__mro__"] if last.argval == "super" else []  # all that `super` reads
                paths.add((name, *base, *(x.argval for x in chain)))
            elif step.opcode in dis.hasname:
                is_of_new_object = step.opname == "STORE_ATTR" and part.co_name == "__init__"
                is_of_torch = name == "grad" and last.argval in ("autograd", "func")
                attributes.update(() if is_of_new_object or is_of_torch else [name])
            if step.opcode not in (*dis.hasname, *dis.hasfree):
                continue
            if step.opname.startswith(("LOAD", "IMPORT")) and step.opname != "LOAD_CLOSURE":
                key = _literal_key(steps, k + 1)
                keys.add(key.argval) if key else whole.add(name)
            if name in _LOOKUPS:
                given = _arguments(steps[k + 1 :])
                names = given[1:2] if name.endswith("attr") else given
                if names and all(x.opname == "LOAD_CONST" for x in names):
                    literals.update(*(str(x.argval).split(".") for x in names))
                elif name.endswith("attr") and given and given[0].opname == "LOAD_GLOBAL":
                    searched.add(given[0].argval)
                else:
                    reflects = True
    reflects |= not _REFLECTION.isdisjoint(attributes | variables)
    literals |= strings if reflects or searched else set()
    variables |= strings if "globals" in variables else set()
    whole |= literals
    if code.co_filename.startswith(INSTALLED):
        # It looks things up in its own objects, and would have us watch everything.
        reflects, searched = False, set()
    return Names(
        frozenset(attributes | literals),
        frozenset(variables),
        reflects,
        frozenset(searched),
        frozenset(imports),
        frozenset(keys),
        frozenset(paths),
        frozenset(whole),
    )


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


def _literal_key(steps: Sequence[dis.Instruction], k: int) -> dis.Instruction | None:
    """The key, if the steps from `k` on only look that up."""
    if steps[k].opname == "LOAD_CONST":
        return steps[k] if steps[k + 1].opname == "BINARY_SUBSCR" else None
    is_get = steps[k].opname in _DOTS and steps[k].argval == "get"
    given = _arguments(steps[k + 1 :]) if is_get else []
    return given[0] if given and given[0].opname == "LOAD_CONST" else None


def _arguments(steps: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """The step that gives each argument of what was just loaded. Empty if that isn't plain."""
    stack: list[dis.Instruction] = []
    for step in steps:
        if step.opname == _CALL and step.arg == len(stack):
            return stack
        depth = len(stack) + dis.stack_effect(step.opcode, step.arg)
        if depth < 1 or step.opcode in dis.hasjrel:
            break
        if not (step.opname == "LOAD_ATTR" and stack and stack[-1].opname == "LOAD_GLOBAL"):
            stack = stack[: depth - 1]  # so `torch.nn` counts as `torch`
        stack += [step] * (depth - len(stack))
    return []


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of all that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _file(package: str) -> str:
    return getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
