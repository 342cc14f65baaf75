"""Makes the randomness inside any module or loss come from a key."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._torch import context, control_flow, dozing, generators, private, schemas, tree
from trl_agents._torch.locks import LOCK
from trl_agents._torch.patches import Function, Patches
from trl_agents._torch.private import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    tree_map_only,
)
from trl_agents.random import Key

aten = torch.ops.aten

_KNOWN = ("aten", "prim", "prims", "profiler", "trl_agents")  # namespaces of operators

Arguments = dict[str, Any]  # of an operator, by their names in its schema


class KeyedRandomness(TorchDispatchMode):
    """While active, torch's n-th random operation draws from `fold_in(key, n)`."""

    supports_higher_order_operators = True  # so that it can name the one that it refuses

    def __init__(self, key: Key) -> None:
        super().__init__()
        self.key = key
        self.draws = 0
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        self._entered.append(entered := self._active())
        entered.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        # On leaving, a mode puts back flags that all threads share.
        with (
            LOCK,
            control_flow.in_python(),
            dozing.Awake(),
            _REWINDING.applied(self),
            torch.autograd.set_multithreading_enabled(False),
        ):
            super().__enter__()
            try:
                # On a GPU, dozing is untried.
                modes = private.dispatch_modes()
                may_doze = all(isinstance(x, KeyedRandomness) and x.key.is_cpu for x in modes)
                with dozing.Dozing(modes) if may_doze else contextlib.nullcontext():
                    yield
            finally:
                super().__exit__(None, None, None)

    @classmethod
    def active(cls) -> "KeyedRandomness | None":
        with dozing.Awake():
            modes = reversed(private.dispatch_modes())
        return next((mode for mode in modes if isinstance(mode, cls)), None)

    def next_key(self) -> Key:
        self.draws += 1
        return random.fold_in(self.key, self.draws - 1)

    def __torch_dispatch__(
        self,
        func: OpOverload | HigherOrderOperator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Arguments | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            raise control_flow.refusal(func)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            if func.namespace not in _KNOWN and not context.in_trace():
                return _unless_it_draws(func, args, kwargs)
            return func(*args, **kwargs)
        given = schemas.by_name(func, args, kwargs)
        if given.get("dropout_p") == 0:  # attention is tagged as random even without dropout
            return func(*args, **kwargs)
        key = self.next_key()
        draw = _DRAWS.get(func.overloadpacket)
        if draw is None or "out" in given:
            if context.in_trace():  # it is still pure when eager, where the key has a value
                raise NotImplementedError(f"ta.random has no draw for {func.overloadpacket}")
            own = torch.Generator(generators.device_of(args, kwargs)).manual_seed(seed_of(key))
            return generators.drawn(own, func, args, kwargs)
        value = draw(key, given)
        if func._schema.is_mutable:
            return args[0].copy_(value)
        return value.to(kwargs["dtype"]) if kwargs.get("dtype") else value


def _unless_it_draws(func: OpOverload, args: Sequence[Any], kwargs: Arguments) -> object:
    """No mode sees inside a custom operator. Another thread may have moved the generator, too."""

    def again() -> object:
        copies, named = tree_map_only(Tensor, torch.clone, (args, kwargs))  # it may write to them
        return func(*copies, **named), copies, named

    def states() -> list[Tensor]:
        used = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        return [generator.get_state() for generator in (torch.default_generator, *used)]

    before, result = states(), func(*args, **kwargs)
    has_moved = not all(map(torch.equal, before, states()))
    if has_moved and not tree.equal(again(), again()):
        raise InputError(
            f"The operator {func} draws from torch's generator, which no key can reach. Draw its "
            "noise outside it, and pass that in."
        )
    return result


def _saved(stock: Function) -> Tensor:
    """With the count of draws, so that code which goes back, as `checkpoint` does, draws alike."""
    state = stock()
    state.draws = _REWINDING.value, _REWINDING.value.draws
    return state


def _restored(stock: Function, new_state: Tensor) -> None:
    if found := getattr(new_state, "draws", None):
        found[0].draws = found[1]
    if not (found and context.in_trace()):
        stock(new_state)


_REWINDING = Patches()  # the value is the innermost mode
for _owner in (torch, torch.random):
    _REWINDING.replace(_owner, "get_rng_state", _saved)
    _REWINDING.replace(_owner, "set_rng_state", _restored)


def seed_of(key: Key) -> int:
    """For one of torch's generators."""
    return int(key) % 2**63


def _shape(given: Arguments) -> random.Shape:
    return given["size"] if "size" in given else given["self"].shape


def _like(given: Arguments, value: Tensor) -> Tensor:
    return value.to(given["self"].dtype) if "self" in given else value


def _uniform(key: Key, given: Arguments) -> Tensor:
    return _like(
        given, random.uniform(key, _shape(given), given.get("from", 0), given.get("to", 1))
    )


def _standard_normal(key: Key, given: Arguments) -> Tensor:
    return _like(given, random.normal(key, _shape(given)))


def _normal(key: Key, given: Arguments) -> Tensor:
    mean, std = given["mean"], given["std"]
    if "size" in given or "self" in given:
        return _standard_normal(key, given) * std + mean
    shape = torch.broadcast_shapes(*(x.shape for x in (mean, std) if isinstance(x, Tensor)))
    return random.normal(key, shape) * std + mean


def _randint(key: Key, given: Arguments) -> Tensor:
    return _like(given, random.randint(key, _shape(given), given.get("low", 0), given["high"]))


def _bernoulli(key: Key, given: Arguments) -> Tensor:
    return _like(
        given, random.bernoulli(key, given["p" if "p" in given else "self"], _shape(given))
    )


def _exponential(key: Key, given: Arguments) -> Tensor:
    return torch.exp(-random.gumbel(key, _shape(given))) / given["lambd"]


def _multinomial(key: Key, given: Arguments) -> Tensor:
    logits, count = given["self"].log(), given["num_samples"]
    if given["replacement"] or count == 1:
        rows = logits.unsqueeze(-2).expand(*logits.shape[:-1], count, -1)
        return random.categorical(key, rows)
    return (logits + random.gumbel(key, logits.shape)).topk(count).indices


def _dropout(key: Key, given: Arguments) -> tuple[Tensor, Tensor]:
    value, dropped = given["input"], 0.0 if given["train"] is False else given["p"]
    kept = random.bernoulli(key, 1 - dropped, value.shape)
    return value * kept * (1 / (1 - dropped) if dropped < 1 else 0.0), kept


_DRAWS: dict[OpOverloadPacket, Callable[[Key, Arguments], Any]] = {
    aten.rand: _uniform,
    aten.rand_like: _uniform,
    aten.uniform_: _uniform,
    aten.randn: _standard_normal,
    aten.randn_like: _standard_normal,
    aten.normal: _normal,
    aten.normal_: _normal,
    aten.randint: _randint,
    aten.randint_like: _randint,
    aten.randperm: lambda key, given: random.permutation(key, given["n"]),
    aten.bernoulli: _bernoulli,
    aten.bernoulli_: _bernoulli,
    aten.exponential_: _exponential,
    aten.multinomial: _multinomial,
    aten.native_dropout: _dropout,
}
