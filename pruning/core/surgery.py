"""Making a module's own tensors smaller, and keeping its attributes true."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from mlbase.modules import (
    in_mode,
    named_tensors,
)


@torch.no_grad()
def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put in parameters and buffers of any shape, and keep attributes like `out_channels` true."""
    current = named_tensors(model)
    replacements: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        old, new = current[name], tensor.detach().to(current[name].device).contiguous()
        is_parameter = isinstance(old, nn.Parameter)
        replacements[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    for module in model.modules():
        for name, before in {**module._parameters, **module._buffers}.items():
            if before is not None and id(before) in replacements:
                setattr(module, name, replacements[id(before)])
    # In train mode, reading a spectral norm's weight would update its vectors.
    with in_mode(model, training=False):
        for module in model.modules():
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                    hook(module, ())
            _update_sizes(module)


def _update_sizes(module: nn.Module) -> None:
    """torch's own layers state their sizes, which their tensors settle."""
    if isinstance(module, _ConvNd):
        sizes = (module.weight.shape[1] * module.groups, module.weight.shape[0])
        module.in_channels, module.out_channels = sizes[:: -1 if module.transposed else 1]
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape[:2]
    elif isinstance(module, _NormBase):
        vectors = (tensor for tensor in named_tensors(module).values() if tensor.ndim)
        module.num_features = next(map(len, vectors), module.num_features)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.MultiheadAttention):
        module.head_dim = module.embed_dim // module.num_heads
        packed = module.in_proj_weight
        keys, values = (
            (module.k_proj_weight, module.v_proj_weight) if packed is None else [packed] * 2
        )
        module.kdim, module.vdim = keys.shape[1], values.shape[1]
    elif isinstance(module, nn.RNNBase):
        module.input_size = module.weight_ih_l0.shape[1]  # type: ignore[index, assignment]
        rows, fed_back = module.weight_hh_l0.shape  # type: ignore[misc]
        module.hidden_size = rows // 4 if module.proj_size else fed_back
        module.proj_size = module.proj_size and fed_back
        module.flatten_parameters()
    elif isinstance(module, nn.RNNCellBase):
        module.input_size, module.hidden_size = module.weight_ih.shape[1], module.weight_hh.shape[1]
