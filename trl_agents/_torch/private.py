"""Every private or experimental name of torch that we use. Any release may move one.

Those of Inductor load when they are first asked for, as `private.name`, so the eager and traced
backends outlive a change in them.
"""

import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import torch

from trl_agents._base.versions import moved_name

try:
    from torch import _foreach_copy_ as foreach_copy_
    from torch import _foreach_norm as foreach_norm
    from torch._C import DisableTorchFunction, DispatchKey
    from torch._C import _current_autograd_node as current_autograd_node
    from torch._C import _dispatch_get_all_op_names as all_operator_names
    from torch._C import _dispatch_key_parse as dispatch_key_named
    from torch._C import _dispatch_tls_is_dispatch_key_included as is_key_included
    from torch._C import _dispatch_tls_local_exclude_set as excluded_keys
    from torch._C import _dispatch_tls_local_include_set as included_keys
    from torch._C import _dispatch_tls_set_dispatch_key_included as set_key_included
    from torch._C import _ForceDispatchKeyGuard as ForceDispatchKeyGuard
    from torch._C import _get_dispatch_mode as get_dispatch_mode
    from torch._C import _get_dispatch_stack_at as dispatch_mode_at
    from torch._C import _get_operation_overload as get_operation_overload
    from torch._C import _len_torch_dispatch_stack as dispatch_mode_count
    from torch._C import _pop_torch_dispatch_stack as pop_dispatch_mode
    from torch._C import _push_on_torch_dispatch_stack as push_dispatch_mode
    from torch._C import _storage_Use_Count as storage_use_count
    from torch._C import _TorchDispatchModeKey as DispatchModeKey
    from torch._C._autograd import _get_sequence_nr as next_autograd_number
    from torch._C._functorch import (
        get_unwrapped,
        is_batchedtensor,
        is_functorch_wrapped_tensor,
        is_gradtrackingtensor,
        peek_interpreter_stack,
    )
    from torch._decomp import get_decompositions
    from torch._dynamo import convert_frame
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.eval_frame import skip_code
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._higher_order_ops import utils as higher_order_utils
    from torch._library.utils import lookup_op
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
        FakeTensor,
        FakeTensorMode,
    )
    from torch.autograd import forward_ad
    from torch.autograd.grad_mode import _force_original_view_tracking as tracking_views
    from torch.fx import _symbolic_trace as symbolic_trace
    from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
    from torch.fx._lazy_graph_module import _use_lazy_graph_module as use_lazy_graph_module
    from torch.fx.experimental import proxy_tensor
    from torch.library import _defs as defined_operators
    from torch.overrides import _get_current_function_mode_stack as function_modes
    from torch.overrides import _pop_mode_temporarily as without_last_function_mode
    from torch.utils import _python_dispatch as python_dispatch
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise moved_name(error) from error

ON_DEMAND = {
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "clear_caches": "torch._inductor.utils:clear_caches",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "cpp_builder": "torch._inductor.cpp_builder",
    "default_cache_dir": "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
    "dynamo_utils": "torch._dynamo.utils",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "fma": "torch._inductor.inductor_prims:fma",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "guards": "torch._guards",
    "HEADER_DIR": "torch._inductor.codecache:_HEADER_DIR",
    "inductor_config": "torch._inductor.config",
    "linear_pointwise": "torch:ops.mkldnn._linear_pointwise",
    "loop_ops": "torch._inductor.virtualized:ops",
    "make_pointwise": "torch._inductor.lowering:make_pointwise",
    "MemoryDep": "torch._inductor.dependencies:MemoryDep",
    "pick_vec_isa": "torch._inductor.cpu_vec_isa:pick_vec_isa",
    "register_lowering": "torch._inductor.lowering:register_lowering",
    "remove_noop_ops": "torch._inductor.fx_passes.post_grad:remove_noop_ops",
    "Scheduler": "torch._inductor.scheduler:Scheduler",
    "SchedulerNode": "torch._inductor.scheduler:SchedulerNode",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
}


def __getattr__(name: str) -> Any:
    if name not in ON_DEMAND:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(ON_DEMAND[name])
    except (ImportError, AttributeError) as error:
        raise moved_name(error) from error


def _if_on_the_main_thread(function: Callable[[], None]) -> None:
    if threading.current_thread() is threading.main_thread():
        function()


# Without a GPU, the first fake tensor mode installs a shared guard that dies with its thread.
if torch.__version__ < "2.14" and (_set := getattr(torch._C, "_ensureCUDADeviceGuardSet", None)):
    torch._C._ensureCUDADeviceGuardSet = functools.partial(_if_on_the_main_thread, _set)


def identity(wrapper: Any) -> int:
    """The address of the storage or generator that a Python object stands for."""
    return int(wrapper._cdata)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
