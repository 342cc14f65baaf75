"""The tracer and the compiler, which know nothing of RL. Other packages import only from here.

A function goes through `trace`, `plan` and `compile`, in that order.
"""

from trl_agents._jit.backends import Backend, current_backend, using_backend
from trl_agents._jit.compile.cache import cache_folder
from trl_agents._jit.compile.calls import call_repeatedly, in_sequence
from trl_agents._jit.compile.compiling import has_native_loops, reporting_compiles
from trl_agents._jit.compile.native.custom import built_library, in_machine_code
from trl_agents._jit.jitted import jit, transformable
from trl_agents._jit.loops.scanning import repeat, scan, unkeyed_scan
from trl_agents._jit.program import MOMENT, Program
from trl_agents._jit.trace.graphs import HiddenStateError, TraceError
from trl_agents._jit.trace.parts import current_part, part
from trl_agents._jit.trace.tracing import trace_nested
from trl_agents._python_state.code_names import only_calls

__all__ = [
    "MOMENT",
    "Backend",
    "HiddenStateError",
    "Program",
    "TraceError",
    "built_library",
    "cache_folder",
    "call_repeatedly",
    "current_backend",
    "current_part",
    "has_native_loops",
    "in_machine_code",
    "in_sequence",
    "jit",
    "part",
    "repeat",
    "reporting_compiles",
    "scan",
    "trace_nested",
    "transformable",
    "unkeyed_scan",
    "using_backend",
]

only_calls(__name__)
