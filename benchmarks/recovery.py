"""Quality after a cut, and after retraining for some epochs or for a time.

`--images N` gives retraining as long as the original takes to classify N samples, timed here.
The test split is the `validation` data, which only measures.
"""

import argparse
import time
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

import gnnprune
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.settings.common import DEFAULT_CALIBRATION, Common
from mlbase.modules import prefer_channels_last, working_copy

_TIMED_BATCHES = 8


@torch.no_grad()
def seconds_per_sample(model: nn.Module, data: Any) -> float:
    """In PyTorch, in the faster of the two layouts."""
    first, *batches = islice(data, 1 + _TIMED_BATCHES)
    prefer_channels_last(model := working_copy(model), first)
    start = time.perf_counter()
    for batch in batches:
        batch.feed(model)
    return (time.perf_counter() - start) / sum(map(len, batches))


def report(inputs: NetworkAndData, given: argparse.Namespace) -> None:
    train: Any = inputs.train
    task = inputs.calibration().task

    def show(stage: str, result: gnnprune.Pruned, seconds: float) -> None:
        print(f"{stage} in {seconds:.0f} s. {result.quality}", flush=True)

    if given.no_labels:
        train = replace(train, labels=None)
    budget: dict[str, Any] = (
        {"max_latency": given.max_latency} if given.max_latency else {"max_macs": given.max_macs}
    )
    start = time.perf_counter()
    small = gnnprune.prune(
        inputs.model,
        train,
        **budget,
        calibration=given.calibration,
        task=task.name,
        validation=inputs.test,
    )
    show("Pruned", small, time.perf_counter() - start)

    train, length = train.for_training(given.batch_size), {"epochs": given.epochs}
    if given.time_limit:
        length = {"time_limit": given.time_limit}
    elif given.images:
        length = {"time_limit": given.images * seconds_per_sample(inputs.model, train)}
    start = time.perf_counter()
    small = gnnprune.retrain(small, train, **length)
    show("Retrained", small, time.perf_counter() - start)
    print(small.retraining)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--net", "--weights", "--data"):
        parser.add_argument(name)
    parser.add_argument("--max-macs", type=float, default=0.5)
    parser.add_argument("--max-latency", type=float)
    parser.add_argument("--calibration", type=int, default=DEFAULT_CALIBRATION)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--images", type=int)
    parser.add_argument("--time-limit", type=float)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--no-labels", action="store_true")
    given = parser.parse_args()
    source = Common(given.net, given.weights, given.data, calibration=given.calibration)
    report(open_inputs(source), given)
