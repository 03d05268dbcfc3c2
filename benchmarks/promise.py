"""How often the search's bound keeps its promise, over random splits of the test data.

A ladder of cuts is made once, and their outputs are kept in `--out`. In each split, the deepest cut
whose bound is within the budget is chosen on some samples, and its drop is counted on all the rest.
"""

import argparse
import statistics
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tabulate import tabulate
from torch import Tensor, nn

import gnnprune
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.pipeline.search.bounds import bound_of
from gnnprune.settings.common import Common
from mlbase.batches import Batch, float_outputs
from mlbase.modules import fastest_copy
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.tasks.kinds.classification import Classification


@torch.no_grad()
def outputs_of(inputs: NetworkAndData, budgets: list[float]) -> dict[str, Tensor]:
    """The labels, and the logits by the share of the MACs that is kept."""
    test, train = list(inputs.test), inputs.train.for_training(64)
    cuts = gnnprune.prune(inputs.model, train, max_macs=budgets, validation=test[:1])
    found = {"labels": torch.cat([batch.target for batch in test])}
    for kept, model in zip([1, *budgets], [inputs.model, *(x.model for x in cuts)], strict=True):
        fast = fastest_copy(model, test[0])
        found[str(kept)] = torch.cat([float_outputs(batch.feed(fast))[0] for batch in test])
    return found


def compared(old: Tensor, new: Tensor, labels: Tensor) -> Comparison:
    meter = QualityMeter(nn.Identity(), Classification(), Validation([Batch((old,), {}, labels)]))
    return meter.of_runner(lambda *_: new, "")


def summary(found: dict[str, Tensor], size: int, max_drop: float, splits: int) -> dict[str, float]:
    labels, old = found["labels"], found["1"]
    cuts, rows = sorted(found.keys() - {"labels", "1"}, key=float), []
    for seed in range(splits):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        seen, rest = order[:size], order[size:]
        bounds = (bound_of(compared(old[seen], found[x][seen], labels[seen])) for x in cuts)
        within = (x for x, y in zip(cuts, bounds, strict=True) if y is not None and y <= max_drop)
        kept = next(within, "1")
        before, after = (int((found[x].argmax(1) == labels)[rest].sum()) for x in ("1", kept))
        rows.append((float(kept), 100 * (before - after) / len(rest)))
    return {
        "Validation samples": size,
        "max_drop": max_drop,
        "Splits within it, %": 100 * statistics.mean(drop <= max_drop for _, drop in rows),
        "Mean MACs kept": statistics.mean(kept for kept, _ in rows),
        "Mean drop": statistics.mean(drop for _, drop in rows),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--net", "--weights", "--data"):
        parser.add_argument(name)
    ladder = [0.9, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5]
    parser.add_argument("--max-macs", type=float, nargs="+", default=ladder)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 2000])
    parser.add_argument("--max-drop", type=float, nargs="+", default=[1])
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--out", type=Path, required=True, help="a .safetensors file")
    given = parser.parse_args()
    if not given.out.exists():
        source = open_inputs(Common(given.net, given.weights, given.data))
        save_file(outputs_of(source, given.max_macs), given.out)
    logits = load_file(given.out)
    table = [summary(logits, n, x, given.splits) for n in given.sizes for x in given.max_drop]
    print(tabulate(table, "keys", "github", floatfmt=".3g"))
