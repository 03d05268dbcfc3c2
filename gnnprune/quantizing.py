"""From quantization settings to a network, for the API and the commands alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from gnnprune.results import Pruned, Quantized
from gnnprune.saved import Origin, describe_sizes
from gnnprune.settings import AllocationSettings, QuantizationSettings
from gnnprune.stages import float_module
from quant import Objective, Quantizer, Quantizing, Training, allocate, read_overrides
from trainloop import Batch, EpochBatches


def objective_of(settings: AllocationSettings) -> Objective:
    return Objective(settings.ip_method, settings.ip_budget, settings.layer_activations)


def quantizer_of(settings: QuantizationSettings) -> Quantizer:
    return Quantizer(overrides=read_overrides(settings.overrides) if settings.overrides else None)


@dataclass(frozen=True)
class QuantizationJob:
    """One float network, ready to be quantized under any policy."""

    quantizing: Quantizing
    settings: QuantizationSettings
    origin: Origin
    source: Pruned | None

    @classmethod
    def start(
        cls,
        source: Pruned | nn.Module,
        sample: Sequence[Batch],
        settings: QuantizationSettings,
        *,
        quantizer: Quantizer | None = None,
        origin: Origin | None = None,
        seed: int = 0,
    ) -> "QuantizationJob":
        quantizing = Quantizing(
            float_module(source),
            sample,
            quantizer or quantizer_of(settings),
            settings.precisions,
            objective_of(settings),
            reconstruction=not settings.no_reconstruction,
            seed=seed,
        )
        pruned = source if isinstance(source, Pruned) else None
        return cls(quantizing, settings, pruned.origin if pruned else origin or Origin(), pruned)

    def best_policy(self) -> dict[str, int]:
        compression = self.settings.target or 1.0
        self.quantizing.check_budget(compression)
        return allocate(self.quantizing.problem, compression)

    def build(
        self,
        policy: Mapping[str, int],
        batches: EpochBatches | None = None,
        checkpoint: Path | None = None,
    ) -> Quantized:
        """`batches` are for quantization-aware training, if the settings ask for any."""
        settings, quantizing, training = self.settings, self.quantizing, None
        if settings.training_epochs:
            assert batches is not None
            epochs, penalty = settings.training_epochs, settings.bit_sparsity
            training = Training(batches, epochs, penalty, quantizing.seed, checkpoint)
        network, report = quantizing.build(policy, training)
        return Quantized(
            network,
            quantizing.program.signature,
            self.origin,
            report,
            settings.target,
            quantizing.sensitivities,
            describe_sizes(quantizing.model),
            self.source.cut if self.source else None,
        )
