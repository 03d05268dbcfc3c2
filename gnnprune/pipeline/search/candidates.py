"""Making one candidate: cut, retrain, round, export and measure. The stages do the work."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.prune_stage import PruneStage
from gnnprune.pipeline.quantize_stage import distance_lost
from gnnprune.pipeline.retrain_stage import retrain_cut
from gnnprune.pipeline.search.aims import AIMS, PER_TOKEN
from gnnprune.pipeline.search.bounds import bound_of
from gnnprune.pipeline.search.curves import allowed_distance
from gnnprune.pipeline.search.files import FileJudge
from gnnprune.pipeline.search.steps import FOR_BITS, SearchStep
from gnnprune.reports.search import FLOAT, PLAIN_BITS, Candidate, Search, share_of_harm
from gnnprune.results.networks import Pruned, Result
from gnnprune.results.saved import ONNX_FILE
from graphs.ir.generation.stepwise import Stepwise
from graphs.runtime.generating import check_generates
from graphs.runtime.latency import measure_table
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.timing import Bench
from mlbase.modules import working_copy
from mlbase.quality.comparison import Comparison
from mlbase.ranks import adopt_leaders_tensors, is_leader
from pruning.core.budget import KINDS, Budget
from pruning.recovery.training.retraining import retraining_schedule
from pruning.search.choice import Choice
from quant.rounding.harm import Tolerance


@dataclass(frozen=True)
class _Cut:
    """A float network, with its quality after refit and after so many seconds of retraining.
    The refit was `quick` if it was a trial's."""

    pruned: Pruned
    refitted: Comparison
    retrained: float = 0.0
    quick: bool = False


class Made(NamedTuple):
    """A candidate's `result`, and the float network that it was rounded from."""

    result: Result
    source: Result


