"""Test accuracy at a MAC budget, for our scorers and for Torch-Pruning, on the same checkpoint.

Each figure is kept in `--results`, so the run can resume, and can be extended by more options.
The table and the plot cover all that the folder holds for this network.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.pipeline.scoring import find_scorer, fit_scorer
from gnnprune.results.inspection import Inspection
from gnnprune.settings.common import Common
from gnnprune.settings.evaluation import EvaluateSettings
from gnnprune.settings.training import ScorerSettings
from mlbase.batches import Batch
from mlbase.devices import seeded
from mlbase.loop import TrainingStep, fit
from mlbase.modules import clone, prefer_channels_last
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.kinds.class_scores import cross_entropy
from mlbase.tasks.kinds.classification import Classification
from pruning.core.budget import Budget
from pruning.methods.channels.analysis import Analysis
from pruning.recovery.training.retraining import retrain, retraining_schedule
from pruning.search.cutting import prune_by
from pruning.search.planning import Planner

from any_network import count_macs
from peer import CRITERIA, output_layers, prune_in_steps

PEER = "Torch-Pruning"
READY = ("fisher", "residual", "bundled")
_FULL = ScorerSettings(features="full")
TRAINED: dict[str, dict[str, Any]] = {
    "gnn": {},
    "gnn-no-edges": {"no_edges": True},
    "gnn-use-temp": {"use_temp": True},
    "gnn-use-steps": {"use_steps": True},
    "gnn-classic": {
        **{"features": "basic", "gates": "soft", "sparsity": "classic", "data_term": "labels"},
        **{"epochs": 35, "steps": 1, "lr": 3e-4},
    },
}
_PEER_RATES = (0.003, 0.01, 0.03)
_VALIDATION = 1000


class Trial:
    """One network and seed. A thousand training images validate the peer's settings."""

    def __init__(self, inputs: NetworkAndData) -> None:
        self.inputs, self.analysis = inputs, inputs.analyse()
        self.train = replace(inputs.train, mirror=True).for_training(EvaluateSettings.batch_size)
        self.validation = inputs.train.sample(_VALIDATION, inputs.settings.seed + 1000)
        self.scores = cache(self._scores)

    def _scores(self, method: str) -> Tensor:
        scorer = (
            find_scorer(method)
            if method in READY
            else fit_scorer([self.analysis], replace(_FULL, **TRAINED[method]))
        )
        return scorer(self.analysis, self.analysis.price("macs"))

    def ours(self, method: str, kept: float, epochs: int, checkpoint: Path) -> nn.Module:
        analysis = self.analysis
        planner, budget = Planner(analysis, self.scores(method)), Budget("macs", kept)
        model, cut = prune_by(analysis, partial(planner.choose, budget), budget)
        if not epochs:
            return model
        return retrain(
            model,
            analysis.model,
            self.train,
            analysis.signature.example,
            retraining_schedule(epochs, lr=EvaluateSettings.retrain_lr),
            task=analysis.task,
            taps=cut.taps,
            seed=analysis.seed,
            checkpoint=checkpoint,
        )

    def peer(self, kept: float, epochs: int) -> nn.Module:
        cuts = (partial(_peer_cut, self.analysis, criterion, kept) for criterion in CRITERIA)
        model = self._best(*cuts)
        return (
            self._best(*(partial(self._tuned, model, epochs, r) for r in _PEER_RATES))
            if epochs
            else model
        )

    def _best(self, *builders: Callable[[], nn.Module]) -> nn.Module:
        candidates = (build() for build in builders)
        return max(
            candidates, key=lambda model: Classification().measure(model, self.validation).value
        )

    def _tuned(self, model: nn.Module, epochs: int, rate: float) -> nn.Module:
        model = clone(model)

        def objective(batch: Batch, _: TrainingStep) -> dict[str, Tensor]:
            return {"loss": cross_entropy(batch.feed(model), batch.target)}

        fit(model, objective, self.train, Schedule(epochs, rate), seed=self.analysis.seed)
        return model


