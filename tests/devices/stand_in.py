"""A device for machines without one. It computes with the CPU's kernels, and is as strict as CUDA.

Its tensors don't mix with the CPU's, and NumPy can't view them. Of two writes to one row it keeps
the first, where a CPU keeps the last and CUDA either. Once installed it is torch's accelerator for
good, so it needs a process of its own.
"""

import ctypes

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
NAME = "standin"
SWITCH = "STAND_IN_DEVICE"  # the variable that puts it in CUDA's place in these tests
# Settings under which two devices can agree. A bias before a batch norm has a gradient of rounding
# errors alone, which Adam's usual epsilon turns into whole steps.
STEADY = {"crossq": {"optimizer_eps": 1e-3}}

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.set_}
_INDEXING = {aten.index, aten._index_put_impl_}
# Torch would look for a vendor's library for these, or take another formula than on the CPU.
_WHOLE = [
    "convolution",
    "convolution_backward",
    "native_layer_norm",
    "native_group_norm",
]
_UNDER_MODES = ["empty.memory_format", "empty_strided", "_copy_from", "_to_copy"]  # no fallback
_DLPACK_EXTENSION_DEVICE, _DLPACK_DEVICE_OFFSET = 12, 8
_libraries = []


class _Module(backend_registration._DummyBackendModule):
    def synchronize(self):
        pass


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries[0].fallback(_run, "PrivateUse1")
    for name in _WHOLE + _UNDER_MODES:
        kind, _, overload = name.partition(".")
        operator = getattr(getattr(aten, kind), overload or "default")
        _libraries[1].impl(name, lambda *a, op=operator, **k: _run(op, *a, **k), "PrivateUse1")


def _run(operator, *args, **kwargs):
    kind = operator.overloadpacket
    with torch._C.DisableTorchFunction():
        if kind in _VIEWS:
            return operator.redispatch(_CPU, *args, **kwargs)
        if kind is aten._copy_from:
            source, target = args[:2]
            _on_cpu(target).copy_(_on_cpu(source))
            return target
        if kind is aten._to_copy:  # it has no pinned memory
            options = {name: x for name, x in kwargs.items() if name in ("dtype", "device")}
            return torch.empty_like(args[0], **options).copy_(args[0])
        if kind is aten.resize_:
            return args[0].set_(_on_device(torch.empty(args[1], dtype=args[0].dtype)))
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        strays = any(x.is_cpu and x.ndim for x in given)
        if (strays and kind not in _INDEXING) or (kind in _INDEXING and args[0].is_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        return _computed(operator, given, args, kwargs)


def _computed(operator, given, args, kwargs):
    wanted = zip(operator._schema.arguments, args, strict=False)
    if any(str(x.type) == "Tensor" and not isinstance(value, Tensor) for x, value in wanted):
        operator = getattr(torch, operator.overloadpacket.__name__)  # which takes Python's numbers
    twins = {id(x): _on_cpu(x) for x in given}
    originals = {id(twins[id(x)]): x for x in given}

    def there(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return twins[id(value)] if isinstance(value, Tensor) else value

    def back(result):
        if (original := originals.get(id(result))) is None:
            return _on_device(result)
        return original if original.shape == result.shape else original.set_(_on_device(result))

    args = tree_map(there, args)
    if operator is aten._index_put_impl_.default:
        args = _backwards(*args)
    return tree_map_only(Tensor, back, operator(*args, **tree_map(there, kwargs)))


def _backwards(table, index, values, *rest):
    if all(x is not None and x.dtype == torch.int64 for x in index):
        index = torch.broadcast_tensors(*index)
        axes = list(range(index[0].ndim))
        values = values.expand((*index[0].shape, *table.shape[len(index) :]))
        index, values = [x.flip(axes) for x in index], values.flip(axes)
    return table, index, values, *rest


def _on_cpu(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(memory, *layout)


def _on_device(tensor):
    """The same memory, which DLPack is told belongs to another device."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(whole)
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(address + _DLPACK_DEVICE_OFFSET)
    device[:] = _DLPACK_EXTENSION_DEVICE, 0
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return aten.as_strided.default.redispatch(_CPU, torch._C._from_dlpack(capsule), *layout)
