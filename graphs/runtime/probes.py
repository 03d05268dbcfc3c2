"""One-layer networks, which show how a layer's time depends on its widths."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from onnx.parser import parse_model
from torch import Tensor

from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program
from graphs.runtime.writing.operators import OPSET

_WIDEST_BLOCK = 16
_GRID_POINTS = 4


def natural_step(width: int) -> int:
    """What a width should be a multiple of. Vector kernels work on up to 16 channels at once."""
    return min(_WIDEST_BLOCK, 2 ** max(0, width.bit_length() - 2))


@dataclass(frozen=True)
class Probe:
    """A convolution over `places`, or with no `kernel` a linear layer, on `rows` samples. An
    `integer` one has 8-bit inputs and weights."""

    inputs: int
    outputs: int
    rows: int
    places: tuple[int, ...] = ()
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    integer: bool = False

    @classmethod
    def of(cls, op: Op, program: Program, batch: int, integer: bool = False) -> "Probe | None":
        """None unless it is a convolution or linear layer that reads the input."""
        layout = weight_layout(op, program)
        if layout is None or op.name not in program.activations:
            return None
        shape, axis = program.example(op.args[0]).shape, layout.channel_axis
        rows = max(1, math.prod(shape[:axis]) * batch // len(program.signature.example))
        probe = cls(shape[axis], program.examples[op.name].shape[axis], rows)
        # The runtime has no fast integer kernel for a transposed convolution.
        probe = replace(probe, integer=integer and not layout.transposed)
        if not (kernel := tuple(program.example(op.args[1]).shape[2:])):
            return probe
        rank, padding = len(kernel), op.argument("padding")
        dilation = op.per_axis("dilation", rank)
        reach = tuple(
            d * (k // 2) * (padding == "same") for d, k in zip(dilation, kernel, strict=True)
        )
        return replace(
            probe,
            places=tuple(shape[axis + 1 :]),
            kernel=kernel,
            stride=op.per_axis("stride", rank),
            padding=reach if isinstance(padding, str) else op.per_axis("padding", rank),
            dilation=dilation,
            groups=layout.groups,
            transposed=layout.transposed,
        )

    @property
    def depthwise(self) -> bool:
        return self.groups == self.inputs > 1

    @property
    def weights(self) -> int:
        return math.prod(self._weight_shape)

    @property
    def written(self) -> tuple[int, ...]:
        """The places of its output."""
        axes = zip(self.places, self.padding, self.dilation, self.kernel, self.stride, strict=True)
        return tuple((n + 2 * pad - d * (k - 1) - 1) // step + 1 for n, pad, d, k, step in axes)

    @property
    def macs(self) -> int:
        return self.weights * self.rows * math.prod(self.written)

    @property
    def moved(self) -> int:
        """The values that it reads and writes."""
        return math.prod(self._input_shape) + self.rows * self.outputs * math.prod(self.written)

    @property
    def widths(self) -> tuple[list[int], list[int]]:
        """The input and the output widths at which it is measured, each ending in its own."""
        if self.depthwise:
            return _grid(self.inputs, 1), [self.outputs]
        return _grid(self.inputs, self.groups), _grid(self.outputs, self.groups)

    def grid(self) -> list["Probe"]:
        """At every pair of `widths`. A depthwise layer's outputs follow its inputs."""
        return [
            replace(self, inputs=inputs, outputs=inputs * outputs // self.inputs, groups=inputs)
            if self.depthwise
            else replace(self, inputs=inputs, outputs=outputs)
            for inputs, outputs in product(*self.widths)
        ]

    @property
    def name(self) -> str:
        """The key in a latency table."""
        shown = {
            k: "x".join(map(str, v)) if isinstance(v, tuple) else v for k, v in vars(self).items()
        }
        return " ".join(f"{key}={value}" for key, value in shown.items() if value)

    def to_onnx(self) -> bytes:
        """The weights are a constant that the runtime expands, so the file is tiny."""
        layer = "ConvTranspose" if self.transposed else "Conv" if self.kernel else "MatMul"
        if self.kernel:
            layer += f"""<strides = {list(self.stride)}, pads = {list(self.padding * 2)},
                dilations = {list(self.dilation)}, group = {self.groups}>"""
        in_integers = f"""codes = QuantizeLinear(x, step, u0)
            sums = QLinear{layer}(codes, step, u0, w, step, s0, step, u0)
            y = DequantizeLinear(sums, step, u0)"""
        text = f"""<ir_version: 10, opset_import: ["": {OPSET}]>
            probe (float{list(self._input_shape)} x) => (float[] y)
            <float step = {{1}}, uint8 u0 = {{0}}, int8 s0 = {{0}}> {{
                shape = Constant<value_ints = {list(self._weight_shape)}>()
                w = ConstantOfShape<value = {"int8" if self.integer else "float"}[1] {{1}}>(shape)
                {in_integers if self.integer else f"y = {layer}(x, w)"}
            }}"""
        return parse_model(text).SerializeToString()

    def to_torch(self, device: torch.device) -> Callable[[], Tensor]:
        x, weight = (torch.ones(s, device=device) for s in (self._input_shape, self._weight_shape))
        if not self.kernel:
            return lambda: x @ weight
        settings = (self.stride, self.padding, self.dilation, self.transposed)
        extra = [0] * len(self.kernel)
        return lambda: torch.convolution(x, weight, None, *settings, extra, self.groups)

    @property
    def _input_shape(self) -> tuple[int, ...]:
        return (self.rows, self.inputs, *self.places)

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        if self.kernel and not self.transposed:
            return (self.outputs, self.inputs // self.groups, *self.kernel)
        return (self.inputs, self.outputs // self.groups, *self.kernel)


def probes_of(program: Program, batch: int, integer: bool = False) -> dict[str, Probe]:
    """All that a latency table holds for this network, by name."""
    layers = filter(None, (Probe.of(op, program, batch, integer) for op in program.ops))
    return {probe.name: probe for layer in dict.fromkeys(layers) for probe in layer.grid()}


def _grid(width: int, groups: int) -> list[int]:
    step = math.lcm(natural_step(width), groups)
    steps = np.linspace(1, max(1, width / step), _GRID_POINTS)[:-1].round()
    return sorted({*(min(width, int(count) * step) for count in steps), width})
