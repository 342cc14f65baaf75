"""A jaxpr as a list of torch's operations, which runs and is traced without JAX."""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_agents._base.errors import InputError, summary
from trl_agents._envs.jax.primitives import DTYPES, IGNORED, RULES, TYPED_RULES, Type, select
from trl_agents._jit import repeat, unkeyed_scan, using_backend

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_CALLS |= {"jit": "jaxpr", "remat2": "jaxpr", "custom_vmap_call": "call"}
_COPIES = ("copy", "stop_gradient", "convert_element_type", "reshape", "optimization_barrier")
# Primitives that only move numbers, and how many of their arguments hold those. None: all.
_MOVES = dict.fromkeys(("slice", "squeeze", "reshape", "broadcast_in_dim", "concatenate", "stack"))
_MOVES |= {"unstack": None, "dynamic_slice": 1, "scatter": 2}
_SMALL = 256
_UNROLLED = 200  # operations of a scan in all. Each loop costs the C++ compiler a second or two.
_ROUNDS = 16


class Slot(NamedTuple):
    """A value that is known only when the graph runs: one of the results of a step."""

    step: int
    position: int


class Step(NamedTuple):
    name: str
    arguments: list[Any]
    results: list[Type]
    params: dict[str, Any]
    where: str = ""


class Graph:
    """Calls are inlined, repeated and dead work is dropped, and JAX works out the constants."""

    def __init__(self, jaxpr: Any) -> None:
        self._steps = [Step("input", [], [type_of(x) for x in jaxpr.in_avals], {})]
        self._seen: dict[Hashable, int] = {}
        self._origins: dict[Slot, list[int]] = {}
        inputs = [Slot(0, k) for k in range(len(jaxpr.in_avals))]
        self._results = list(map(self._slot, self._inlined(jaxpr, inputs)))
        needed = {slot.step for slot in self._results}
        for k, step in reversed(list(enumerate(self._steps))):
            needed.update(x.step for x in step.arguments if k in needed and isinstance(x, Slot))
        steps = [(k, self._steps[k]) for k in sorted(needed - {0})]
        self.calls = [(k, self._rule(step), step.arguments, step.results) for k, step in steps]
        self.work = sum(math.prod(x.shape) for _, step in steps for x in step.results)  # roughly
        del self._steps, self._seen, self._origins

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[int, Sequence[Tensor]] = {0: inputs}
        with using_backend("eager"):  # outside a trace, each loop would be traced at each call
            for k, rule, arguments, types in self.calls:
                found = rule(*(x if isinstance(x, int) else values[x[0]][x[1]] for x in arguments))
                values[k] = list(map(Type.holding, types, _several(found)))
        return [values[step][position] for step, position in self._results]

    def _inlined(self, closed: Any, inputs: Sequence[Any], where: str = "") -> list[Any]:
        from jax.extend.source_info_util import summarize

        jaxpr = getattr(closed, "jaxpr", closed)
        given = [*getattr(closed, "consts", ()), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> Any:
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            line = summarize(equation.source_info) or where  # JAX's own functions have none
            results = self._equation(equation, list(map(read, equation.invars)), line)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, given: list[Any], where: str) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._inlined(params[_CALLS[name]], given, where)
        if equation.effects and name != "cond":
            list(map(_plain, params.values()))  # the body of a loop names the cause
            raise _refusal(Step(name, [], [], {}, where))
        types = [type_of(x.aval) for x in equation.outvars]
        if name == "cond" and "branches_platforms" not in params:  # all run, as under `jax.vmap`
            branches = [self._inlined(x, given[1:], where) for x in params["branches"]]
            pairs = zip(zip(*branches, strict=True), types, strict=True)
            return [self._add("select_n", [given[0], *xs], [kind], {})[0] for xs, kind in pairs]
        bind = functools.partial(equation.primitive.bind, **params)
        known = [not isinstance(x, Slot) for x in given]
        if all(known):
            return bind(*given) if equation.primitive.multiple_results else [bind(*given)]
        if name == "select_n" and known[0] and len(which := np.unique(given[0])) == 1:
            return [given[1 + int(which[0])]]
        is_same = [type_of(x.aval) for x in equation.invars] == types
        if name in _COPIES and is_same and not params.get("dimensions"):
            return given
        writes = name == "scatter" and not params["update_jaxpr"] and types[0].dtype != "key"
        if writes and all(known[1:]) and np.size(given[2]) > 1:  # a choice is quicker
            (x, at, new), zeros = given, np.zeros(types[0].shape, np.int32)
            mask = bind(zeros, at, np.ones(new.shape, np.int32))
            return self._add(
                "select_n", [mask, x, bind(zeros.astype(new.dtype), at, new)], types, {}
            )
        if name == "gather" or name.startswith("scatter"):
            given = [given[0], *given[2:], *self._columns(given[1])]
        elif name in ("dynamic_slice", "dynamic_update_slice"):
            first = 1 if name == "dynamic_slice" else 2
            given[first:] = map(_start, given[first:])
        if name.startswith("scatter-"):  # its name says how it combines
            params = params | {"update_jaxpr": None}
        results = self._add(name, given, types, params, where)
        for slot in results:
            self._follow(slot)
        return [x if self._type(x).shape else self._element(x, 0) for x in results]

    def _columns(self, indices: Any) -> list[Any]:
        """The index into each axis. JAX stacks them, and we would only take them apart again."""
        indices = self._slot(indices)
        name, given, _, params, _ = self._steps[indices.step]
        (*batch, count), dtype = self._type(indices)
        if not batch:
            return [_start(self._element(indices, k)) for k in range(count)]
        if name == "concatenate" and params["dimension"] == len(batch):
            return [column for part in given for column in self._columns(part)]
        return self._add("unstack", [indices], [Type(tuple(batch), dtype)] * count, {"axis": -1})

    def _element(self, array: Slot, position: int) -> Any:
        """One number, from where it was computed. Games often use an array as many variables."""
        while array in self._origins:
            k, position = divmod(self._origins[array][position], _SMALL)
            array = self._steps[array.step].arguments[k]
        step, (shape, dtype) = self._steps[array.step], self._type(array)
        if step.name == "constant" and dtype != "key":
            return np.asarray(step.params["value"].flat[position])
        return self._add("element", [array, position], [Type((), dtype)], {})[0] if shape else array

    def _follow(self, slot: Slot) -> None:
        """If it only moves small arrays to fixed places, note where each of its numbers was."""
        step = self._steps[slot.step]
        count = _MOVES.get(step.name, 0)
        arrays = step.arguments[:count]
        starts = step.arguments[len(arrays) :]
        if not arrays or any(isinstance(x, Slot) for x in starts):
            return
        sizes = [torch.Size(self._type(x).shape) for x in arrays]
        if all(x.numel() <= _SMALL for x in [*sizes, torch.Size(self._type(slot).shape)]):
            labels = [torch.arange(x.numel()).reshape(x) + k * _SMALL for k, x in enumerate(sizes)]
            moved = _several(self._rule(step)(*labels, *starts))[slot.position]
            self._origins[slot] = moved.flatten().tolist()

    def _add(
        self, name: str, given: list[Any], types: list[Type], params: Any, where: str = ""
    ) -> list[Slot]:
        arguments = [x if type(x) is int else self._slot(x) for x in given]
        told = params["value"].tobytes() if name == "constant" else tuple(params.items())
        number = self._seen.setdefault((name, *arguments, *types, told), len(self._steps))
        if number == len(self._steps):
            self._steps.append(Step(name, arguments, types, params, where))
        return [Slot(number, k) for k in range(len(types))]

    def _slot(self, value: Any) -> Slot:
        if isinstance(value, Slot):
            return value
        import jax

        kind = type_of(jax.typeof(value))
        if kind.dtype == "key":
            words = np.asarray(jax.random.key_data(value), np.int64)
            value = words[..., 0] << 32 | words[..., -1]
        return self._add("constant", [], [kind], {"value": np.asarray(value)})[0]

    def _type(self, slot: Slot) -> Type:
        return self._steps[slot.step].results[slot.position]

    def _rule(self, step: Step) -> Callable[..., Any]:
        name, arguments, results, params, _ = step
        types = [x if isinstance(x, int) else self._type(x) for x in arguments]
        for kind in [*types, *results]:
            if isinstance(kind, Type) and kind.dtype not in DTYPES:
                raise _refusal(step, f" of {kind.dtype}")
        if name == "constant":
            return _constant(params["value"], DTYPES[results[0].dtype])
        params = {k: _plain(x) for k, x in params.items() if x is not None and k not in IGNORED}
        if name in ("scan", "while"):
            return functools.partial(_scan if name == "scan" else _while, **params)
        if name not in RULES and name not in TYPED_RULES:
            raise _refusal(step)
        rule = RULES.get(name) or functools.partial(TYPED_RULES[name], results[0])
        rule = functools.partial(rule, **params)
        try:  # it may have a parameter or a form that its rule doesn't know
            found = _several(rule(*(x if isinstance(x, int) else _ones(x) for x in types)))
        except (TypeError, RuntimeError) as error:
            raise _refusal(step, f" in this form ({summary(error)})") from error
        if [x.shape for x in found] != [kind.shape for kind in results]:
            raise _refusal(step, " with these shapes")
        return rule


