"""Mixed precision on one checkpoint, scored from the ONNX file on the whole test split.

The integer program stands beside uniform precision and a greedy choice, at no larger size.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.results.networks import Quantized
from gnnprune.settings.common import Common
from gnnprune.settings.quantization import QuantizationSettings
from mlbase.modules import clone, named_tensors, prefer_channels_last
from mlbase.tasks.kinds.classification import Classification
from quant.bits.allocation import Option, Problem, allocate
from quant.rounding.training import Training

from cifar_pipeline import onnx_accuracy

PRECISIONS = (8, 4, 3, 2)


def uniform(problem: Problem, compression: float) -> dict[str, int]:
    return dict.fromkeys(problem.options, max(b for b in PRECISIONS if b <= 32 * compression))


def greedy(problem: Problem, compression: float) -> dict[str, int]:
    """Keep taking the step down that costs least for each bit that it saves."""
    policy = dict.fromkeys(problem.options, PRECISIONS[0])

    def price(step: tuple[str, int]) -> float:
        now, then = (problem.options[step[0]][bits] for bits in (policy[step[0]], step[1]))
        return (then.cost - now.cost) / (now.size - then.size)

    while problem.compression(policy) > compression:
        layer, bits = min(((n, b) for n in policy for b in PRECISIONS if b < policy[n]), key=price)
        policy[layer] = bits
    return policy


def from_files(result: Quantized, inputs: NetworkAndData) -> tuple[float, float]:
    """The ONNX file's accuracy, and the saved file's size over the fp32 tensors'."""
    with tempfile.TemporaryDirectory() as name:
        result.save(name)
        result.export_onnx(Path(name) / "model.onnx")
        accuracy = onnx_accuracy(Path(name) / "model.onnx", str(inputs.settings.data))
        size = (Path(name) / "model.safetensors").stat().st_size
    return accuracy, size / sum(t.nbytes for t in named_tensors(inputs.model).values())


def compare(inputs: NetworkAndData, compressions: list[float]) -> None:
    model = clone(inputs.model)
    prefer_channels_last(model, next(iter(inputs.test)))
    start = time.perf_counter()
    original = Classification().measure(model, inputs.test).value
    one_pass, start = time.perf_counter() - start, time.perf_counter()
    settings = QuantizationSettings(PRECISIONS)
    job = QuantizeStage.start(inputs.model, inputs.calibration(), settings, origin=inputs.origin)
    problem = job.planner.problem
    measuring = time.perf_counter() - start

    titles = (
        "Choice",
        "Weight bits",
        "File size",
        "Summed rise",
        "ONNX Runtime",
        "PyTorch",
        "Passes",
    )
    print(f"| {inputs.settings.net}, {original:.2f} | {' | '.join(titles)} |")
    for compression in compressions:
        for name, choose in (("program", allocate), ("greedy", greedy), ("uniform", uniform)):
            start = time.perf_counter()
            result = job.build(policy := choose(problem, compression))
            passes = (measuring + time.perf_counter() - start) / one_pass
            accuracy, size = from_files(result, inputs)
            cells = [f"{compression:g}", name, f"{result.quantization.achieved:.4f}", f"{size:.3f}"]
            cells += [f"{problem.cost(policy):.4f}", f"{accuracy:.2f}"]
            if choose is allocate:
                cells += [
                    f"{Classification().measure(result.model, inputs.test).value:.2f}",
                    f"{passes:.1f}",
                ]
            print(f"| {' | '.join(cells)} |", flush=True)


def prune_bits(inputs: NetworkAndData, sparsity: float) -> None:
    for weight in (0.0, sparsity):
        settings = QuantizationSettings((8,), bit_sparsity=weight)
        job = QuantizeStage.start(
            inputs.model, inputs.calibration(), settings, origin=inputs.origin
        )
        training = Training(inputs.train.for_training(settings.batch_size), inputs.sample())
        result = job.build(job.best_policy(), training if weight else None)
        ones, accuracy = result.quantization.set_bits, from_files(result, inputs)[0]
        print(
            f"--bit-sparsity {weight:g}: {ones:.3f} set bits per weight, {accuracy:.2f}%",
            flush=True,
        )


def time_solver(layers: int) -> None:
    draw = random.Random(0)
    sizes = [draw.choice((1, 9)) * 2 ** draw.randint(8, 18) for _ in range(layers)]
    options = {
        str(index): {
            bits: Option(0 if bits == 8 else draw.lognormvariate(0, 1) / 4**bits, size * bits)
            for bits in PRECISIONS
        }
        for index, size in enumerate(sizes)
    }
    for compression in (0.1, 0.125, 0.18):
        start = time.perf_counter()
        allocate(Problem(options, 32 * sum(sizes)), compression)
        print(f"{layers} layers at {compression}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--net", "--weights", "--data"):
        parser.add_argument(option)
    parser.add_argument("--compressions", nargs="+", type=float, default=[0.125, 0.1])
    parser.add_argument("--bit-sparsity", type=float, help="measure bit pruning at 8 bits instead")
    parser.add_argument("--layers", type=int, help="time the solver on random layers instead")
    given = parser.parse_args()
    if given.layers:
        time_solver(given.layers)
    elif not (given.net and given.data):
        parser.error("give --net and --data, or --layers")
    else:
        chosen = open_inputs(Common(net=given.net, weights=given.weights, data=given.data))
        if given.bit_sparsity:
            prune_bits(chosen, given.bit_sparsity)
        else:
            compare(chosen, given.compressions)
