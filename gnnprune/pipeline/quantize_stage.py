"""From a float network, pruned or not, to a quantized one."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from torch import nn

from gnnprune.pipeline.sample import Sample
from gnnprune.portable.generate import with_generate
from gnnprune.results.networks import Pruned, Quantized, float_module
from gnnprune.results.saved import Origin, describe_sizes
from gnnprune.settings.quantization import AllocationSettings, QuantizationSettings
from graphs.ir.tracing.capture import NotCapturable
from graphs.ir.tracing.parts import task_of_parts
from mlbase.errors import InputError
from mlbase.modules import named_tensors
from mlbase.ranks import adopt_leaders_tensors, agreed
from pruning.core.budget import meet
from pruning.stubs import stubs_in
from quant.bits.allocation import allocate
from quant.bits.energy_limit import EnergyLimit
from quant.bits.objective import Objective
from quant.network.overrides import read_overrides
from quant.network.quantizer import Quantizer
from quant.part_planning import PartsPlanner
from quant.planning import BitPlanner
from quant.rounding.harm import Tolerance
from quant.rounding.schemes import Grids
from quant.rounding.training import Training

Planner = TypeVar("Planner", bound=BitPlanner | PartsPlanner)


def objective_of(settings: AllocationSettings) -> Objective:
    return Objective(settings.ip_method, settings.ip_budget, settings.layer_activations)


def quantizer_of(settings: QuantizationSettings) -> Quantizer:
    return Quantizer(overrides=read_overrides(settings.overrides) if settings.overrides else None)


def distance_lost(source: Pruned | nn.Module) -> float:
    distance = source.quality.distance if isinstance(source, Pruned) and source.quality else 0
    return distance if math.isfinite(distance) else 0


@dataclass(frozen=True)
class QuantizeStage(Generic[Planner]):
    """One float network, ready to be quantized under any policy."""

    planner: Planner
    settings: QuantizationSettings
    origin: Origin
    source: Pruned | None

    @classmethod
    def start(
        cls,
        source: Pruned | nn.Module,
        sample: Sample,
        settings: QuantizationSettings,
        *,
        quantizer: Quantizer | None = None,
        origin: Origin | None = None,
        energy: EnergyLimit | None = None,
        or_parts: bool = False,
        tolerance: Tolerance | None = None,
    ) -> "QuantizeStage[Any]":
        """With `or_parts`, a network that cannot be captured whole is quantized in
        parts. Energy and training need the whole."""
        model, quantizer = float_module(source), quantizer or quantizer_of(settings)
        if isinstance(source, Pruned) and stubs_in(model):
            # A pattern may be for a layer that the cut removed, but not for one that never was.
            names = [*named_tensors(whole := source.original), *dict(whole.named_modules())]
            quantizer.check_all_used(names, is_cut=bool(stubs_in(whole)))
        plan = partial(
            BitPlanner,
            precisions=settings.precisions,
            objective=objective_of(settings),
            reconstruction=not settings.no_reconstruction,
            seed=sample.seed,
            grids=Grids(settings.activation_scales, settings.symmetric, settings.block_size),
            compression=min(filter(None, settings.targets), default=None),
        )
        planner: Any
        try:
            options: dict[str, Any] = {
                "energy": energy,
                "task": sample.task,
                "tolerance": tolerance or Tolerance(distance_lost(source)),
            }
            planner = plan(model, sample.batches, quantizer, **options)
        except NotCapturable as why:
            if not or_parts:
                raise
            if energy or settings.training_epochs:
                need = "A budget of energy" if energy else "Training"
                raise InputError(f"{need} needs a network that is captured whole. {why}") from why
            task, plan = task_of_parts(sample.task, None, str(why)), partial(plan, task="outputs")
            planner = PartsPlanner(model, sample.batches, quantizer, plan, why, task, sample.seed)
        pruned = source if isinstance(source, Pruned) else None
        return cls(planner, settings, pruned.origin if pruned else origin or Origin(), pruned)

    @property
    def asked(self) -> float | None:
        return self.planner.energy.fraction if self.planner.energy else self.settings.target

    def best_policy(self) -> dict[str, int]:
        planner, asked = self.planner, self.asked or 1.0
        planner.sizes.room(asked)
        if not planner.energy:
            return allocate(planner.problem, asked)

        def plan(aim: float) -> tuple[dict[str, int], float]:
            policy = allocate(planner.problem, max(aim, planner.problem.smallest))
            return policy, planner.problem.compression(policy)

        # Zeros and set bits, which some hardware models count, show only in the real network.
        policy, spent = meet(asked, plan, lambda x: planner.build(x)[1].achieved, fills=False)
        if spent > asked:
            raise InputError(f"An energy fraction of {asked:g} cannot be met: {spent:.4g} is left.")
        return policy

    def agreed_policy(self) -> dict[str, int]:
        """`best_policy`, which rank 0 measures and solves for all."""
        policy = agreed(self.best_policy)
        self.planner.kept = agreed(lambda: self.planner.kept)
        self.planner.sensitivities = agreed(lambda: self.planner.sensitivities)
        return policy

    def build(self, policy: Mapping[str, int], training: Training | None = None) -> Quantized:
        """`training` gives the data for it. The settings say how long and how sparse."""
        settings, planner = self.settings, self.planner
        if training:
            epochs, penalty = settings.training_epochs, settings.bit_sparsity
            training = replace(training, epochs=epochs, bit_sparsity=penalty, seed=planner.seed)
        network, report = planner.build(policy, training)
        adopt_leaders_tensors(network)
        if (
            training
            and (limit := planner.energy)
            and agreed(lambda: report.achieved > limit.fraction)
        ):
            warnings.warn(
                f"Training raised the energy to {report.achieved:.4g}, which is over the budget, "
                "so the result is the network before training.",
                stacklevel=2,
            )
            return self.build(policy)
        with_generate(network, (sizes := describe_sizes(planner.model))["transformers"])
        return Quantized(
            network,
            planner.signature,
            self.origin,
            report,
            self.asked,
            planner.sensitivities,
            sizes,
            self.source.cut if self.source else None,
            planner.task,
        )
