"""Taking one network through each budget's stages, and measuring every stage."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from gnnprune.commands.inputs import NetworkAndData
from gnnprune.commands.quantized_training import build_quantized
from gnnprune.commands.terminal import say
from gnnprune.pipeline.prune_stage import Deployment, PruneStage
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.reports.breakdown import Breakdown, GraphNode, ranked_layers
from gnnprune.reports.machine import describe_machine
from gnnprune.reports.record import BudgetRun, Record, Stage
from gnnprune.results.networks import Pruned, Quantized, Result
from gnnprune.results.profiling import Profile, count_costs, gpu_time, with_layer_times
from gnnprune.results.saved import ONNX_FILE
from gnnprune.runs.folders import Run
from gnnprune.settings import EvaluateSettings
from pruning import (
    Analysis,
    Budget,
    Choice,
    Planner,
    Scorer,
    UnreachableBudget,
    WidthRules,
    retrain,
    seconds_per_epoch,
)
from quant import QuantizedNetwork, write_sensitivities
from trainloop import (
    InputError,
    Schedule,
    adopt_leaders_tensors,
    agreed,
    clone,
    device_of,
    is_leader,
    measure_quality,
    prefer_channels_last,
)


@dataclass(frozen=True)
class Sweep:
    subject: NetworkAndData
    analysis: Analysis
    scorer: Scorer
    shape: WidthRules
    target: Deployment
    settings: EvaluateSettings
    run: Run

    @cached_property
    def _planner(self) -> Planner:
        """One ranking serves all the budgets, which are of one kind."""
        price = self.analysis.price(self.settings.budgets[0][0])
        return Planner(self.analysis, agreed(lambda: self.scorer(self.analysis, price)), self.shape)

    @cached_property
    def _graph(self) -> list[GraphNode]:
        return ranked_layers(self._planner)

    @cached_property
    def _original(self) -> Profile:
        return with_layer_times(self._costs(self.analysis.model), self.settings.latency_batch)

    def announce_retraining(self, budgets: int) -> None:
        if (epochs := self.settings.retrain_epochs) and budgets:
            batches = self.subject.train.for_training(self.settings.batch_size)
            minutes = seconds_per_epoch(self.analysis.model, batches) * epochs * budgets / 60
            say(
                f"Retraining will take up to about {math.ceil(minutes)} min in all: "
                f"{epochs} epoch(s) for each of {budgets} budget(s). --retrain-epochs 0 skips it."
            )

    def start_record(self, scorer_name: str) -> Record:
        model, costs = self.analysis.model, self._original
        original = self._measure("original", model, costs, self.analysis.coupling.count)
        return Record(
            network=str(self.settings.net),
            weights=str(self.subject.weights),
            data=self.subject.describe_data(),
            scorer=scorer_name,
            machine=describe_machine(device_of(model)),
            timing=f"median per sample at batch {self.settings.latency_batch}, and the distance "
            "between the quartiles; CPU: ONNX Runtime on one thread; GPU: PyTorch",
            energy_model=costs.hardware,
            uncounted=costs.uncounted,
            original=original,
        )

    def run_budget(self, budget: Budget) -> BudgetRun:
        settings, name = self.settings, f"{budget.kind}-{budget.value}"
        try:
            stage = PruneStage(self._planner, budget, self.target)
            choice = agreed(lambda: self._choice(stage, name)) if budget.is_measured else None
            pruned = stage.run(self.subject.origin, choice)
        except UnreachableBudget as error:
            say(str(error))
            return BudgetRun(budget, None, error=str(error))
        adopt_leaders_tensors(pruned.model)
        channels, costs = pruned.cut.channels[1], self._costs(pruned.model)
        stages = {"pruned": self._measure(f"{name} pruned", pruned.model, costs, channels)}
        if settings.retrain_epochs:
            pruned = self._retrained(pruned, name)
            costs = self._costs(pruned.model)
            stages["retrained"] = self._measure(f"{name} retrained", pruned.model, costs, channels)
        _write(pruned, self.run.folder / name / "pruned")

        last, refusal = costs, None
        tiny = self._quantized(pruned, name) if settings.precisions else None
        if isinstance(tiny, InputError):
            say(refusal := str(tiny))
        elif tiny:
            last = self._costs(tiny.model)
            stages["quantized"] = self._measure(f"{name} quantized", tiny.model, last, channels)
            _write(tiny, self.run.folder / name / "quantized")

        timed = with_layer_times(costs, settings.latency_batch)
        layers = Breakdown.of(self._graph, pruned.cut, self._original, timed, last)
        layers.write(self.run.folder / name)
        chosen = pruned.cut.choice
        achieved = chosen.achieved
        if budget.kind == "energy" and not refusal:
            achieved = last.energy_pj / self._original.energy_pj
        basis, branches = chosen.basis or None, len(chosen.branches)
        return BudgetRun(budget, name, stages, refusal, achieved, basis, branches)

    def _choice(self, stage: PruneStage, name: str) -> Choice:
        """A resumed run must go on with the widths that it had, whatever a new timing would say."""
        path = self.run.checkpoint(f"{name}-choice")
        if not path.exists():
            stage.choose().write(path)
        return Choice.read(path)

    def _quantized(self, pruned: Pruned, name: str) -> Quantized | InputError:
        """The result, or the reason why no bits meet the budget. The sweep then goes on."""
        settings = self.settings
        job = QuantizeStage.start(
            pruned, self.analysis.sample, settings, energy=pruned.energy, seed=settings.seed
        )
        try:
            policy = agreed(job.best_policy)
            job.quantizing.sensitivities = agreed(lambda: job.quantizing.sensitivities)
        except InputError as error:
            return error
        tiny = build_quantized(job, policy, self.subject, self.run, name)
        adopt_leaders_tensors(tiny.model)
        write_sensitivities(self.run.folder / name, tiny.sensitivities)
        return tiny

    def _retrained(self, pruned: Pruned, name: str) -> Pruned:
        settings = self.settings
        model = retrain(
            pruned.model,
            pruned.original,
            self.subject.train.for_training(settings.batch_size),
            pruned.signature.example,
            Schedule(settings.retrain_epochs, settings.retrain_lr, decay=settings.retrain_decay),
            taps=pruned.cut.taps,
            seed=settings.seed,
            checkpoint=self.run.checkpoint(name),
        )
        return replace(pruned, model=model)

    def _costs(self, model: nn.Module) -> Profile:
        costs = count_costs(model, self.analysis.sample, self.target.hardware)
        batch = self.settings.latency_batch
        return replace(costs, gpu_ms=gpu_time(model, self.analysis.signature, batch))

    def _measure(self, label: str, model: nn.Module, costs: Profile, channels: int) -> Stage:
        if not isinstance(model, QuantizedNetwork):
            model = clone(model)
            prefer_channels_last(model, self.analysis.signature.example)
        quality = measure_quality(model, self.subject.test.own_share(), f"testing {label}")
        say(f"{label}: {quality.accuracy:.2f}%")
        return Stage(
            accuracy=quality.accuracy,
            loss=quality.loss if math.isfinite(quality.loss) else None,
            channels=channels,
            params=costs.params,
            macs=costs.macs,
            bytes=costs.bytes,
            energy_pj=costs.energy_pj,
            gpu_ms=costs.gpu_ms,
        )


def _write(result: Result, folder: Path) -> None:
    if is_leader():
        result.save(folder)
        result.export_onnx(folder / ONNX_FILE)
