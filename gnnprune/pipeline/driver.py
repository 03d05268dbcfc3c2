"""The stages for one network and its data. The API, the commands and the search all go by it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from gnnprune.pipeline.prune_stage import CutRules, Deployment, PruneStage
from gnnprune.pipeline.quality import compared_parts, meter_for
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.pipeline.retrain_stage import retrain_cut
from gnnprune.pipeline.sample import Sample
from gnnprune.results.networks import Pruned, Quantized, Result
from gnnprune.results.saved import Origin
from graphs.ir.generation.stepwise import Generating
from graphs.ir.program import Part
from graphs.ir.signature import Signature
from graphs.ir.tracing.parts import as_captured
from mlbase.errors import InputError
from mlbase.modules import fastest_copy
from mlbase.optimizing.schedule import Schedule
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.tasks.kinds.language import NextToken
from pruning.core.budget import Budget
from pruning.methods.channels.analysis import Analysis
from quant.network.parts import quantized_parts
from quant.rounding.training import Training

Measured = TypeVar("Measured", bound=Result)


@dataclass(frozen=True)
class Driver:
    """Stages fit on the `sample`, and each result is measured on the `validation` beside the
    `original`. The analysis and the original's outputs are made once, when first needed."""

    original: nn.Module
    sample: Sample
    validation: Validation
    rules: CutRules = field(default_factory=CutRules)
    deployment: Deployment = field(default_factory=Deployment)
    origin: Origin = field(default_factory=Origin)
    _meters: dict[tuple[Part, ...], QualityMeter] = field(default_factory=dict, init=False)

    @cached_property
    def analysis(self) -> Analysis:
        return self.rules.analyse(self.original, self.sample)

    @cached_property
    def pruning(self) -> PruneStage:
        bench = replace(self.deployment.bench, generating=self.generating)
        return PruneStage(
            self.analysis, self.rules, replace(self.deployment, bench=bench), self.origin
        )

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(self.sample.batches)

    @cached_property
    def generating(self) -> Generating | None:
        """Its cache, if the model is judged as one that generates, and is timed by the token."""
        companions = self.origin.companions
        is_judged = companions and isinstance(self.sample.task, NextToken)
        return companions.generating if companions and is_judged else None

    def prune(self, budget: Budget, checkpoint: Path | None = None) -> Pruned:
        pruned = replace(self.pruning.run(budget, checkpoint), validation=self.validation)
        return self.measured(replace(pruned, task=self.sample.task), pruned.parts)

    def retrain(
        self, pruned: Pruned, data: Iterable[Any], schedule: Schedule, **options: Any
    ) -> Pruned:
        """`options` are those of `retrain_cut`."""
        pruned = replace(pruned, validation=self.validation)
        return self.measured(
            retrain_cut(pruned, data, self.sample, schedule, **options), pruned.parts
        )

    def rounding(self, source: Pruned | None = None, **options: Any) -> QuantizeStage[Any]:
        """Of a cut, or else of the original. `options` are those of `QuantizeStage.start`."""
        options = {"settings": self.deployment.quantization, "origin": self.origin, **options}
        options.setdefault("energy", source.energy if source else None)
        return QuantizeStage.start(source or self.original, self.sample, **options)

    def quantize(
        self, stage: QuantizeStage[Any], policy: Mapping[str, int], training: Training | None = None
    ) -> Quantized:
        return self.measured(stage.build(policy, training), stage.planner.parts)

    def meter(self, parts: Sequence[Part] = ()) -> QualityMeter:
        if (key := tuple(parts)) not in self._meters:
            example, task = self.signature.example, self.sample.task
            self._meters[key] = meter_for(self.original, example, task, self.validation, parts)
        return self._meters[key]

    def check_validation(self, parts: Sequence[Part] = ()) -> None:
        """Measure the original, so that what is wrong with the samples shows before the work. No
        stage needs the labels of its own data, so those may be of another task."""
        try:
            self.meter(parts).of_original()
        except InputError as error:
            if self.validation.source == "validation" or self.validation.metric is not None:
                raise
            self.meter(parts).ignore_labels(str(error))

    def quality(self, model: nn.Module, parts: Sequence[Part] = ()) -> Comparison:
        # A quantized network runs as it is.
        model = model if quantized_parts(model) else fastest_copy(model, self.signature.example)
        compared = compared_parts(parts, self.sample.task, self.validation)
        return self.meter(parts).of_module(as_captured(model, compared))

    def measured(self, result: Measured, parts: Sequence[Part] = ()) -> Measured:
        return replace(result, quality=self.quality(result.model, parts))
