"""Runs the matrix products and convolutions of networks in bfloat16, and nothing else.

Under `torch.autocast` a loss's own products would be rounded too, such as the convolution that
TorchRL's GAE is, and so would all that follows a layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional

from trl_agents._torch import private
from trl_agents._torch.patches import Function, FunctionMode, Patches
from trl_agents._torch.private import tree_leaves, tree_map_only

# Each takes inputs, weights and a bias. This is how many axes follow that of the bias.
_LAYERS: dict[object, int] = {
    functional.linear: 0,
    **{getattr(torch, f"conv{kind}{n}d"): n for kind in ("", "_transpose") for n in (1, 2, 3)},
}
_PRODUCTS = {
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm")
    ),
    *(getattr(torch, name) for name in ("einsum", "tensordot", "bilinear")),
    *(
        getattr(torch, f"{name}{kind}")
        for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")
        for kind in ("", "_cell")
    ),
    Tensor.__matmul__,
    torch.linalg.matmul,
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,
}

_ROUNDING = Patches()


def has_bfloat16_instructions(device: torch.device) -> bool:
    """True for a kind of device that we can't ask."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    found = torch.cpu.get_capabilities()
    return device.type != "cpu" or any(found.get(x) for x in ("avx512_bf16", "amx_bf16", "bf16"))


@contextlib.contextmanager
def exact_cudnn() -> Iterator[None]:
    """cuDNN repeats its results, and uses TF32 only if matrix products were told to."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.deterministic = True
    cudnn.allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[1] == "tf32"  # the older switch, which has to agree
        cudnn.deterministic, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextlib.contextmanager
def networks_in_bfloat16() -> Iterator[None]:
    """A network is a module that has weights, and is called with tensors, not with a TensorDict.

    The casts are differentiated like any other operation, so the backward pass follows suit.
    """
    _watch_calls()
    with _ROUNDING.applied():
        yield


@functools.cache
def _watch_calls() -> None:
    """Only once it is needed, as every call of every module passes through it."""
    _ROUNDING.replace(nn.Module, "_call_impl", _call)


def _call(stock: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
    # The body of a scan is traced outside all modes, so a network in it needs its own.
    starts = not _is_rounding() and _is_network(module, args)
    with _RoundedProducts() if starts else contextlib.nullcontext():
        return stock(module, *args, **kwargs)


def in_bfloat16() -> bool:
    """Whether networks that are called now are. A trace holds for only one answer."""
    return _ROUNDING.value is not None


def _is_rounding() -> bool:
    return any(isinstance(mode, _RoundedProducts) for mode in private.function_modes())


def _is_network(module: nn.Module, args: Sequence[object]) -> bool:
    if isinstance(module, TensorDictModuleBase) or any(map(is_tensor_collection, args)):
        return False
    # The weights that TorchRL swaps into a module are plain attributes.
    held = (x for part in module.modules() for x in (vars(part) | part._parameters).values())
    return any(isinstance(x, Tensor) for x in held)


class _RoundedProducts(FunctionMode):
    """Operands are rounded, and results are float32 again. A layer's bias is added to those."""

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if not (func in _LAYERS or func in _PRODUCTS) or not _is_float32(args, kwargs):
            return func(*args, **kwargs)
        bias = None
        if func in _LAYERS and len(args) > 2:
            bias, args = args[2], (*args[:2], None, *args[3:])
        elif func in _LAYERS:
            bias = kwargs.pop("bias", None)
        args, kwargs = _cast((args, kwargs), torch.float32, torch.bfloat16)
        result = _cast(func(*args, **kwargs), torch.bfloat16, torch.float32)
        return result if bias is None else result + bias[..., *[None] * _LAYERS[func]]


def _is_float32(args: object, kwargs: Mapping[str, object]) -> bool:
    """A module that chose another type keeps it, as does one that gave a place for the result."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    kinds = {x.dtype for x in tensors if x.is_floating_point()}
    return kinds == {torch.float32} and kwargs.get("out") is None


def _cast(nest: object, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, nest)
