"""The stages in their order, for each budget: prune, retrain, quantize, and measure each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from gnnprune.data.rows import RowBatches
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.layer_figures import break_down, ranked_layers
from gnnprune.pipeline.measure_stage import MeasureStage, stage_of, with_cpu_times
from gnnprune.reports.record import RESULTS_FILE, BudgetRun, Record, folder_name
from gnnprune.reports.text import describe_quality
from gnnprune.results.networks import Pruned, Quantized, Result
from gnnprune.results.profiling import Profile
from gnnprune.results.saved import ONNX_FILE
from gnnprune.settings.evaluation import EvaluateSettings
from mlbase.errors import InputError
from mlbase.ranks import agreed, is_leader
from pruning.core.budget import Budget, UnreachableBudget
from pruning.recovery.training.retraining import retraining_schedule, seconds_per_epoch
from quant.bits.sensitivity_files import write_sensitivities
from quant.rounding.training import Training


class Workspace(Protocol):
    """Where a sweep writes, and finds what it needs to resume."""

    @property
    def folder(self) -> Path: ...

    def checkpoint(self, name: str) -> Path: ...


@dataclass(frozen=True)
class Sweep:
    """`train` is for retraining, and `quantized_training` gives a budget's data for that, if any.
    `tell` hears each figure and refusal as it comes."""

    driver: Driver
    measuring: MeasureStage
    train: RowBatches
    settings: EvaluateSettings
    workspace: Workspace
    quantized_training: Callable[[str], Training | None]
    tell: Callable[[str], None]

    def run(
        self, budgets: Sequence[Budget], refusals: Mapping[Budget, str], sources: Mapping[str, str]
    ) -> Record:
        """Run the budgets that the folder's record lacks. It is written again after each.
        `sources` name the network, weights, data and scorer."""
        folder = self.workspace.folder
        started = agreed(lambda: Record.read(folder) if (folder / RESULTS_FILE).exists() else None)
        remaining = budgets[len(started.runs) if started else 0 :]
        self._announce_retraining(sum(budget not in refusals for budget in remaining))
        if not (record := started):
            original = self.driver.meter().of_original()
            self.tell(f"original: {describe_quality(original.measurement)}")
            record = self.measuring.record(sources, original)
        record.write(folder)
        for budget in remaining:
            result = (
                BudgetRun(budget, None, error=refusals[budget])
                if budget in refusals
                else self._run_budget(budget)
            )
            record = replace(record, runs=(*record.runs, result)).with_scorer(sources["scorer"])
            record.write(folder)
        if is_leader():
            self.tell("Timing the ONNX files.")
            record = with_cpu_times(record, folder, self.measuring)
            record.write(folder)
        return record

    def _run_budget(self, budget: Budget) -> BudgetRun:
        settings, name = self.settings, folder_name(budget)
        folder, stages, costs = self.workspace.folder / name, {}, list[Profile]()
        try:
            pruned = self.driver.prune(budget, self.workspace.checkpoint(f"{name}-choice"))
        except UnreachableBudget as error:
            self.tell(str(error))
            return BudgetRun(budget, None, error=str(error))

        def record(stage: str, result: Result) -> None:
            assert result.quality
            self.tell(f"{name} {stage}: {describe_quality(result.quality.measurement)}")
            costs.append(self.measuring.costs(result.model))
            stages[stage] = stage_of(result.quality, costs[-1], pruned.cut.channels[1])

        record("pruned", pruned)
        if settings.retrain_epochs:
            lr = settings.retrain_lr if settings.retrain_opt == "sgd" else None
            schedule = retraining_schedule(settings.retrain_epochs, settings.retrain_time, lr)
            schedule = replace(schedule, decay=settings.retrain_decay)
            checkpoint = self.workspace.checkpoint(name)
            pruned = self.driver.retrain(pruned, self.train, schedule, checkpoint=checkpoint)
            self.tell(f"{name}: {pruned.retraining}")
            record("retrained", pruned)
        _write(pruned, folder / "pruned")
        if settings.portable and is_leader():
            pruned.save_pretrained(folder / "pretrained")
        in_float = self.measuring.with_layer_times(costs[-1])

        tiny, refusal = self._quantize(pruned, name) if settings.precisions else (None, None)
        if tiny:
            if tiny.quantization.note:
                self.tell(f"{name}: {tiny.quantization.note}")
            write_sensitivities(folder, tiny.sensitivities)
            record("quantized", tiny)
            _write(tiny, folder / "quantized")
        graph = ranked_layers(self.driver.pruning.planner(budget))
        break_down(graph, pruned.cut, self.measuring.original_costs, in_float, costs[-1]).write(
            folder
        )
        choice, achieved = pruned.cut.choice, (tiny or pruned).achieved
        run = BudgetRun(
            budget, name, stages, refusal, achieved, choice.basis or None, len(choice.branches)
        )
        kept_start = bool(pruned.retraining and pruned.retraining.kept_start)
        return replace(run, kept_start=kept_start)

    def _quantize(self, pruned: Pruned, name: str) -> tuple[Quantized | None, str | None]:
        """The result, or the reason why no bits meet the budget. The sweep then goes on."""
        stage = self.driver.rounding(pruned)
        try:
            policy = stage.agreed_policy()
        except InputError as error:
            self.tell(str(error))
            return None, str(error)
        return self.driver.quantize(stage, policy, self.quantized_training(name)), None

    def _announce_retraining(self, budgets: int) -> None:
        if (epochs := self.settings.retrain_epochs) and budgets and not self.settings.retrain_time:
            seconds = seconds_per_epoch(self.driver.original, self.train, self.driver.sample.task)
            minutes = math.ceil(seconds * epochs * budgets / 60)
            self.tell(
                f"Retraining will take up to about {minutes} min in all: "
                f"{epochs} epoch(s) for each of {budgets} budget(s). --retrain-epochs 0 skips it."
            )


def _write(result: Result, folder: Path) -> None:
    if is_leader():
        result.save(folder)
        result.export_onnx(folder / ONNX_FILE)