def _peer_cut(analysis: Analysis, criterion: str, kept: float) -> nn.Module:
    """A global ranking inside the residual blocks, then new batch norm statistics."""
    model, example = clone(analysis.model), analysis.signature.example
    streams = [
        name for g in Inspection.of(analysis).groups if len(g.layers) > 1 for name in g.layers
    ]
    ignored = [*map(model.get_submodule, streams), *output_layers(model, example.args[0])]
    limit = kept * count_macs(model, example.args[0])
    with seeded(analysis.seed):
        prune_in_steps(
            model,
            example.args[0],
            lambda: count_macs(model, example.args[0]) <= limit,
            steps=90,
            ignored=ignored,
            criterion=criterion,
            global_pruning=True,
        )
    torch.optim.swa_utils.update_bn([batch.args[0] for batch in analysis.sample], model)
    return model.to(memory_format=torch.channels_last)


def measure(options: argparse.Namespace, folder: Path) -> None:
    @cache
    def trial(seed: int) -> Trial:
        names = {
            name: getattr(options, name)
            for name in ("net", "weights", "data", "mean", "std", "calibration")
        }
        return Trial(open_inputs(Common(**names, seed=seed)))

    runs = product(range(options.seeds), options.methods, options.budgets, options.epochs)
    for seed, method, kept, epochs in [(0, "original", 1.0, 0), *runs]:
        file = folder / f"{method}_{kept}_{epochs}_{seed}.json"
        if file.exists():
            continue
        start, this = time.perf_counter(), trial(seed)
        if method == "original":
            model = clone(this.analysis.model)
        elif method == PEER:
            model = this.peer(kept, epochs)
        else:
            model = this.ours(method, kept, epochs, file.with_suffix(".safetensors"))
        seconds = time.perf_counter() - start
        prefer_channels_last(model, this.analysis.signature.example)
        accuracy = Classification().measure(model, this.inputs.test).value
        figures = {"accuracy": accuracy, "seconds": seconds}
        figures["test_seconds"] = time.perf_counter() - start - seconds
        file.write_text(json.dumps({"run": [method, kept, epochs], **figures}))
        print(file.stem, figures, flush=True)


def report(folder: Path) -> str:
    """The mean over seeds, with their range where there are several."""
    seen = defaultdict(list)
    for file in sorted(folder.glob("*.json")):
        content = json.loads(file.read_text())
        seen[tuple(content["run"])].append(content["accuracy"])
    [original] = seen.pop(("original", 1.0, 0))
    methods = [m for m in (PEER, *READY, *TRAINED) if any(run[0] == m for run in seen)]
    columns = sorted({run[1:] for run in seen}, key=lambda column: (column[1], -column[0]))

    def cell(values: list[float]) -> str:
        span = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
        return f"{statistics.mean(values):.2f}{span}" if values else ""

    titles = (f"{kept:.0%} of the MACs" + f", {n} epoch(s)" * (n > 0) for kept, n in columns)
    rows = [[f"{folder.name}, {original:.2f}", *titles], ["---"] * (1 + len(columns))]
    rows += [[m, *(cell(seen.get((m, *column), [])) for column in columns)] for m in methods]

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(original, color="grey", linestyle=":", label="original")
    for method in methods:
        points = sorted(
            (100 * k, statistics.mean(v)) for (m, k, n), v in seen.items() if (m, n) == (method, 0)
        )
        axes.plot(*zip(*points, strict=True), "o-", label=method)
    axes.set(
        xlabel="MACs kept, %", ylabel="test accuracy, %", title=f"{folder.name}, no retraining"
    )
    axes.legend()
    figure.savefig(folder / "accuracy.png", dpi=100)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--data", required=True)
    for option in ("--mean", "--std"):
        parser.add_argument(option, nargs="+", type=float)
    parser.add_argument("--calibration", type=int, default=Common.calibration)
    parser.add_argument(
        "--methods", nargs="+", choices=(PEER, *READY, *TRAINED), default=(PEER, *READY)
    )
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.5])
    parser.add_argument("--epochs", nargs="+", type=int, default=[0])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("runs/accuracy"))
    chosen = parser.parse_args()
    results = chosen.results / chosen.net.rpartition(":")[2]
    results.mkdir(parents=True, exist_ok=True)
    measure(chosen, results)
    print(report(results))
