"""Fold, calibrate, measure, allocate, reconstruct and train."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor, nn

from energy.counts import FLOAT_BITS, Counts, count_operations, metering_batch
from energy.macs import with_loads
from graphs.ir.memory import micro_batches
from graphs.ir.padding import with_padding
from graphs.ir.program import Part, Program
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import NotCapturable, checked_on
from graphs.ir.tracing.free_axes import capture_freely
from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.errors import InputError
from mlbase.modules import clone, count_parameters, working_copy
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.language import SequenceToSequence
from mlbase.tasks.task import Task
from pruning.core.calibration import Calibration
from pruning.core.evaluator import Evaluator
from quant.bits.allocation import Problem
from quant.bits.energy_limit import EnergyLimit
from quant.bits.objective import Objective
from quant.bits.sensitivity import LayerTrials, Outcome, Sensitivities, measure_sensitivities
from quant.network.folding import fold, fold_affine
from quant.network.grids import ACTIVATION_BITS, round_bias
from quant.network.layers import Layer, find_layers
from quant.network.module import QuantizedNetwork
from quant.network.placement import Kept, keeping
from quant.network.quantizer import QBits, Quantizer
from quant.report import BitReport, LayerBits, mean_set_bits
from quant.rounding.balancing import balanced
from quant.rounding.harm import Exemption, Tolerance, describe_kept, find_harm, kept_by
from quant.rounding.reconstruction import is_fine, reconstruct
from quant.rounding.schemes import Grids, Scheme, choose_scheme
from quant.rounding.sequences import checked_codes, decoder_in_blocks
from quant.rounding.skip_list import spared, warn_of_float_weights
from quant.rounding.training import Training, train_quantized

_DEFAULT_GRIDS, _DEFAULT_TOLERANCE = Grids(), Tolerance()
# Ranges and weights of 8 bits need few samples, and their harm shows on fewer still. A small
# network takes as many as these MACs allow, since some harm shows only on rare ones. A large one
# gets many rows from each, and takes fewer.
_ENOUGH_SAMPLES, _MACS_PER_PASS = 128, 10**10
_FEWEST_SAMPLES, _MOST_MACS, _JUDGED_ANSWERS = 32, 5 * 10**11, 1024


class BitPlanner:
    """One network and calibration sample, measured once for any number of budgets.

    Layers whose weight bits no override fixes choose among `precisions`, the base one first. With
    no precisions, every layer takes the quantizer's bits. With `energy`, that is the budget's unit.
    Layers that 8 bits harm keep more, as far as that budget or the `compression` leaves room.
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
        grids: Grids = _DEFAULT_GRIDS,
        compression: float | None = None,
        tolerance: Tolerance = _DEFAULT_TOLERANCE,
    ) -> None:
        self.model, self.quantizer, self.objective, self.seed = model, quantizer, objective, seed
        self.task = find_task(model, sample, task)
        captured = capture_freely(plain := working_copy(model), Signature.of(sample))
        self.program = fold_affine(
            fold(with_padding(checked_on(sample, plain, captured), self.task))
        )
        if self.program.fixed_batch:
            raise NotCapturable(
                f"{type(model).__name__} cannot be quantized whole: its forward turns the batch "
                "size into a Python number, as a loop over the samples does."
            )
        self.signature = self.program.signature
        self.sample = micro_batches(self.program, sample)
        widths: Sequence[int | None] = precisions or (quantizer.default.weights,)
        past_relus = bool(quantizer.default.activations) and is_fine(widths)
        self.program = with_loads(self.program, self.sample)
        self.program = balanced(self.program, self.sample, past_relus=past_relus)
        # Run-time scales and blocks are for 8-bit inputs, and the energy models know neither.
        self._may_vary = not (
            energy or objective.layer_activations or _has_narrow_inputs(quantizer)
        )
        if grids.activations == "run-time" and not self._may_vary:
            raise InputError(
                "Run-time scales are for 8-bit activations, and not for a budget of energy."
            )
        block = grids.block_size if self._may_vary and not grids.symmetric else None
        self.layers, self.grids = find_layers(self.program, model, quantizer, block), grids
        if not self.layers:
            raise InputError(
                f"{type(model).__name__} has no convolution, matrix or embedding to quantize."
            )
        self.layers = spared(self.layers, self.program, self.sample, self._needed // 2)
        if isinstance(self.task, SequenceToSequence) and not grids.are_static:
            self.layers = decoder_in_blocks(self.layers, self.program, self.task)
        warn_of_float_weights(self.layers, self.program)
        if not reconstruction:
            self.layers = _only_rounded(self.layers)
        self._precisions, self.energy = tuple(precisions), energy
        self._tolerance = tolerance
        self._budget = energy.fraction if energy else compression
        self._latest: tuple[Mapping[str, int], nn.Module, BitReport] | None = None

    @cached_property
    def scheme(self) -> Scheme:
        additions = self.quantizer.default.activations is not None
        throughout = Scheme(
            self.program, self.layers, self._enough, additions, self.grids.symmetric, self.seed
        )
        if not self._may_vary:
            return throughout
        with seeded(self.seed):
            return choose_scheme(throughout, self.grids, self._widest, self._evaluator)

    @cached_property
    def kept(self) -> Kept:
        per_row = self._may_vary and not self.grids.are_static
        with seeded(self.seed):
            steps = find_harm(
                self.scheme,
                self._widest,
                self._evaluator,
                self.quantizer.stated,
                per_row=per_row,
                tolerance=self._tolerance,
            )
        if not steps or self._has_room_for(kept_by(steps)):
            return kept_by(steps)
        taken: list[Exemption] = []
        for step in steps:
            taken += [step] if self._has_room_for(kept_by([*taken, step])) else []
        return kept_by(taken)

    @cached_property
    def choices(self) -> dict[str, dict[int, QBits]]:
        """Each free layer's bits at each precision."""
        return self._choices(self.kept)

    @cached_property
    def sizes(self) -> Problem:
        """The problem without its costs, which shows what can be met before they are measured."""
        return self._problem({})

    @cached_property
    def sensitivities(self) -> Sensitivities:
        if len(self._precisions) < 2 or not self.choices:
            return self._unmeasured(self.choices)
        calibration, count = self._calibration(self.sample), self.sensitivity_samples
        with seeded(self.seed):
            return measure_sensitivities(self.scheme, self.choices, calibration, count)

    @cached_property
    def problem(self) -> Problem:
        return self._problem(self.kept, self.sensitivities)

    def build(
        self, policy: Mapping[str, int], training: Training | None = None
    ) -> tuple[nn.Module, BitReport]:
        """The network with each free layer at its precision in `policy`."""
        if self._latest and self._latest[0] == policy and not training:
            return self._latest[1:]
        bits = self._bits(policy, self.kept)
        if not any(widths.any for widths in bits.values()):
            return clone(self.model), self._report(bits, policy, {})
        sample = self._enough if is_fine(x.weights for x in bits.values()) else self.sample
        network, history = self._assemble(bits, self.kept, self.scheme.layers, sample, training)
        report = replace(self._report(bits, policy, network.program.tensors), history=history)
        if self.energy:
            spent = sum(map(self.energy.hardware.energy_pj, self._count(network).layers))
            report = replace(
                report, achieved=spent / self.energy.original_pj, unit=self.energy.unit
            )
            # A policy for energy is checked by building it, just before it is built for use.
            self._latest = None if training else (policy, network, report)
        return network, report

    def _samples_within(self, macs: int) -> int:
        return macs // max(1, sum(x.macs for x in self.layers))

    @property
    def _needed(self) -> int:
        return min(_ENOUGH_SAMPLES, max(_FEWEST_SAMPLES, self._samples_within(_MOST_MACS)))

    @property
    def _enough(self) -> Sequence[Batch]:
        """Batches from all over the sample. Each expert sees only a part, so those take it all."""
        count = max(self._needed, self._samples_within(_MACS_PER_PASS))
        stride = 1 if self.program.routed else sum(map(len, self.sample)) // count
        places = enumerate(self.sample)
        return [x for place, x in places if not place % max(1, stride) or x.layout.is_packed]

    @cached_property
    def _evaluator(self) -> Evaluator:
        answering = max(2, _JUDGED_ANSWERS // self.task.answers_per_sample(self.sample[0]))
        count = max(min(self._needed // 2, answering), self._samples_within(_MACS_PER_PASS))
        return Evaluator(Calibration(self.program, self.sample, self.task, self.seed).last(count))

    def _calibration(self, sample: Sequence[Batch]) -> Calibration:
        return Calibration(self.scheme.program, sample, self.task, self.seed)

    @property
    def _widest(self) -> dict[str, QBits]:
        return self._bits({name: max(own) for name, own in self._choices({}).items()}, {})

    def _layers(self, kept: Kept) -> Sequence[Layer]:
        """What is kept has the scheme's names. Without any, the scheme need not be chosen yet."""
        return self.scheme.layers if kept else self.layers

    def _choices(self, kept: Kept) -> dict[str, dict[int, QBits]]:
        return {
            x.name: {bits: keeping(x, self._at(x, bits), kept) for bits in self._precisions}
            for x in self._layers(kept)
            if self._precisions and "bits_weights" not in x.overridden and x.weight not in kept
        }

    def _bits(self, policy: Mapping[str, int], kept: Kept) -> dict[str, QBits]:
        bits = {x.name: keeping(x, x.quantizer.bits, kept) for x in self._layers(kept)}
        choices = self._choices(kept)
        return bits | {name: choices[name][precision] for name, precision in policy.items()}

    def _has_room_for(self, kept: Kept) -> bool:
        """It may take what the widest precision leaves, or half of what the narrowest does."""
        if self._budget is None:
            return True
        least = self.sizes.smallest
        most = self.sizes.compression({name: max(own) for name, own in self.sizes.options.items()})
        room = max(self._budget - most, (self._budget - least) / 2, 0)
        return self._problem(kept).smallest <= max(least, min(least + room, self._budget))

    def _assemble(
        self,
        bits: Mapping[str, QBits],
        kept: Kept,
        layers: Sequence[Layer],
        sample: Sequence[Batch],
        training: Training | None = None,
    ) -> tuple[QuantizedNetwork, Sequence[Mapping[str, float]]]:
        plan, staged = self.scheme.staged(bits, kept)
        # Only integer products saturate. Another runtime may make those of a symmetric file.
        layers = [
            x if bits[x.name].activations or plan.symmetric else x.switched(full_range=True)
            for x in layers
        ]
        fit = checked_codes if isinstance(self.task, SequenceToSequence) else reconstruct
        staged = fit(self._calibration(sample), staged, layers, plan.weight_bits)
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

    def _at(self, layer: Layer, precision: int) -> QBits:
        bits = replace(layer.quantizer.bits, weights=precision)
        follows = self.objective.layer_activations and "bits_activations" not in layer.overridden
        return replace(bits, activations=precision) if follows else bits

    def _unmeasured(self, choices: Collection[str]) -> Sensitivities:
        nothing, (base, *others) = Outcome(0.0, 0.0), self._precisions or (FLOAT_BITS,)
        free = (layer for layer in self.layers if layer.name in choices)
        trials = (
            LayerTrials(x.name, x.elements, x.macs, dict.fromkeys(others, nothing)) for x in free
        )
        return Sensitivities(base, nothing, tuple(trials))

    def _weighed(self, kept: Kept, found: Sensitivities | None = None) -> Problem:
        """The problem in the objective's own unit."""
        choices, bits = self._choices(kept), self._bits({}, kept)
        fixed = [(x.elements, x.macs, bits[x.name]) for x in self.layers if x.name not in choices]
        return self.objective.problem(found or self._unmeasured(choices), choices, fixed)

    def _problem(self, kept: Kept, found: Sensitivities | None = None) -> Problem:
        problem, choices = self._weighed(kept, found), self._choices(kept)
        if not self.energy:
            return problem
        bits = self._bits({name: next(iter(own)) for name, own in choices.items()}, kept)
        network, _ = self._assemble(bits, kept, _only_rounded(self.layers), self.sample[:1])
        return self.energy.resize(problem, self.program, self._count(network), self.layers, choices)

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
            ones = None if codes is None else mean_set_bits(codes)
            layers.append(LayerBits(layer.name, layer.elements, bits[layer.name], ones))
        unit = "weight bits" if self.objective.budget == "weights" else "bit operations"
        achieved = self._weighed(self.kept).compression(policy)
        return BitReport(unit, achieved, tuple(layers), kept=describe_kept(self.scheme, self.kept))


def _has_narrow_inputs(quantizer: Quantizer) -> bool:
    overridden = (x.get("bits_activations") for x in quantizer.overrides.values())
    return any(
        bits and bits < ACTIVATION_BITS for bits in (quantizer.default.activations, *overridden)
    )


def _only_rounded(layers: Sequence[Layer]) -> list[Layer]:
    return [layer.switched(reconstruct=False) for layer in layers]
