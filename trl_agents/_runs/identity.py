"""Checksums of the user's code in an agent or an environment, which is part of what a run is.

They cover the functions, classes and constants that it reaches, without comments and layout.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterator

from trl_agents._agent.agent import Agent
from trl_agents._agent.recipe import Recipe
from trl_agents._envs.batch import EnvSource
from trl_agents._training.assembly import Source
from trl_agents._transforms.code_names import Owner, is_dependency, names_in, owner_of
from trl_agents._transforms.holders import contents

Code = dict[str, str]  # a checksum for each of "agent", "policy", "network" and "env" that has any

_ACTIVATIONS = "torch.nn.modules.activation"  # which no shape of a weight gives away
_CONSTANTS = (bool, int, float, str, bytes, types.NoneType)


def of_recipe(recipe: Recipe) -> Code:
    return {} if recipe.is_shipped else _checksum("agent", [recipe], recipe.__module__)


def of_agent(agent: Agent) -> Code:
    if origin := agent.traits.origin:
        given = [origin.values[name] for name in origin.recipe.schema.in_code]
        return of_recipe(origin.recipe) | _checksum("network", given)
    policy, rest = agent.parts()
    return _checksum("agent", [*policy, *rest]) | _checksum("policy", policy)


def of_source(source: Source) -> Code:
    return _checksum("env", source.parts) if isinstance(source, EnvSource) else {}


def _checksum(name: str, parts: list[object], package: str = "__main__") -> Code:
    """Installed code counts only if it is of this `package`."""
    texts, seen, waiting = list[str](), set[int](), list(parts)
    for part in waiting:  # which also keeps each alive
        if id(part) not in seen:
            seen.add(id(part))
            for found in _contents(part, package):
                (texts if isinstance(found, str) else waiting).append(found)  # type: ignore[arg-type]
    layers = [x.__name__ for x in parts if isinstance(x, type) and x.__module__ == _ACTIVATIONS]
    whole = "\n".join([*layers, *sorted(set(texts))])
    return {name: hashlib.sha256(whole.encode()).hexdigest()[:16]} if whole else {}


def _contents(part: object, package: str) -> Iterator[object]:
    """Its own text, and the parts that it leads to."""
    if isinstance(part, functools.partial):
        yield part.func
    elif isinstance(part, Recipe | types.MethodType | property | staticmethod | classmethod):
        yield from (getattr(part, x, None) for x in ("__wrapped__", "__func__", "fget"))
    elif not isinstance(part, type | types.FunctionType):
        yield type(part)
    elif owner_of(part.__module__) is not Owner.USER or is_dependency(part.__module__, package):
        return
    elif isinstance(part, type):
        yield from part.__bases__
        fields = getattr(part, "__dataclass_fields__", {})  # whose values a run stores anyway
        for name, value in vars(part).items():
            # What `dataclass` and `abc` add differs between versions of Python.
            is_added = name.startswith("_abc") or (
                name.endswith("__") and (fields or not callable(value))
            )
            if name not in fields and (not is_added or name in ("__post_init__", "__call__")):
                yield from _named(f"{part.__name__}.{name}", value)
    else:
        yield _source(part)
        names = names_in(part.__code__)
        for first, *rest in sorted(names.paths):
            value = part.__globals__.get(first, print)
            for name in rest:
                value = vars(value).get(name) if type(value) is types.ModuleType else value
            yield from _named(".".join([first, *rest]), value)
        cells = (contents(cell).get("cell_contents") for cell in part.__closure__ or ())
        yield from (x for x in cells if isinstance(x, type | types.FunctionType))


def _named(name: str, value: object) -> Iterator[object]:
    items = value if isinstance(value, tuple) else [value]
    if all(type(x) in _CONSTANTS for x in items):
        yield f"{name} = {value!r}"
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        yield from (f"{name} = {value.__name__}", value)
    elif not isinstance(value, str):
        yield value


def _source(function: types.FunctionType) -> str:
    try:
        text = textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:  # it was typed at a prompt
        code = function.__code__
        return str([code.co_names, [x for x in code.co_consts if type(x) in _CONSTANTS]])
    try:
        tree = ast.parse(text)
    except SyntaxError:  # a lambda, amid other code
        return "".join(text.split())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return "".join(ast.unparse(tree).split())
