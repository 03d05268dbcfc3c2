"""Setting a search up, for the API and for the command alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from energy.hardware import HardwareModel
from gnnprune.pipeline.prune_stage import Deployment, PruneStage, analyse_model
from gnnprune.pipeline.quality import meter_for
from gnnprune.pipeline.sample import Sample
from gnnprune.pipeline.scoring import NamedScorer
from gnnprune.pipeline.search.aims import AIMS
from gnnprune.pipeline.search.files import FileJudge
from gnnprune.pipeline.search.searching import Searcher, file_of
from gnnprune.pipeline.search.trials import Workshop
from gnnprune.reports.search import Search
from gnnprune.results.networks import Result
from gnnprune.results.saved import Origin
from gnnprune.settings.quantization import QuantizationSettings
from graphs.ir.signature import Signature
from graphs.runtime.timing import Bench
from mlbase.modules import working_copy
from mlbase.quality.meter import Validation
from pruning.methods.channels.analysis import Analysis
from pruning.methods.channels.protection import LayerRatios, Protection
from pruning.search.planning import WidthRules


@dataclass(frozen=True)
class CutRules:
    """What every cut of a search keeps to."""

    scorer: NamedScorer
    widths: WidthRules = field(default_factory=WidthRules)
    keep: Sequence[str] = ()
    max_layer_ratio: LayerRatios = None

    def check(self, model: nn.Module) -> None:
        """Now, since the search would only note a mistake here, and go on without cuts."""
        Protection.of(model, self.keep, self.max_layer_ratio)


@dataclass(frozen=True)
class SearchJob:
    """`train` is for retraining. Of `rounding`, the search sets the precisions and compression.
    Without an `analysis`, it makes one when it first needs it."""

    model: nn.Module
    calibration: Sample
    train: Iterable[Any]
    validation: Validation
    rules: CutRules
    rounding: QuantizationSettings
    hardware: HardwareModel
    latency_batch: int = 1
    origin: Origin = field(default_factory=Origin)
    analysis: Analysis | None = None

    def searcher(
        self,
        search: Search,
        folder: Path,
        time_limit: float,
        started: float,
        tell: Callable[[str], None] | None = None,
    ) -> Searcher:
        """With someone to `tell`, it is a run that can be resumed from its `folder`."""
        drawn, signature = self.calibration, Signature.of(self.calibration.batches)
        judge = FileJudge(
            meter_for(self.model, signature.example, drawn.task, self.validation),
            AIMS[search.minimize],
            drawn.batches,
            self.hardware,
            self.latency_batch,
            file_of(folder, 0),
        )
        workshop = Workshop(
            Result(working_copy(self.model), signature, self.origin),
            drawn,
            self.train,
            judge,
            self.rounding,
            lambda name: folder / f"{name}.safetensors" if tell else None,
        )
        return Searcher(search, workshop, self._stage, folder, time_limit, started, tell)

    def _stage(self) -> PruneStage:
        rules, bench = self.rules, Bench(batch=self.latency_batch)
        analysis = self.analysis or analyse_model(
            self.model, self.calibration, rules.keep, rules.max_layer_ratio
        )
        deployment = Deployment(bench, None, self.hardware, self.rounding)
        return PruneStage(analysis, rules.scorer, rules.widths, deployment, self.origin)
