"""What is under way in this thread: a trace, a `torch.func` transform or a mode, and ways out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import torch
from tensordict import nn as modes
from torch import Tensor
from torchrl.modules.tensordict_module.rnn import recurrent_mode_state_manager

from trl_agents._torch import locks, private, tree
from trl_agents._torch.private import (
    DispatchKey,
    FakeTensor,
    FakeTensorMode,
    get_unwrapped,
    is_functorch_wrapped_tensor,
    peek_interpreter_stack,
    temporarily_clear_interpreter_stack,
)

T = TypeVar("T")


@contextlib.contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[None]:
    """`variable` has this value meanwhile."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor`, and what it wraps under each `torch.func` transform."""
    found = [tensor]
    while is_functorch_wrapped_tensor(found[-1]):
        found.append(get_unwrapped(found[-1]))
    return found


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Step out of any vmap or trace that is under way, and wait for that of another thread."""
    with locks.compiler(), contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(private.without_dispatch_modes())
        for _ in private.function_modes():
            stack.enter_context(private.without_last_function_mode())
        stack.enter_context(torch.inference_mode(False))
        # Inside a vmap rule, the dispatcher is told to skip vmap, and in torch 2.11 more.
        skipped = private.excluded_keys()
        for name in ("FuncTorchDynamicLayerFrontMode", "FuncTorchBatched", "PythonTLSSnapshot"):
            skipped = skipped.remove(getattr(DispatchKey, name))
        included = private.included_keys()
        stack.enter_context(private.ForceDispatchKeyGuard(included, skipped))
        yield


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    """Whatever the caller's mode is. Backward passes stay in this thread, which holds the lock."""
    # Leaving inference mode also resets autograd's other options, such as its threads.
    inferring = torch.is_inference_mode_enabled()
    with (
        torch.inference_mode(False) if inferring else contextlib.nullcontext(),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def is_mapped(tensor: Tensor) -> bool:
    """Whether `tensor` is one row of a `torch.vmap`."""
    return private.is_batchedtensor(tensor)


def is_fake(value: object) -> bool:
    """Whether `value` is a tensor that is being traced."""
    return isinstance(value, FakeTensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is only numbers in memory: not traced, mapped or differentiated."""
    return not (is_fake(tensor) or len(layers(tensor)) > 1 or tensor.requires_grad)


def in_trace() -> bool:
    return fake_mode() is not None


def in_transform() -> bool:
    """Whether a `torch.vmap`, or another transform of `torch.func`, is under way."""
    return peek_interpreter_stack() is not None


def is_differentiated(tensors: Iterable[Tensor]) -> bool:
    """Whether derivatives may be asked of what is computed from `tensors`, in either mode."""
    if private.in_forward_mode():
        return True
    return torch.is_grad_enabled() and any(x.requires_grad for t in tensors for x in layers(t))


def fake_mode() -> FakeTensorMode | None:
    return private.get_dispatch_mode(private.DispatchModeKey.FAKE)


def current_modes() -> tuple[object, ...]:
    """Those that choose what a stock module computes."""
    of_tensordict = modes.interaction_type(), modes.skip_existing(), modes.composite_lp_aggregate()
    return *of_tensordict, recurrent_mode_state_manager.get_mode()


def vmap_by_loop(function: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    """Let `torch.vmap` pass through a function that has to read its argument's value."""

    def call(argument: Tensor) -> T:
        if not is_mapped(argument):
            return function(argument)
        structures = []

        class RowByRow(torch.autograd.Function):
            @staticmethod
            def forward(row: Tensor) -> tuple[Tensor, ...]:
                with outside_transforms():
                    leaves, structure = tree.flatten(function(row))
                structures.append(structure)
                return tuple(leaves)

            @staticmethod
            def setup_context(ctx: object, inputs: object, output: object) -> None:
                pass

            @staticmethod
            def vmap(info: object, axes: tuple[int], rows: Tensor) -> tuple[object, int]:
                results = [RowByRow.apply(row) for row in rows.unbind(axes[0])]
                return tuple(torch.stack(column) for column in zip(*results, strict=True)), 0

        leaves = RowByRow.apply(argument)
        return tree.unflatten(leaves, structures[0])

    return call
