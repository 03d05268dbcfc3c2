"""The headline figures, each beside ONNX Runtime's own int8, in one run that can be resumed.

The test split is halved at random. `compress` chooses on one half, and the table is of the other.
Every file runs in ONNX Runtime alone, on one thread, one sample at a time.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compress import judge, named, peers
from tabulate import tabulate
from text_files import milliseconds

import gnnprune
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.results.networks import Result
from gnnprune.settings.common import Common
from mlbase.data.sampling import split

_DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TIMED_SAMPLES, _BATCH_SIZE = 32, 32


def made(file: Path, make: Callable[[], Result]) -> float:
    """The seconds from the model to this file. One that is there already is not made again."""
    if not (note := file.with_suffix(".json")).exists():
        start = time.monotonic()
        (result := make()).export_onnx(file)
        note.write_text(json.dumps({"seconds": time.monotonic() - start, "result": str(result)}))
    return json.loads(note.read_text())["seconds"]


def rows(inputs: NetworkAndData, folder: Path, time_limit: float) -> Iterator[dict[str, Any]]:
    model, train, whole = inputs.model, inputs.train.for_training(_BATCH_SIZE), inputs.test
    half = whole.sample(len(whole.rows) // 2, 0)

    def halved() -> Result:
        return gnnprune.quantize(gnnprune.prune(model, train, max_macs=0.5), train, precisions=(8,))

    def searched() -> Result:
        return gnnprune.compress(model, train, validation=list(half), time_limit=time_limit)

    folder.mkdir(parents=True, exist_ok=True)
    ours = {
        "Half the MACs, then 8 bits": (folder / "halved.onnx", halved),
        f"`compress(max_drop=1, time_limit={time_limit:g})`": (
            folder / f"searched-{time_limit:g}.onnx",
            searched,
        ),
    }
    seconds = {name: made(*own) for name, own in ours.items()}
    theirs = peers(inputs, folder)
    files, test = (
        theirs | {name: file for name, (file, _) in ours.items()},
        split(whole.without(half), 1),
    )
    timed = [named(batch) for batch in test[:: max(1, len(test) // _TIMED_SAMPLES)]]
    quality, times = (
        judge(inputs, list(whole.without(half))),
        milliseconds(list(files.values()), timed),
    )
    for (name, file), ms in zip(files.items(), times, strict=True):
        yield {
            "File": name,
            "Accuracy": f"{quality(file).after:.2f}",
            "ms": f"{ms:.3g}",
            "Speed over the fastest peer": f"{min(times[: len(theirs)]) / ms:.2f}",
            "MB": f"{file.stat().st_size / 1e6:.3g}",
            "Seconds to make": f"{seconds[name]:.0f}" if name in seconds else "",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--sst2", "--cifar10", "--resnet56"):
        parser.add_argument(name, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--time-limit", type=float, default=1800)
    given = parser.parse_args()
    networks = {
        "DistilBERT, SST-2": Common(_DISTILBERT, None, given.sst2),
        "ResNet-56, CIFAR-10": Common("ResNet56", given.resnet56, given.cifar10),
    }
    table = [
        {"Model": "" if place else title, **row}
        for title, source in networks.items()
        for place, row in enumerate(
            rows(open_inputs(source), given.out / title.split(",")[0], given.time_limit)
        )
    ]
    text = tabulate(table, "keys", "github", disable_numparse=True)
    (given.out / "scoreboard.md").write_text(f"{text}\n")
    print(text)
