"""What each scorer's cut costs: the KL divergence from the original on test samples, after refit.

The figures are means over seeds, which draw the calibration samples. `trained` is the GNN that
`train.py` gives on this network.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from gnnprune.opening.inputs import open_inputs
from gnnprune.pipeline.scoring import find_scorer, fit_scorer
from gnnprune.settings.common import DEFAULT_CALIBRATION, Common
from gnnprune.settings.training import ScorerSettings
from pruning.core.calibration import Calibration
from pruning.core.evaluator import Evaluator
from pruning.recovery.trials import Trials
from pruning.search.choice import cut_to_limit


def measure(given: argparse.Namespace, seed: int) -> Iterator[tuple[str, str, float]]:
    """Yields a scorer, a column and a figure. A scorer's CPU time includes its statistics."""
    options = ("net", "weights", "data", "max_length", "calibration", "test_samples")
    inputs = open_inputs(Common(**{x: getattr(given, x) for x in options}, seed=seed, split_seed=0))
    analysis = inputs.analyse()
    # The distance of a task with logits is their KL divergence at its own temperature.
    plain = type("Plain", (type(analysis.task),), {"temperature": 1.0})(**vars(analysis.task))
    tested = Evaluator(Calibration(analysis.program, list(inputs.test), plain))
    trials = Trials(analysis.calibration, tested, analysis.layers)
    cost, price, known = analysis.cost("macs"), analysis.price("macs"), dict[bytes, float]()
    start = time.process_time()
    analysis.statistics  # noqa: B018 - it is computed once, here
    shared = time.process_time() - start

    for name in given.scorers:
        start = time.process_time()
        is_trained = name == "trained"
        scorer = (
            fit_scorer([analysis], ScorerSettings()) if is_trained else find_scorer(name).scorer
        )
        scores = scorer(analysis, price)
        reads_samples = name != "l2" and getattr(scorer, "features", "") != "weights"
        yield name, "Seconds", time.process_time() - start + shared * reads_samples
        for budget in given.budgets:
            kept = cut_to_limit(scores, analysis.coupling, cost, budget * cost.total)
            if (key := kept.numpy().tobytes()) not in known:
                known[key] = trials.distance(analysis.edits(kept))
            yield name, f"At {budget:.0%}", known[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--net", "--weights", "--data"):
        parser.add_argument(name)
    for name in ("--max-length", "--test-samples"):
        parser.add_argument(name, type=int)
    parser.add_argument("--calibration", type=int, default=DEFAULT_CALIBRATION)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.5], help="of the MACs")
    parser.add_argument("--scorers", nargs="+", default=["residual", "measured", "trained"])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()

    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(given.seeds):
        for name, column, figure in measure(given, seed):
            figures[name][column].append(figure)
            print(f"Seed {seed}, {name}, {column.lower()}: {figure:.4g}", flush=True)
    rows = [
        {"Scorer": Path(name).stem} | {x: statistics.mean(values) for x, values in own.items()}
        for name, own in figures.items()
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    main()