@dataclass
class CandidateMaker:
    """Candidates' files go into `folder`, and so do checkpoints if it `resumes`. `stage` is None
    until the network is analysed. Only rank 0 makes candidates. The others join it in `retrain`.
    If it is `hurried`, 8-bit weights take their nearest codes.
    """

    driver: Driver
    train: Iterable[Any]
    judge: FileJudge
    folder: Path
    resumes: bool
    stage: PruneStage | None = None
    hurried: bool = False
    _latest: _Cut | None = field(default=None, init=False)

    @classmethod
    def start(
        cls,
        driver: Driver,
        train: Iterable[Any],
        minimize: str,
        folder: Path,
        *,
        resumes: bool = False,
    ) -> "CandidateMaker":
        place, original, captured = driver.deployment, file_of(folder, 0), None
        # Another machine's table has the times of whole sequences.
        if generating := None if place.table else driver.generating:
            check_generates(stepwise := Stepwise.of(driver.original, driver.signature, generating))
            captured = stepwise.whole
        judge = FileJudge(
            driver.meter(),
            PER_TOKEN if generating and minimize == "latency" else AIMS[minimize],
            driver.sample.batches,
            place.hardware,
            place.bench.batch,
            original,
            table.whole_ms / table.batch if (table := place.table) else None,
            generating,
            captured,
        )
        if table:
            # Now, since the search would only note a misfit, and go on without cuts.
            table.check_covers(driver.analysis.program)
        return cls(driver, train, judge, folder, resumes)

    @cached_property
    def original(self) -> Result:
        return Result(working_copy(self.driver.original), self.driver.signature, self.driver.origin)

    def score(self, base_file: Path, *, integer: bool) -> None:
        """Once for all cuts. Under a budget of time, widths follow the `base_file`'s layers."""
        stage = self._stage
        if self._budget(1.0).kind == "latency" and not stage.deployment.table:
            bench = Bench(batch=self.judge.latency_batch)
            whole = Runtime(base_file).stopwatch(
                stage.analysis.signature.example.resized(bench.batch)
            )
            table = measure_table(stage.analysis.program, bench, whole, integer)
            self.stage = stage = replace(stage, deployment=replace(stage.deployment, table=table))
        stage.planner(budget := self._budget(1.0))
        if budget.is_measured and stage.analysis.removes_channels:
            # Now, so that it counts as no part of the first cut's time.
            stage.analysis.branch_losses  # noqa: B018

    def cut(self, step: SearchStep, place: int) -> Choice:
        """The float network that the step starts from becomes the latest."""
        latest, budget = self._latest, self._budget(step.kept)
        if latest and step.continues:
            return latest.pruned.cut.choice
        choice = self._stage.choice(budget, self._checkpoint(f"candidate-{place}-choice"))
        # Widths move in steps, so two aims may give one network.
        is_usable = latest and not latest.retrained and latest.quick <= step.trial
        if not (latest and is_usable and _same(latest.pruned.cut.choice, choice)):
            self._latest, is_costly = None, self._stage.is_costly(budget)
            pruned = self._stage.cut(budget, choice if is_costly else None, quick=step.trial)
            pruned = replace(pruned, validation=self.judge.meter.validation)
            self._latest = latest = _Cut(pruned, self.driver.quality(pruned.model), 0, step.trial)
        return latest.pruned.cut.choice

    def retrain(self, step: SearchStep, place: int, choice: Choice) -> None:
        """On every rank."""
        latest, validation = self._latest, self.judge.meter.validation
        if latest and is_leader():
            adopt_leaders_tensors((pruned := latest.pruned).model)
        else:
            pruned = self._stage.cut(self._budget(step.kept), choice, refit=False)
        pruned = retrain_cut(
            replace(pruned, validation=validation),
            self.train,
            self.driver.sample,
            retraining_schedule(seconds=step.seconds),
            checkpoint=self._checkpoint(f"candidate-{place}"),
        )
        if latest:
            self._latest = _Cut(pruned, latest.refitted, latest.retrained + step.seconds)

    def finish(self, step: SearchStep, file: Path, search: Search) -> tuple[Candidate, Made | None]:
        """The candidate, and what was made of it. Rounding mends nothing, so a cut that is beyond
        the budget in float gets no file. A cost that is not measured here is left out."""
        candidate, source = Candidate(step.kept, step.bits, trial=step.trial), self.original
        has_own_metric = self.judge.meter.validation.metric is not None
        allowed = 0 if has_own_metric else self.driver.sample.task.distance_at(search.max_drop)
        if step.kept < 1:
            assert self._latest
            source, refitted, retrained = (x := self._latest).pruned, x.refitted, x.retrained
            quality = self.driver.quality(source.model) if retrained else refitted
            source = replace(source, quality=quality)
            distances, bound = (refitted.distance, quality.distance), bound_of(quality)
            if not all(map(math.isfinite, distances)):
                raise ArithmeticError("its outputs cannot be compared with the original's")
            candidate = replace(
                candidate, retrained=retrained, distances=distances, quality=quality, bound=bound
            )
            if step.trial or bound is None or bound > search.max_drop:
                return candidate, None
            search = replace(search, tried=(*search.tried, candidate))
            allowed = allowed or allowed_distance(search, retrained=bool(retrained))
        result = self._rounded(source, step.bits, allowed) if step.bits < FLOAT else source
        self.judge.export(result, file)
        quality, is_predicted = (
            self.judge.quality(file),
            step.kept < 1 and self.driver.deployment.table,
        )
        cost = None if is_predicted else self.judge.cost(result, file)
        candidate = replace(
            candidate, quality=quality, bound=bound_of(quality), cost=cost, exported=True
        )
        candidate = replace(candidate, first_token_ms=self.judge.first_token_ms(file))
        return candidate, Made(replace(result, quality=quality), source)

    def _rounded(self, source: Result, bits: float, allowed: float) -> Result:
        """Floats are slow, so none are kept for harm that the `allowed` distance has room for."""
        bits, share = min(bits, PLAIN_BITS), share_of_harm(bits)
        is_mixed = bits != int(bits)
        settings = replace(
            self.driver.deployment.quantization,
            precisions=self.judge.aim.precisions if is_mixed else (int(bits),),
            compression=bits / FLOAT if is_mixed else None,
        )
        if self.hurried and bits == PLAIN_BITS:
            settings = replace(settings, no_reconstruction=True)
        pruned = source if isinstance(source, Pruned) else None
        lost = distance_lost(pruned) if pruned else 0
        room = min(FOR_BITS * allowed, allowed - lost) if bits == PLAIN_BITS else 0
        tolerance = Tolerance(lost, max(0, room), share)
        stage = self.driver.rounding(pruned, settings=settings, tolerance=tolerance)
        return stage.build(stage.best_policy())

    def _checkpoint(self, name: str) -> Path | None:
        return self.folder / f"{name}.safetensors" if self.resumes else None

    def _budget(self, kept: float) -> Budget:
        """A config's sizes are chosen by counts alone."""
        kind = self.judge.aim.cut_by
        return Budget(KINDS[kind].priced_by if self.driver.rules.portable else kind, kept)

    @property
    def _stage(self) -> PruneStage:
        assert self.stage
        return self.stage


def _same(one: Choice, other: Choice) -> bool:
    are_alike = (one.branches, one.plans) == (other.branches, other.plans)
    return are_alike and torch.equal(one.kept, other.kept)


def file_of(folder: Path, place: int) -> Path:
    """A candidate's ONNX file. In a run, its saved result lies beside that."""
    return folder / f"candidate-{place}" / ONNX_FILE