def type_of(array: Any) -> Type:
    return Type(tuple(array.shape), str(array.dtype).partition("<")[0])  # as in key<fry>


def _several(found: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [found] if isinstance(found, Tensor) else found


def _start(index: Any) -> Slot | int:
    return index if isinstance(index, Slot) else int(index)


def _ones(kind: Type) -> Tensor:
    return torch.ones(kind.shape, dtype=DTYPES[kind.dtype])


def _plain(param: Any) -> Any:
    if hasattr(param, "in_avals"):
        return Graph(param)
    return param.name if isinstance(param, enum.Enum) else param


def _constant(value: Any, dtype: torch.dtype) -> Callable[[], Tensor]:
    """One number throughout is a literal, which the compiler needn't load."""
    if value.size and value.tobytes() == value.flat[:1].tobytes() * value.size:
        return functools.partial(torch.full, value.shape, value.flat[0].item(), dtype=dtype)
    if dtype == torch.bool:  # Inductor is slow to load flags
        return functools.partial(torch.ne, torch.from_numpy(value.astype(np.int32)), 0)
    return functools.partial(torch.clone, torch.from_numpy(value.copy()).to(dtype))


def _refusal(step: Step, detail: str = "") -> InputError:
    where = f" It is used at {step.where}." if step.where else ""
    return InputError(f"JAX's primitive '{step.name}'{detail} can't be translated to torch.{where}")


def _scan(
    *given: Tensor, jaxpr: Graph, length: int, reverse: bool, num_consts: int, num_carry: int
) -> list[Tensor]:
    def step(carry: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = jaxpr(*given[:num_consts], *carry, *row)
        return results[:num_carry], results[num_carry:]

    carry, rows = list(given[num_consts:][:num_carry]), list(given[num_consts + num_carry :])
    if not 0 < length * len(jaxpr.calls) <= _UNROLLED:
        carry, stacks = unkeyed_scan(step, carry, rows, length, reverse)
        return carry + stacks
    ys: list[list[Tensor]] = [[]] * length
    for k in range(length)[:: -1 if reverse else 1]:
        carry, ys[k] = step(carry, [x[k] for x in rows])
    return carry + [torch.stack(column) for column in zip(*ys, strict=True)]


def _while(
    *given: Tensor, cond_jaxpr: Graph, body_jaxpr: Graph, cond_nconsts: int, body_nconsts: int
) -> list[Tensor]:
    """Our loops know their length when they start. So it runs in rounds of 4, 16, 64... steps."""
    first = cond_nconsts + body_nconsts

    def tested(values: Sequence[Tensor]) -> list[Tensor]:
        return [*cond_jaxpr(*given[:cond_nconsts], *values), *values]

    def step(carry: list[Tensor]) -> list[Tensor]:
        going, *values = carry
        pairs = zip(values, body_jaxpr(*given[cond_nconsts:first], *values), strict=True)
        # After `jax.vmap`, each row has a condition of its own.
        return tested(
            [select(going[(..., *[None] * (x.ndim - going.ndim))], x, y) for x, y in pairs]
        )

    def one_round(carry: list[Tensor], count: Tensor) -> tuple[list[Tensor], None]:
        return repeat(step, carry, count * carry[0].any()), None

    counts = torch.tensor([4 ** (k + 1) for k in range(_ROUNDS)])
    return unkeyed_scan(one_round, tested(given[first:]), counts, _ROUNDS)[0][1:]
