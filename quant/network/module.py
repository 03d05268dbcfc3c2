"""The quantized network, as a module."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from energy.counts import Widths
from graphs.ir.kinds import ACTIVATIONS, COPIES, NORMS, RESHAPES
from graphs.ir.module import ProgramModule
from graphs.ir.program import Program
from mlbase.errors import InputError
from quant.network.grids import ACTIVATION_BITS
from quant.network.lowering import lower
from quant.network.meters import codes_of
from quant.network.packing import pack, unpack
from quant.network.placement import Plan, place_quantizers, with_centring, with_smoothing


class QuantizedNetwork(ProgramModule):
    """Simulates integer inference in fp32. It is called like the module that it was made from.

    Residual additions are quantized too, and they belong to no layer, so this runs the captured
    operators and not the user's class.
    """

    def __init__(
        self, folded: Program, plan: Plan, tensors: Mapping[str, Tensor], float_params: int
    ) -> None:
        """`tensors` add to the float program's, or replace them, as `place_quantizers` says."""
        tamed = with_centring(with_smoothing(folded, plan.smoothed), plan.centred)
        placed = place_quantizers(tamed, plan).with_tensors(tensors)
        super().__init__(placed.with_tensors({n: t.clone() for n, t in placed.tensors.items()}))
        self.folded = replace(folded, tensors={})
        self.plan = plan
        self.float_params = float_params

    def for_runtime(self) -> Program:
        return lower(self.program, self.plan)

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
        bits |= {program.op(name).args[0].name: ACTIVATION_BITS for name in self.plan.own_inputs}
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
        """On the CPU. Only the names and shapes of the `folded` program's tensors count."""
        named = {*plan.weight_bits, *plan.input_bits, *plan.own_inputs, *plan.smoothed}
        named |= {name.removesuffix(":smoothed") for name in plan.activations}
        unknown = named - folded.examples.keys()
        in_float = {n: x for n, x in folded.tensors.items() if n not in plan.weight_bits}
        unknown |= {n for n, x in in_float.items() if n not in packed or packed[n].shape != x.shape}
        if unknown:
            raise InputError(f"The model differs from the saved one at {min(unknown)}.")
        tensors = dict(packed)
        for name, bits in plan.weight_bits.items():
            shape = folded.tensors[name].shape
            tensors[f"{name}:codes"] = unpack(packed[f"{name}:codes"], bits, shape)
        network = cls(folded, plan, tensors, float_params)
        program = network.program
        if lost := program.users.keys() - {*program.inputs, *program.position, *program.tensors}:
            raise InputError(f"The saved model lacks the tensor {min(lost)}.")
        return network
