"""Compiles a graph that has no loops, and no results but what it writes into its inputs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Protocol

import torch
from torch import Tensor, fx

from trl_agents._base.errors import InputError, notify, summary
from trl_agents._jit.compile import cache, inductor
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.cpu_tuning import CPU_OPTIONS, tuned_for_cpu
from trl_agents._jit.compile.fidelity import as_eager
from trl_agents._jit.compile.native import building, products, routines, source, wrapper_calls
from trl_agents._jit.compile.native.wrapper_calls import UnsuitedError
from trl_agents._jit.trace import graphs
from trl_agents._torch import context


class CompileError(InputError):
    """A graph couldn't be compiled, most often for want of a C++ compiler."""


class Kernel(Protocol):
    scratch_bytes: int

    def on(self, tensors: list[Tensor], scratch: Tensor) -> Call:
        """What runs it on these contiguous tensors, and writes its results into some of them."""


class InPython:
    """A function of tensors as a kernel."""

    scratch_bytes = 0

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def on(self, tensors: list[Tensor], scratch: Tensor) -> Call:
        return functools.partial(self._function, *tensors)


def has_native_loops(device: torch.device) -> bool:
    return device.type == "cpu" and os.name == "posix"


def start(module: fx.GraphModule) -> Callable[[], Kernel]:
    """Set the C++ compiler to work. Gives a function that waits for it."""
    devices = {node.meta["val"].device for node in graphs.placeholders(module)}
    if not all(map(has_native_loops, devices)):
        on_cpu = devices == {torch.device("cpu")}
        kernel = _with_python_wrapper(
            module, on_cpu, "this system can't build them" if on_cpu else ""
        )
        return lambda: kernel
    try:
        with _build_errors():
            library = _native(module)
    except UnsuitedError as error:
        return functools.partial(_with_python_wrapper, module, True, str(error))

    def finish() -> Kernel:
        try:
            with _build_errors():
                building.shipped("loops").result()
                return routines.Segment(library.result())
        except UnsuitedError as error:
            return _with_python_wrapper(module, True, str(error))

    return finish


def copies(native: bool) -> Kernel:
    """One that needs no code of its own. It takes a target, then its source, and so on."""
    if native:
        with contextlib.suppress(UnsuitedError), _build_errors():
            building.shipped("loops").result()
            return routines.Copies()
    return InPython(_copy_each)


def _copy_each(*tensors: Tensor) -> None:
    """A type at a time, which on a GPU is one launch."""
    for dtype in {x.dtype for x in tensors}:
        alike = [x for x in tensors if x.dtype == dtype]
        torch._foreach_copy_(alike[::2], alike[1::2])


def identity(module: fx.GraphModule) -> object:
    """What its machine code depends on, besides the machine."""
    return graphs.digest(module), torch.get_num_threads()


def _native(module: fx.GraphModule) -> Future[routines.Library]:
    def text() -> str:
        recorded = wrapper_calls.record(tuned_for_cpu(as_eager(module)), CPU_OPTIONS)
        recorded = products.with_small_products(recorded)
        if any(isinstance(call, wrapper_calls.Operation) for call in recorded.calls):
            building.shipped("operators")
        return source.source_of(recorded)

    building.shipped("loops")
    with context.outside_transforms(), torch.no_grad():
        return building.library(identity(module), text, prelude=True)


def _with_python_wrapper(module: fx.GraphModule, on_cpu: bool, reason: str) -> Kernel:
    """As Inductor would run it."""
    options = CPU_OPTIONS if on_cpu else {}
    try:
        with (
            context.outside_transforms(),
            torch.no_grad(),
            cache.for_inductor(cache.cache_folder() / "inductor"),
        ):
            module = tuned_for_cpu(as_eager(module)) if on_cpu else as_eager(module)
            function, _ = inductor.compiled(module, options)
    except Exception as error:
        raise _compile_error(error) from error
    if reason:
        _say_once(f"Loops will run in Python, which is slower: {reason}.")
    return InPython(function)


@contextlib.contextmanager
def _build_errors() -> Iterator[None]:
    """Unless there is no compiler at all, Inductor's own way may yet work."""
    try:
        yield
    except (UnsuitedError, Warning):
        raise
    except Exception as error:
        if "InvalidCxxCompiler" in summary(error):
            raise _compile_error(error) from error
        raise UnsuitedError(f"building them failed ({summary(error)})") from error


def _compile_error(error: Exception) -> CompileError:
    missing = "InvalidCxxCompiler" in summary(error)
    cause = "no working C++ compiler was found (install g++ or clang++)"
    return CompileError(f"Can't compile: {cause if missing else summary(error)}.")


_say_once = functools.cache(notify)
