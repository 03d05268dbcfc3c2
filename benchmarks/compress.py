"""`gnnprune.compress` beside the quantizers of ONNX Runtime and of NNCF, at the same drop.

The test split is halved at random. The search and NNCF choose on one half, and the table is of the
other. Every file runs in ONNX Runtime alone, on one thread, one sample at a time.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from latency import quantize_statically
from text_files import dynamic_peers, export_original, milliseconds

import gnnprune
from gnnprune.data.images import ImageBatches
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.settings.common import Common
from graphs.ir.signature import Signature
from graphs.runtime.kit import kernel_events, open_session
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.running import run_session
from graphs.runtime.writing.conversion import input_names
from mlbase.batches import Batch
from mlbase.data.sampling import first_samples, split
from mlbase.modules import count_parameters
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import QualityMeter, Validation

_TIMED_SAMPLES = 32
_NNCF_SAMPLES = 300
_PRODUCTS, _LISTED_OPERATORS = "matrix products and convolutions", 6


def named(batch: Batch) -> dict[str, torch.Tensor]:
    return dict(zip(input_names(batch), batch.inputs, strict=True))


def judge(inputs: NetworkAndData, batches: Sequence[Batch]) -> Callable[[Any], Comparison]:
    meter = QualityMeter(inputs.model.eval(), inputs.calibration(2).task, Validation(batches))

    def quality(file: Path | bytes) -> Comparison:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        return meter.of_runner(lambda batch, _: run_session(session, batch), "testing")

    return quality


def with_nncf(original: Path, inputs: NetworkAndData, dev: list[Batch], drop: float) -> Path:
    """Its ranking of layers scores single samples, for which it calls `accuracy` on each."""
    import nncf

    task, sample = inputs.task, split(first_samples(inputs.sample(), _NNCF_SAMPLES), 1)

    def feed(batch: Batch) -> dict[str, Any]:
        return {name: x.numpy() for name, x in named(batch).items()}

    def accuracy(model: onnx.ModelProto, batches: Any) -> tuple[float, list[float]]:
        session = onnxruntime.InferenceSession(model.SerializeToString())
        outputs = ((run_session(session, batch), batch) for batch in batches)
        hits = [task.summarise([task.observe(x, None, batch)]).value for x, batch in outputs]
        return sum(hits) / len(hits), hits

    quantized = nncf.quantize_with_accuracy_control(
        onnx.load(original),
        nncf.Dataset(sample, feed),
        nncf.Dataset(split(dev, 1), feed),
        accuracy,
        max_drop=drop,
        model_type=None if isinstance(inputs.test, ImageBatches) else nncf.ModelType.TRANSFORMER,
    )
    onnx.save(quantized, path := original.with_name(f"nncf-{drop:g}.onnx"))
    return path


def peers(inputs: NetworkAndData, folder: Path) -> dict[str, Path]:
    files, sample = {"Original": folder / "original.onnx"}, inputs.sample()
    matrices = (x.weight for x in inputs.model.modules() if isinstance(x, torch.nn.Linear))
    is_transformer = 2 * sum(x.numel() for x in matrices) > count_parameters(inputs.model)
    if is_transformer or not isinstance(inputs.test, ImageBatches):
        export_original(inputs.model, named(Signature.of(sample).example), files["Original"])
        return files | dynamic_peers(files["Original"])
    Runtime.write(inputs.model, Signature.of(sample), files["Original"])
    full, reduced = folder / "static.onnx", folder / "static-reduced.onnx"
    quantize_statically(files["Original"], full, sample)
    # Without VNNI, sums of products with full 8-bit weights can saturate.
    quantize_statically(files["Original"], reduced, sample, reduce_range=True)
    return files | {"`quantize_static`": full, "... `reduce_range`": reduced}


def operator_shares(file: Path, samples: Sequence[dict[str, torch.Tensor]]) -> Counter[str]:
    """Of the kernels' time in the runtime's profile, by operator. Products count as one."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(file, enable_profiling=True, profile_file_prefix=f"{folder}/run")
        for sample in samples:
            session.run(None, {name: x.numpy() for name, x in sample.items()})
        events = kernel_events(session)
    times = Counter[str]()
    for event in events:
        name = event["args"]["op_name"]
        times[_PRODUCTS if re.search("Conv|MatMul|Gemm", name) else name] += event["dur"]
    return Counter({name: 100 * own // times.total() for name, own in times.items()})


def searched(
    inputs: NetworkAndData, dev: list[Batch], given: argparse.Namespace, drop: float
) -> Path:
    """A finished search is not run again."""
    if (file := given.out / f"drop-{drop:g}" / "ours.onnx").exists():
        return file
    train = inputs.train
    train = train.as_stored() if given.set_aside else train.for_training(given.batch_size)
    start = time.monotonic()
    best = gnnprune.compress(
        inputs.model,
        replace(train, labels=None) if given.no_labels else train,
        max_drop=drop,
        validation=None if given.set_aside else dev,
        minimize=given.minimize,
        time_limit=given.time_limit,
        task=inputs.task.name,
        seed=given.seed,
    )
    print(f"{best.search}\ncompress took {time.monotonic() - start:.0f} s.", flush=True)
    best.export_onnx(file)
    best.save(file.with_name("result"))
    best.write_report(file.with_name("report.html"))
    return file


def report(inputs: NetworkAndData, given: argparse.Namespace) -> None:
    whole = inputs.test
    half = whole.sample(len(whole.rows) // 2, given.seed)
    dev, test = list(half), list(whole if given.set_aside else whole.without(half))
    ours = {f"`compress`, {x:g}": searched(inputs, dev, given, x) for x in given.max_drop}
    files = peers(inputs, given.out)
    for drop in given.max_drop if given.nncf else ():
        files[f"NNCF, {drop:g}"] = with_nncf(files["Original"], inputs, dev, drop)
    files |= ours
    singles = split(test, 1)
    timed = [named(batch) for batch in singles[:: len(singles) // _TIMED_SAMPLES]]
    quality, times = judge(inputs, test), milliseconds(list(files.values()), timed)
    for (name, file), ms in zip(files.items(), times, strict=True):
        cells = [
            name,
            str(quality(file)).splitlines()[0],
            f"{ms:.3g}",
            f"{file.stat().st_size / 1e6:.3g}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    for name, file in ours.items():
        shares = operator_shares(file, timed).most_common(_LISTED_OPERATORS)
        print(f"The time of {name}:", ", ".join(f"{op} {share}%" for op, share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--net", "--weights", "--data"):
        parser.add_argument(name)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-drop", type=float, nargs="+", default=[1])
    parser.add_argument("--minimize", default="latency")
    parser.add_argument("--time-limit", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0, help="of the halving and of the search")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--no-labels", action="store_true", help="for the training split")
    parser.add_argument(
        "--set-aside", action="store_true", help="choose on training samples, and test on all"
    )
    parser.add_argument("--nncf", action="store_true", help="needs a labelled classifier")
    given = parser.parse_args()
    report(open_inputs(Common(given.net, given.weights, given.data)), given)
