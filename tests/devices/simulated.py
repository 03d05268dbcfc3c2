"""A second device, `sim`, that refuses float64 and operations that mix devices.

Its tensors are plain ones whose memory lies on the CPU, so torch treats them as it does a GPU's.
Registering it changes the whole process, so only `pipeline.py` imports this.
"""

import ctypes
from functools import partial

import torch
from torch.utils import dlpack
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_COPIES = {"copy_", "_to_copy"}
# As on a GPU, indices may lie on the CPU.
_INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_"}
_METADATA_ONLY = {"as_strided_", "set_", "is_set_to"}
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_pointer.restype, _pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def _relabelled(tensor, device_type):
    """The same memory, said to lie on another device. In DLPack, that follows the data pointer."""
    capsule = dlpack.to_dlpack(tensor)
    fields = ctypes.cast(_pointer(capsule, b"dltensor") + 8, ctypes.POINTER(ctypes.c_int32))
    fields[0], fields[1] = device_type, 0
    return dlpack.from_dlpack(capsule).as_strided(tensor.shape, tensor.stride())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _to_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _relabelled(value, _DLPACK_CPU) if _is_ours(value) else value


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64:
        raise TypeError("The simulated device has no float64.")
    return _relabelled(value, _DLPACK_EXTENSION)


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    operands = (args[0], args[2:]) if name in _INDEXED else (args, kwargs)
    for x in tree_leaves(operands) if name not in _COPIES else ():
        if isinstance(x, torch.Tensor) and x.ndim and not _is_ours(x):
            raise RuntimeError(f"{op} got tensors on both {DEVICE} and {x.device}.")
    given, stand_ins = tree_leaves((args, kwargs)), tree_map(_to_cpu, (args, kwargs))
    if name == "_to_copy" and (kwargs.get("device") or DEVICE).type != DEVICE.type:
        return op(*stand_ins[0], **kwargs)
    own = {id(new): old for new, old in zip(tree_leaves(stand_ins), given, strict=True)}
    result = op(*stand_ins[0], **stand_ins[1])
    return tree_map(
        lambda x: own[id(x)] if torch.is_tensor(x) and id(x) in own else _to_device(x), result
    )


_LIBRARY = torch.library.Library("aten", "IMPL")
for _name in torch._C._dispatch_get_all_op_names():
    _has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, _name)
    _packet, _, _overload = _name.removeprefix("aten::").partition(".")
    if not _name.startswith("aten::") or _has("CompositeImplicitAutograd"):
        continue
    _op = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    if _op.is_view or _packet in _METADATA_ONLY or torch.Tag.inplace_view in _op.tags:
        if _has("CPU"):
            _LIBRARY.impl(_op, partial(_op.redispatch, _CPU), "PrivateUse1")
    else:
        _LIBRARY.impl(_op, partial(_run, _op), "PrivateUse1")

# `deepcopy` would ask the device's allocator for a storage, and there is none.
_deepcopy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda x, memo: (
    x.detach().clone() if _is_ours(x) else _deepcopy(x, memo)
)
