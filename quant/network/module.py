"""The quantized network, as a module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from energy import Widths
from graphs import ACTIVATIONS, COPIES, NORMS, RESHAPES, Program, run
from quant.network.grids import ACTIVATION_BITS
from quant.network.meters import codes_of
from quant.network.packing import pack, unpack
from quant.network.placement import Plan, place_quantizers
from trainloop import InputError, named_tensors


class QuantizedNetwork(nn.Module):
    """Simulates integer inference in fp32. It is called like the module that it was made from.

    Residual additions are quantized too, and they belong to no layer, so this runs the captured
    operators and not the user's class. It is for inference: the modes make no difference.
    """

    def __init__(
        self, folded: Program, plan: Plan, tensors: Mapping[str, Tensor], float_params: int
    ) -> None:
        """`tensors` add to the float program's, or replace them, as `place_quantizers` says."""
        super().__init__()
        placed = place_quantizers(folded, plan).with_tensors(tensors)
        self.plan = plan
        self.float_params = float_params
        self._operators = replace(placed, tensors={})
        for name, tensor in placed.tensors.items():
            attribute, own = name.replace(".", "/"), tensor.detach().clone()
            if own.is_floating_point():
                self.register_parameter(attribute, nn.Parameter(own, requires_grad=False))
            else:
                self.register_buffer(attribute, own)
        self.eval()

    @property
    def program(self) -> Program:
        tensors = {name.replace("/", "."): t for name, t in named_tensors(self).items()}
        return self._operators.with_tensors(tensors)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._operators.signature.arrange(args, kwargs)
        output = run(self.program, batch.cast(torch.float32))
        dtype = next((x.dtype for x in batch.inputs if x.is_floating_point()), torch.float32)
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, output)

    @property
    def widths(self) -> Widths:
        """How each integer value is held, for counting energy."""
        program = self._operators
        bits = dict(self.plan.weight_bits)
        for name in self.plan.activations:
            bits[f"{name}:quantized"] = bits[name] = ACTIVATION_BITS
            # A value that only passes through fused operators into a quantizer is never stored.
            while (
                op := program.producer(name)
            ) and op.kind in ACTIVATIONS | NORMS | RESHAPES | COPIES:
                name = op.reads[0]
                if program.only_user(name) is not op:
                    break
                bits[name] = ACTIVATION_BITS
        narrow = self.plan.input_bits.items()
        bits |= {f"{name}:input:quantized": width for name, width in narrow if width}
        return Widths(bits, codes_of(self.program))

    def packed_tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.program.tensors)
        for name, bits in self.plan.weight_bits.items():
            tensors[f"{name}:codes"] = pack(tensors[f"{name}:codes"], bits)
        return tensors

    @classmethod
    def from_packed(
        cls, folded: Program, plan: Plan, packed: Mapping[str, Tensor], float_params: int
    ) -> "QuantizedNetwork":
        unknown = {*plan.weight_bits, *plan.activations, *plan.input_bits} - folded.examples.keys()
        if unknown := unknown or folded.tensors.keys() - plan.weight_bits.keys() - packed.keys():
            raise InputError(f"The model differs from the saved one at {min(unknown)}.")
        tensors = dict(packed)
        for name, bits in plan.weight_bits.items():
            shape = folded.tensors[name].shape
            tensors[f"{name}:codes"] = unpack(packed[f"{name}:codes"], bits, shape)
        device = next(iter(folded.tensors.values())).device
        return cls(folded, plan, tensors, float_params).to(device)
