"""Test accuracy at one estimated energy: channels and bits together, and each of them alone."""

import argparse

import gnnprune
from energy.hardware import BitAwareModel
from gnnprune.opening.inputs import open_inputs
from gnnprune.results.networks import Result
from gnnprune.results.profiling import count_costs
from gnnprune.settings.common import Common
from gnnprune.settings.evaluation import ENERGY_PRECISIONS
from mlbase.tasks.kinds.classification import Classification

METHODS = ("together", "quantizing", "pruning", "pruning-8-bits")


def compare(settings: Common, budgets: list[float], methods: list[str]) -> None:
    inputs = open_inputs(settings)
    model, sample = inputs.model, inputs.sample()

    def build(method: str, budget: float) -> Result:
        if method == "quantizing":
            return gnnprune.quantize(model, sample, max_energy=budget)
        precisions = {"together": ENERGY_PRECISIONS, "pruning": (), "pruning-8-bits": (8,)}[method]
        small = gnnprune.prune(model, sample, max_energy=budget, precisions=precisions)
        return gnnprune.quantize(small, sample) if precisions else small

    original = count_costs(model, sample, BitAwareModel())
    print("| Budget | Method | Energy | MACs | Mean bits | Accuracy |")
    for budget in budgets:
        for method in methods:
            try:
                result = build(method, budget).model
            except gnnprune.InputError as error:
                print(f"| {budget} | {method} | {error} |", flush=True)
                continue
            costs = count_costs(result, sample, BitAwareModel())
            layers = [layer.counts for layer in costs.layers if layer.macs]
            bits = sum(x.weights * x.weight_bits for x in layers) / sum(x.weights for x in layers)
            cells = (
                f"{costs.energy_pj / original.energy_pj:.4f}",
                f"{costs.macs / original.macs:.2f}",
                f"{bits:.1f}",
                f"{Classification().measure(result, inputs.test).value:.2f}",
            )
            print(f"| {budget} | {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--data", required=True)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.08, 0.05])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    given = parser.parse_args()
    compare(Common(given.net, given.weights, given.data), given.budgets, given.methods)
