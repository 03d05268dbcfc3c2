"""Each method alone, and all of them under one budget of MACs, with no retraining.

Cuts are fitted on the training split. The KL divergence from the original and the accuracy are of
the test split. Rows that `--out` holds already are not measured again.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional as F

import gnnprune
from gnnprune.opening.inputs import open_inputs
from gnnprune.settings.common import Common
from gnnprune.settings.evaluation import ALL_METHODS, METHOD_NAMES
from mlbase.batches import Batch, float_outputs
from mlbase.modules import fastest_copy, feed_copy


@torch.no_grad()
def log_probabilities(model: nn.Module, test: list[Batch]) -> Tensor:
    fast = fastest_copy(model, test[0].resized(2))
    return torch.cat([float_outputs(feed_copy(fast, x))[0].cpu() for x in test]).log_softmax(1)


def measure(given: argparse.Namespace, rows: dict[str, dict[str, Any]]) -> None:
    inputs = open_inputs(Common(given.net, given.weights, given.data))
    test, train = list(inputs.test.sample(given.test_samples, 0)), inputs.train.as_stored()
    labels, reference = torch.cat([x.target for x in test]), log_probabilities(inputs.model, test)

    def quality(found: Tensor) -> dict[str, float]:
        divergence = F.kl_div(found, reference, log_target=True, reduction="batchmean")
        accuracy = 100 * (found.argmax(1) == labels).float().mean()
        return {"KL": float(divergence), "Accuracy": float(accuracy)}

    rows["original"] = {"MACs": 1, **quality(reference)}
    for name in (x for x in given.methods if x not in rows):
        start = time.monotonic()
        try:
            small = gnnprune.prune(
                inputs.model, train, max_macs=given.max_macs, methods=name, validation=test[:1]
            )
        except gnnprune.InputError as refusal:
            rows[name] = {"Saved": str(refusal).splitlines()[0]}
        else:
            seconds, (before, after), saved = (
                time.monotonic() - start,
                small.cut.macs,
                Counter[str](),
            )
            for saving in small.cut.savings:
                saved[saving.method] += saving.macs
            rows[name] = {
                "MACs": after / before,
                **quality(log_probabilities(small.model, test)),
                "Seconds": round(seconds),
                "Saved": ", ".join(f"{key} {macs / before:.0%}" for key, macs in saved.items()),
            }
        given.out.write_text(json.dumps(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--net", "--weights", "--data"):
        parser.add_argument(option)
    parser.add_argument("--max-macs", type=float, default=0.5)
    parser.add_argument("--methods", nargs="+", default=[ALL_METHODS, *METHOD_NAMES])
    parser.add_argument("--test-samples", type=int, default=1000)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file")
    options = parser.parse_args()
    known = json.loads(options.out.read_text()) if options.out.exists() else {}
    measure(options, known)
    table = [{"Methods": name, **row} for name, row in known.items()]
    print(tabulate(table, "keys", "github", floatfmt=".3g"))
