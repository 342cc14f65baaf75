"""Lets code that names no generator draw from one of ours, and leaves torch's to other threads."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from trl_agents._torch import control_flow
from trl_agents._torch.locks import LOCK
from trl_agents._torch.patches import Patches
from trl_agents._torch.private import OpOverload, TorchDispatchMode, identity

# Seeding, saving and restoring act on the generator that is given to `applied`.
SEEDING = Patches()
SEEDING.replace(
    torch.random, "_manual_seed_impl", lambda _, seed: SEEDING.value.manual_seed(int(seed))
)
for _owner in (torch, torch.random):
    SEEDING.replace(_owner, "initial_seed", lambda _: SEEDING.value.initial_seed())
    SEEDING.replace(_owner, "get_rng_state", lambda _: SEEDING.value.get_state())
    SEEDING.replace(
        _owner, "set_rng_state", lambda _, new_state: SEEDING.value.set_state(new_state)
    )


@contextlib.contextmanager
def private(seed: int | None = None) -> Iterator[None]:
    """On the CPU, this thread draws what it would from torch's generator, after any `seed`."""
    own = Generator()
    with LOCK:
        own.set_state(torch.get_rng_state()) if seed is None else own.manual_seed(seed)
        with SEEDING.applied(own), control_flow.in_python(), _Drawing():
            yield


@contextlib.contextmanager
def as_default(generator: Generator) -> Iterator[None]:
    """Swap its state into torch's own, for all threads. Unlike `private`, it slows no operation."""
    device = generator.device
    module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    with LOCK:
        outer = module.get_rng_state(*where)
        module.set_rng_state(generator.get_state(), *where)
        try:
            yield
        finally:
            generator.set_state(module.get_rng_state(*where))
            module.set_rng_state(outer, *where)


def unseedable() -> contextlib.AbstractContextManager[None]:
    """For a trace: its graph would draw, and never seed."""
    return SEEDING.applied(_Unseedable(SEEDING.value or torch.default_generator))


class _Unseedable:
    def __init__(self, generator: Generator) -> None:
        self.get_state, self.initial_seed = generator.get_state, generator.initial_seed

    def manual_seed(self, _: object) -> None:
        raise NotImplementedError("it seeds torch's generator: draw from a key")

    set_state = manual_seed


def device_of(args: Sequence[object], kwargs: Mapping[str, Any]) -> torch.device:
    """Where a random operator draws."""
    given = (x.device for x in args if isinstance(x, Tensor))
    return torch.device(kwargs.get("device") or next(given, "cpu"))


def drawn(
    generator: Generator, func: OpOverload, args: Sequence[object], kwargs: Mapping[str, Any]
) -> object:
    """What a random operator gives with `generator` in place of torch's own."""
    if (seeded := _with_generator(func)) is None:
        with SEEDING.applied(None), as_default(generator):
            return func(*args, **kwargs)
    given = dict(zip(_types(func), args, strict=False)) | dict(kwargs)
    chosen: Any = given.get("generator")
    if chosen is None or identity(chosen) == identity(torch.default_generator):
        given["generator"] = generator
    return seeded(**given)


@functools.cache
def _with_generator(func: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and a generator."""
    packet, wanted = func.overloadpacket, _types(func) | {"generator": "Optional[Generator]"}
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((other for other in overloads if _types(other) == wanted), None)


def _types(func: OpOverload) -> dict[str, str]:
    return {entry.name: str(entry.type) for entry in func._schema.arguments}


class _Drawing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_random = isinstance(func, OpOverload) and torch.Tag.nondeterministic_seeded in func.tags
        if is_random and device_of(args, kwargs).type == "cpu":
            return drawn(SEEDING.value, func, args, kwargs)  # type: ignore[arg-type]
        return func(*args, **kwargs)
