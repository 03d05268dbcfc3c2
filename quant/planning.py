"""Fold, calibrate, measure, allocate, reconstruct and train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from energy.counts import FLOAT_BITS, Counts, count_operations, metering_batch
from energy.macs import with_loads
from energy.products import set_bits
from graphs.ir.memory import micro_batches
from graphs.ir.padding import with_padding
from graphs.ir.program import Part, Program
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import NotCapturable, checked_on
from graphs.ir.tracing.free_axes import capture_freely
from quant.bits.allocation import Problem
from quant.bits.energy_limit import EnergyLimit
from quant.bits.objective import Objective
from quant.bits.sensitivity import LayerTrials, Outcome, Sensitivities, measure_sensitivities
from quant.network.folding import fold
from quant.network.grids import ACTIVATION_BITS, round_bias
from quant.network.layers import Layer, find_layers
from quant.network.module import QuantizedNetwork
from quant.network.placement import RUN_TIME
from quant.network.quantizer import QBits, Quantizer
from quant.rounding.drift import describe_drift
from quant.rounding.reconstruction import reconstruct
from quant.rounding.schemes import Grids, Scheme, choose_scheme
from quant.rounding.sparing import spared, warn_of_float_weights
from quant.rounding.training import Training, train_quantized
from trainloop.batches import Batch
from trainloop.devices import seeded
from trainloop.errors import InputError
from trainloop.modules import clone, count_parameters, working_copy
from trainloop.sampling import first_samples
from trainloop.tasks.kinds import find_task
from trainloop.tasks.task import Task

_PER_ROW = Grids()
_DRIFT_SAMPLES = 16


@dataclass(frozen=True)
class LayerBits:
    """`set_bits` is the mean per weight, and None for float weights."""

    layer: str
    elements: int
    bits: QBits
    set_bits: float | None


@dataclass(frozen=True)
class BitReport:
    """What each layer got. `achieved` is a fraction of the fp32 network's `unit`.

    `history` has the meters of each epoch of training. `drift` says where the network parts from
    the float one, if it is far from that.
    """

    unit: str
    achieved: float
    layers: tuple[LayerBits, ...]
    history: Sequence[Mapping[str, float]] = ()
    drift: str = ""

    @property
    def bits(self) -> dict[str, int]:
        return {layer.layer: layer.bits.weights or FLOAT_BITS for layer in self.layers}

    @property
    def set_bits(self) -> float | None:
        """The mean over all integer weights."""
        counted = [(x.elements, x.set_bits) for x in self.layers if x.set_bits is not None]
        total = sum(elements for elements, _ in counted)
        return sum(elements * mean for elements, mean in counted) / total if total else None


class BitPlanner:
    """One network and calibration sample, measured once for any number of budgets.

    Layers whose weight bits no override fixes choose among `precisions`, the base one first. With
    no precisions, every layer takes the quantizer's bits. With `energy`, that is the budget's unit.
    """

    sensitivity_samples = 256
    parts: tuple[Part, ...] = ()

    def __init__(
        self,
        model: nn.Module,
        sample: Sequence[Batch],
        quantizer: Quantizer,
        precisions: Sequence[int],
        objective: Objective,
        *,
        reconstruction: bool = True,
        energy: EnergyLimit | None = None,
        seed: int = 0,
        task: str | Task | None = None,
        grids: Grids = _PER_ROW,
    ) -> None:
        self.model, self.quantizer, self.objective, self.seed = model, quantizer, objective, seed
        self.task = find_task(model, sample, task)
        captured = capture_freely(plain := working_copy(model), Signature.of(sample))
        self.program = fold(with_padding(checked_on(sample, plain, captured), self.task))
        if self.program.fixed_batch:
            raise NotCapturable(
                f"{type(model).__name__} cannot be quantized whole: its forward turns the batch "
                "size into a Python number, as a loop over the samples does."
            )
        self.signature = self.program.signature
        self.sample = micro_batches(self.program, sample)
        self.program = with_loads(self.program, self.sample)
        # Run-time scales and blocks are for 8-bit inputs, and the energy models know neither.
        self._may_vary = not (
            energy or objective.layer_activations or _has_narrow_inputs(quantizer)
        )
        if grids.activations == RUN_TIME and not self._may_vary:
            raise InputError(
                "Run-time scales are for 8-bit activations, and not for a budget of energy."
            )
        block = grids.block_size if self._may_vary and not grids.symmetric else None
        self.layers, self.grids = find_layers(self.program, model, quantizer, block), grids
        if not self.layers:
            raise InputError(
                f"{type(model).__name__} has no convolution, linear layer or embedding to quantize."
            )
        self.layers = spared(self.layers, self.program, self.sample)
        warn_of_float_weights(self.layers, self.program)
        if not reconstruction:
            self.layers = _only_rounded(self.layers)
        self.choices = {
            layer.name: {bits: self._at(layer, bits) for bits in precisions}
            for layer in self.layers
            if precisions and "bits_weights" not in layer.overridden
        }
        self._precisions, self.energy = tuple(precisions), energy
        self._latest: tuple[Mapping[str, int], nn.Module, BitReport] | None = None

    @cached_property
    def scheme(self) -> Scheme:
        additions = self.quantizer.default.activations is not None
        throughout = Scheme(
            self.program, self.layers, self.sample, additions, self.grids.symmetric, self.seed
        )
        if not self._may_vary:
            return throughout
        widest = self._bits({name: max(own) for name, own in self.choices.items()})
        with seeded(self.seed):
            return choose_scheme(throughout, self.grids, widest, self.task)

    @cached_property
    def sizes(self) -> Problem:
        """The problem without its costs, which shows what can be met before they are measured."""
        return self._problem(self._unmeasured())

    @cached_property
    def sensitivities(self) -> Sensitivities:
        if len(self._precisions) < 2 or not self.choices:
            return self._unmeasured()
        few = first_samples(self.sample, self.sensitivity_samples)
        with seeded(self.seed):
            return measure_sensitivities(self.scheme, self.choices, few, self.task)

    @cached_property
    def problem(self) -> Problem:
        return self._problem(self.sensitivities)

    def build(
        self, policy: Mapping[str, int], training: Training | None = None
    ) -> tuple[nn.Module, BitReport]:
        """The network with each free layer at its precision in `policy`."""
        if self._latest and self._latest[0] == policy and not training:
            return self._latest[1:]
        bits = self._bits(policy)
        if not any(widths.any for widths in bits.values()):
            return clone(self.model), self._report(bits, policy, {})
        network, history = self._assemble(bits, self.scheme.layers, self.sample, training)
        report = replace(self._report(bits, policy, network.program.tensors), history=history)
        if self.energy:
            spent = sum(map(self.energy.hardware.energy_pj, self._count(network).layers))
            report = replace(
                report, achieved=spent / self.energy.original_pj, unit=self.energy.unit
            )
            # A policy for energy is checked by building it, just before it is built for use.
            self._latest = None if training else (policy, network, report)
        return network, report

    def drift(self, network: nn.Module) -> str:
        """A sentence on where a network that was built parts from the float one, if it does."""
        if not isinstance(network, QuantizedNetwork):
            return ""
        [batch] = first_samples(self.sample[:1], _DRIFT_SAMPLES)
        return describe_drift(network.program, self.program, batch, self.task)

    def _bits(self, policy: Mapping[str, int]) -> dict[str, QBits]:
        bits = {layer.name: layer.quantizer.bits for layer in self.layers}
        return bits | {name: self.choices[name][precision] for name, precision in policy.items()}

    def _assemble(
        self,
        bits: Mapping[str, QBits],
        layers: Sequence[Layer],
        sample: Sequence[Batch],
        training: Training | None = None,
    ) -> tuple[QuantizedNetwork, Sequence[Mapping[str, float]]]:
        plan, staged = self.scheme.staged(bits)
        with seeded(self.seed):
            staged = reconstruct(self.scheme.program, staged, layers, plan.weight_bits, sample)
        history: Sequence[Mapping[str, float]] = ()
        if training and plan.weight_bits:
            staged, history = train_quantized(
                self.program, staged, layers, plan.weight_bits, training, self.task
            )
        tensors = {**staged.tensors, **self._rounded_biases(staged, bits)}
        tensors = {name: t for name, t in tensors.items() if name not in plan.weight_bits}
        params = count_parameters(self.model)
        return QuantizedNetwork(self.program, plan, tensors, params), history

    def _count(self, network: QuantizedNetwork) -> Counts:
        return count_operations(network.program, metering_batch(self.sample), network.widths)

    @cached_property
    def _base_counts(self) -> Counts:
        bits = self._bits({name: next(iter(own)) for name, own in self.choices.items()})
        return self._count(self._assemble(bits, _only_rounded(self.layers), self.sample[:1])[0])

    def _at(self, layer: Layer, precision: int) -> QBits:
        bits = replace(layer.quantizer.bits, weights=precision)
        follows = self.objective.layer_activations and "bits_activations" not in layer.overridden
        return replace(bits, activations=precision) if follows else bits

    def _unmeasured(self) -> Sensitivities:
        nothing, (base, *others) = Outcome(0.0, 0.0), self._precisions or (FLOAT_BITS,)
        free = (layer for layer in self.layers if layer.name in self.choices)
        trials = (
            LayerTrials(x.name, x.elements, x.macs, dict.fromkeys(others, nothing)) for x in free
        )
        return Sensitivities(base, nothing, tuple(trials))

    def _problem(self, found: Sensitivities) -> Problem:
        fixed = [layer for layer in self.layers if layer.name not in self.choices]
        sizes = [(layer.elements, layer.macs, layer.quantizer.bits) for layer in fixed]
        problem = self.objective.problem(found, self.choices, sizes)
        if self.energy:
            return self.energy.resize(problem, self._base_counts, self.layers, self.choices)
        return problem

    def _rounded_biases(self, staged: Program, bits: Mapping[str, QBits]) -> dict[str, Tensor]:
        biases, tensors = {}, staged.tensors
        for layer in self.layers:
            if (bias := layer.bias(staged)) and (width := bits[layer.name].bias):
                source = staged.op(layer.calls[0].name).args[0].name.removesuffix(":quantized")
                names = (f"{source}:scale", f"{layer.weight}:scale")
                step = None
                if len(layer.calls) == 1 and all(name in tensors for name in names):
                    step = tensors[names[0]] * tensors[names[1]]
                    step = step if step.shape == tensors[bias].shape else None
                biases[bias] = round_bias(tensors[bias], width, step)
        return biases

    def _report(
        self, bits: Mapping[str, QBits], policy: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> BitReport:
        layers = []
        for layer in self.layers:
            codes = tensors.get(f"{layer.weight}:codes")
            ones = None if codes is None else float(set_bits(codes).float().mean())
            layers.append(LayerBits(layer.name, layer.elements, bits[layer.name], ones))
        unit = "weight bits" if self.objective.budget == "weights" else "bit operations"
        return BitReport(unit, self.sizes.compression(policy), tuple(layers))


def _has_narrow_inputs(quantizer: Quantizer) -> bool:
    overridden = (x.get("bits_activations") for x in quantizer.overrides.values())
    return any(
        bits and bits < ACTIVATION_BITS for bits in (quantizer.default.activations, *overridden)
    )


def _only_rounded(layers: Sequence[Layer]) -> list[Layer]:
    return [replace(x, quantizer=replace(x.quantizer, reconstruct=False)) for x in layers]
