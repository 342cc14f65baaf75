"""The source of a running function, whose file may have been edited since it was imported."""

import ast
import copy
import functools
import linecache
import os
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from trl_agents._python_state.code_names import nested


def definition(code: CodeType) -> ast.AST | None:
    """Just its `def` or `lambda`. None if it was typed at a prompt, or has been edited since."""
    linecache.checkcache(code.co_filename)
    try:
        tree, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # in mid-edit
        return None
    if os.path.isfile(code.co_filename):  # and not a notebook's cell. Its lines may have moved.
        if (twin := compiled.get((code.co_qualname, bytecode(code)))) is None:
            return None
        code = twin
    spans = [x for x in code.co_positions() if None not in x and x[2:] != (0, 0)]
    found: ast.AST | None = None
    for node in ast.walk(tree):  # from the outside in
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found = node if first == code.co_firstlineno else found
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            is_it = node.lineno == code.co_firstlineno and all(_within(node.body, x) for x in spans)
            found = node if is_it else found
    return copy.deepcopy(found)


def assignments(function: FunctionType) -> Iterator[ast.Assign]:
    """Those to attributes or their items."""
    tree = definition(function.__code__)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Assign) and "." in ast.unparse(node.targets[0]):
            yield node


def bytecode(code: CodeType) -> str:
    """What it computes, in a form that differs between versions of Python."""

    def text(value: object) -> object:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return bytecode(value) if isinstance(value, CodeType) else value

    return str([code.co_code, code.co_names, code.co_varnames, *map(text, code.co_consts)])


def text_of(tree: ast.AST) -> str:
    """Without layout, docstrings and annotations, which are removed in place."""
    for node in ast.walk(tree):
        has_body = isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef)
        if has_body and ast.get_docstring(node):  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
        if isinstance(node, ast.arg | ast.FunctionDef):
            setattr(node, "annotation" if isinstance(node, ast.arg) else "returns", None)
    return ast.unparse(tree)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> tuple[ast.Module, dict[tuple[str, str], CodeType]]:
    with warnings.catch_warnings(action="ignore"):  # its import has given them
        tree = ast.parse(text)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        module = compile(tree, "", "exec", flags, dont_inherit=True)
    return tree, {(x.co_qualname, bytecode(x)): x for x in nested(module)}


def _within(node: ast.expr, span: tuple[int | None, ...]) -> bool:
    first, last, start, end = span
    begins, ends = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return begins <= (first, start) and (last, end) <= ends
