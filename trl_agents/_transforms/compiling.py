"""Compiles a traced graph with Inductor, and keeps the machine code for later processes."""

import contextlib
import hashlib
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._base.errors import InputError, summary
from trl_agents._transforms import aliasing, cache, tracing
from trl_agents._transforms.cpu_tuning import CPU_OPTIONS, tuned_for_cpu

# Takes one list of contiguous tensors, and writes its results into some of them.
Kernel = Callable[[list[Tensor]], object]


class CompileError(InputError):
    """A graph couldn't be compiled, most often for want of a C++ compiler."""


def compile_kernel(module: fx.GraphModule) -> Kernel:
    """Compile a graph that has no loops, and no results but what it writes into its inputs."""
    layouts = [node.meta["val"] for node in tracing.placeholders(module)]
    try:
        with tracing.outside_transforms(), torch.no_grad():
            if any(value.device.type != "cpu" for value in layouts):
                with cache.for_inductor(cache.folder() / "devices"):
                    return _inductor(module, {})[0]
            return _cpu_kernel(module)
    except Exception as error:
        missing = "InvalidCxxCompiler" in summary(error)
        cause = "no working C++ compiler was found (install g++ or clang++)"
        raise CompileError(f"Can't compile: {cause if missing else summary(error)}.") from error


def _cpu_kernel(module: fx.GraphModule) -> Kernel:
    entry = cache.Entry(cache.folder() / _name(module))
    library = entry.path / f"{entry.path.name}{'.pyd' if os.name == 'nt' else '.so'}"
    with entry.locked():
        sound = entry.is_sound()
        if sound and library.exists():
            with contextlib.suppress(ImportError):  # a library that it links to has changed
                return _load(library)
        if library.exists() or not sound:
            entry.empty()
        # Inductor loads what it finds in its own cache unchecked, so that is part of the entry.
        with cache.for_inductor(workshop := entry.path / "inductor"):
            wrapped, built = _inductor_for_cpu(tuned_for_cpu(module))
        if built is None:
            entry.seal(workshop.rglob("*"))
            return wrapped
        shutil.copyfile(built, library)
        shutil.rmtree(workshop, ignore_errors=True)
        entry.seal([library])
        return _load(library)


def _inductor_for_cpu(module: fx.GraphModule) -> tuple[Kernel, str | None]:
    try:
        return _inductor(module, CPU_OPTIONS)
    except Exception as error:
        if "CppCompileError" not in summary(error):
            raise
    # The precompiled headers may be damaged. They are Inductor's, and shared, so they stay.
    return _inductor(module, CPU_OPTIONS | {"cpp_cache_precompile_headers": False})


def _inductor(module: fx.GraphModule, options: Mapping[str, object]) -> tuple[Kernel, str | None]:
    """Compile `module`. Also gives the built library, if that can be called on its own."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # takes a second

    layouts = [node.meta["val"] for node in tracing.placeholders(module)]
    examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in layouts]
    libraries = []

    def keep_library(inner: fx.GraphModule, inputs: list[Tensor], **settings: Any) -> Any:
        result: Any = compile_fx_inner(inner, inputs, **settings)
        entry = getattr(result.current_callable, "__closure__", None) and next(
            (cell.cell_contents for cell in result.current_callable.__closure__), None
        )
        if len(inputs) == len(examples) and not (tracing.results(inner) or result.constants):
            libraries.append(getattr(getattr(entry, "__self__", None), "__file__", None))
        return result

    patches = {**options, "post_grad_custom_post_pass": aliasing.guard_inputs}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        function: Any = compile_fx(module, examples, keep_library, config_patches=patches)
    return (lambda inputs: function(*inputs)), next(iter(libraries), None)


def _load(library: Path) -> Kernel:
    """Call Inductor's library directly: its Python wrappers cost as much as a small network."""
    data_pointer = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(data_pointer)
    spec = importlib.util.spec_from_file_location(f"{library.stem}.inductor_entry_cpp", library)
    assert spec is not None
    entry = importlib.util.module_from_spec(spec).inductor_entry_cpp
    to_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    return lambda inputs: entry(to_handles(inputs))


def _name(module: fx.GraphModule) -> str:
    """Its name in the cache, after everything that its machine code depends on."""
    facts = (
        tracing.digest(module),
        [Path(__file__).with_name(f"{name}.py").read_text() for name in ("cpu_tuning", "aliasing")],
        torch.__version__,
        torch.__file__,
        torch.get_num_threads(),
        sorted(torch.cpu.get_capabilities().items()),
        sys.version,
        platform.node(),
        os.environ.get("CXX"),
    )
    return f"k{hashlib.sha256(repr(facts).encode()).hexdigest()[:40]}"
