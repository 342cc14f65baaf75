"""Compiles a graph that has no loops, and no results but what it writes into its inputs."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor, fx

from trl_agents._base.errors import InputError, notify, summary
from trl_agents._base.garbage import rarely_collecting
from trl_agents._base.versions import MovedNameError, if_untested
from trl_agents._jit.compile import cache, forks, inductor
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.cpu_tuning import CPU_OPTIONS, tuned_for_cpu
from trl_agents._jit.compile.fidelity import as_eager
from trl_agents._jit.compile.native import building, routines, source, wrapper_calls
from trl_agents._jit.compile.native.wrapper_calls import UnsuitedError
from trl_agents._jit.trace import graphs
from trl_agents._torch import context, private

_WORTH_A_FORK = 100  # nodes
_COMPILERS = {
    "win32": "install MSVC, and work in its x64 Native Tools Command Prompt",
    "darwin": "run xcode-select --install",
}
_REPORT = ContextVar[Callable[[list[str]], object] | None]("report", default=None)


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


def reporting_compiles(
    report: Callable[[list[str]], object],
) -> contextlib.AbstractContextManager[None]:
    """Before anything is compiled, `report` gets the names of its parts, or "" for none."""
    return context.assigned(_REPORT, report)


def prepare() -> None:
    """On a new machine, start building what all graphs need, while the first is traced."""
    with contextlib.suppress(Exception):  # compiling meets it again, and reports it
        if not building.shipped("loops").done():
            building.start_shared()


class Batch:
    """Graphs that are compiled side by side."""

    def __init__(self) -> None:
        self._missing: dict[object, _Native] = {}
        self._parts: list[str] = []

    def add(self, module: fx.GraphModule, parts: list[str]) -> Callable[[], Kernel]:
        """Gives a function that waits for its kernel, to be called after `start`."""
        devices = {node.meta["val"].device for node in graphs.placeholders(module)}
        if not all(map(has_native_loops, devices)):
            self._parts += parts or [""]
            on_cpu = devices == {torch.device("cpu")}
            reason = "this system can't build them" if on_cpu else ""
            return functools.partial(_with_python_wrapper, module, on_cpu, reason)
        if (native := _Native(module)).library is None:
            self._parts += parts or [""]
            native = self._missing.setdefault(native.identity, native)
        return native.kernel

    def start(self) -> None:
        if self._parts and (report := _REPORT.get()):
            report(list(dict.fromkeys(self._parts)))
        if not (pending := sorted(self._missing.values(), key=lambda x: x.size)):
            return
        with context.outside_transforms(), torch.no_grad(), rarely_collecting():
            if not inductor.has_run():  # or each fork would have to load it
                pending.pop(0).build(None)
            large = [x for x in reversed(pending) if x.size >= _WORTH_A_FORK]
            rest = [x for x in pending if x not in large]
            with contextlib.closing(forks.side_by_side(large, rest)) as done:
                for native, text in done:
                    native.build(text)


class _Native:
    """A graph on its way to being a library. Calling it gives its C++."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self.size, self.identity = module, len(module.graph.nodes), identity(module)
        self.library = building.cached(self.identity)

    def __call__(self) -> str:
        recorded = wrapper_calls.record(tuned_for_cpu(as_eager(self._module)), CPU_OPTIONS)
        return source.source_of(recorded)

    def build(self, text: str | None) -> None:
        try:
            building.start_shared()
            text = text or self()
            for name in source.shipped_files(text):
                building.shipped(name)
            self.library = building.library(self.identity, text, with_prelude=True)
        except Exception as error:
            self.library = Future()
            self.library.set_exception(error)

    def kernel(self) -> Kernel:
        assert self.library is not None
        try:
            with _build_errors():
                building.shipped("loops").result()
                return routines.Segment(self.library.result())
        except UnsuitedError as error:
            return _with_python_wrapper(self._module, True, str(error))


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
        private.foreach_copy_(alike[::2], alike[1::2])


def identity(module: fx.GraphModule) -> object:
    """What its machine code depends on, besides the machine."""
    return graphs.digest(module), torch.get_num_threads()


def _with_python_wrapper(module: fx.GraphModule, on_cpu: bool, reason: str) -> Kernel:
    """As Inductor would run it."""
    options = CPU_OPTIONS if on_cpu else {"online_softmax": False}  # with it, Inductor warns
    try:
        with (
            context.outside_transforms(),
            torch.no_grad(),
            rarely_collecting(),
            cache.for_inductor(cache.cache_folder() / "inductor"),
        ):
            module = tuned_for_cpu(as_eager(module)) if on_cpu else as_eager(module)
            function, _ = inductor.compiled(module, options)
    except Exception as error:
        # A module of torch's that failed to load gives another error the second time.
        earlier = "" if summary(error) in reason else reason
        raise _compile_error(error, earlier) from error
    if reason:
        _say_once(f"Loops will run in Python, which is slower: {reason}.{if_untested()}")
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


def _compile_error(error: Exception, earlier: str = "") -> CompileError:
    if "InvalidCxxCompiler" in summary(error):
        advice = _COMPILERS.get(sys.platform, "install g++ or clang++")
        return CompileError(f"Can't compile: no working C++ compiler was found ({advice}).")
    if isinstance(error, MovedNameError):
        return CompileError(f"Can't compile. {error}")
    note = f" Loops can't be machine code either: {earlier}." if earlier else ""
    return CompileError(f"Can't compile: {summary(error)}.{note}{if_untested()}")


_say_once = functools.cache(notify)
