"""Making a module's own tensors smaller."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from graphs import Coupling, Program, spread
from trainloop import clone, named_tensors


def cut(model: nn.Module, program: Program, coupling: Coupling, kept: Tensor) -> nn.Module:
    """A copy of `model` that has the program's tensors, less the sets that `kept` (S,) drops."""
    smaller = {}
    for name in named_tensors(model).keys() & program.tensors.keys():
        tensor = program.tensors[name]
        for axis, sets in coupling.axes.get(name, {}).items():
            indices = spread(kept, sets, True).nonzero().flatten()
            tensor = tensor.index_select(axis, indices.to(tensor.device))
        smaller[name] = tensor
    result = clone(model)
    replace_tensors(result, smaller)
    return result


def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put in parameters and buffers of any shape, and keep attributes like `out_channels` true."""
    current = named_tensors(model)
    replacements: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        old = current[name]
        new = tensor.detach().to(old.device, memory_format=torch.contiguous_format, copy=True)
        is_parameter = isinstance(old, nn.Parameter)
        replacements[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    for module in model.modules():
        own = {**module._parameters, **module._buffers}
        resized = False
        for name, tensor_before in own.items():
            if tensor_before is not None and id(tensor_before) in replacements:
                setattr(module, name, replacements[id(tensor_before)])
                resized |= replacements[id(tensor_before)].shape != tensor_before.shape
        if resized:
            _update_sizes(module)


def _update_sizes(module: nn.Module) -> None:
    if isinstance(module, _ConvNd):
        first, second = module.weight.shape[:2]
        if module.transposed:
            module.in_channels, module.out_channels = first, second * module.groups
            return
        if 1 < module.groups == module.in_channels:
            module.groups = first * module.groups // module.out_channels
        module.in_channels, module.out_channels = second * module.groups, first
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _NormBase):
        module.num_features = next(len(t) for t in named_tensors(module).values() if t.ndim)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
