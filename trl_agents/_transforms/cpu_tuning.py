"""What Inductor is told, and how a graph is rewritten, to suit small networks on a CPU."""

from typing import Any

from torch import fx

CPU_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,
    "size_asserts": False,
    "compile_threads": 1,
}


def tuned_for_cpu(module: fx.GraphModule) -> fx.GraphModule:
    return module
