"""Take public networks to 70% of their MACs, with gnnprune and with Torch-Pruning.

MACs are counted by torch's own counter. A result must run at another batch size and keep its
output shapes. gnnprune's goes on to a float file, to 8 bits and to an 8-bit file. Each is compared
with its source on new inputs, by the norm of the difference over the source's. Each attempt has
its own process, and `--results` lets the run resume.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gnnprune
from graphs.ir.tracing.parts import as_captured, parts_inputs
from mlbase.batches import Batch, float_outputs
from mlbase.modules import clone

from public_networks import NAMES, build, inputs

TARGET = 0.7
TOOLS = ("gnnprune", "Torch-Pruning")
_SECONDS = {"gnnprune": 900, "Torch-Pruning": 300}
_COLUMNS = {"gnnprune": "gnnprune | float file | 8-bit module | 8-bit file"}


@torch.no_grad()
def count_macs(model: nn.Module, x: Tensor) -> int:
    torch.backends.mha.set_fastpath_enabled(False)
    # The counter's hooks need parameters that ask for no gradient.
    stand_in = clone(model).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        stand_in(x)
    return counter.get_total_flops() // 2


def error(found: list[Tensor], wanted: list[Tensor]) -> str:
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return "other shapes"
    new, old = (torch.cat([x.flatten() for x in side]) for side in (found, wanted))
    return f"{(new - old).norm() / old.norm():.1g}"


@torch.no_grad()
def file_error(result: gnnprune.Pruned | gnnprune.Quantized, x: Tensor) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            result.export_onnx(path := Path(folder) / "model.onnx")
        except gnnprune.InputError as refusal:
            print(refusal, file=sys.stderr)
            return "refused"
        session = onnxruntime.InferenceSession(path)
    [source] = session.get_inputs()
    x = x[: source.shape[0]] if isinstance(source.shape[0], int) else x
    found = [torch.from_numpy(y) for y in session.run(None, {source.name: x.numpy()})]
    return error(float_outputs(found), float_outputs(result.model(x)))


def later_steps(small: gnnprune.Pruned, x: Tensor, new: Tensor) -> list[str]:
    cells = [file_error(small, new)]
    try:
        tiny = gnnprune.quantize(small, [x], precisions=(8,))
    except gnnprune.InputError as refusal:
        print(refusal, file=sys.stderr)
        return [*cells, "refused", ""]
    # Which boxes a detector finds depends on its weights, so it is compared at its parts' outputs.
    batch, parts = Batch((new,)), small.parts
    batch = next(parts_inputs(small.model, parts, [batch])) if parts else batch
    with torch.no_grad():
        outputs = [float_outputs(batch.feed(as_captured(r.model, parts))) for r in (tiny, small)]
    kept = ", some layers kept more" * bool(tiny.quantization.kept)
    return [*cells, error(*outputs) + kept, file_error(tiny, new)]


def attempt(tool: str, name: str, methods: str) -> str:
    model = build(name)
    x = inputs(name, model, 4)
    detects = "detection" in type(model).__module__

    @torch.no_grad()
    def shapes(network: nn.Module) -> list[torch.Size]:
        # How many boxes a detector finds depends on its weights.
        return [y.shape[detects:] for y in float_outputs(network(x[:3]))]

    macs, expected, start = count_macs(model, x[:1]), shapes(model), time.perf_counter()
    if tool == "gnnprune":
        result = gnnprune.prune(model, [x], max_macs=TARGET, methods=methods)
        model = result.model
        print(result, file=sys.stderr)
    else:
        from peer import output_layers, prune_in_steps

        def is_small_enough() -> bool:
            return count_macs(model, x[:1]) <= TARGET * macs

        prune_in_steps(model, x[:1], is_small_enough, steps=14, ignored=output_layers(model, x[:1]))
    seconds, kept = time.perf_counter() - start, count_macs(model, x[:1]) / macs
    if shapes(model) != expected:
        return "changes the outputs"
    print(f"{seconds:.0f} s", file=sys.stderr)
    cells = [f"{kept:.1%}" if kept <= TARGET else f"stops at {kept:.1%}"]
    if tool == "gnnprune":
        cells += later_steps(result, x, inputs(name, model, 3))
    return " | ".join(cells)


def in_own_process(tool: str, name: str, methods: str, log: Path) -> str:
    command = [sys.executable, __file__, "--attempt", tool, name, "--methods", methods]
    limit = _SECONDS[tool]
    with log.open("w") as errors:
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, timeout=limit)
        except subprocess.TimeoutExpired:
            return f"over {limit} s"
    return done.stdout.decode().splitlines()[-1] if done.returncode == 0 else "error"


def benchmark(names: list[str], tools: list[str], methods: str, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    head = " | ".join(["Network", *(_COLUMNS.get(tool, tool) for tool in tools)])
    rows = [f"| {head} |", "|---" * (1 + head.count("|")) + "|"]
    for name in names:
        cells = []
        for tool in tools:
            file = folder / f"{tool}-{name.replace(':', '-')}.json"
            if not file.exists():
                outcome = in_own_process(tool, name, methods, file.with_suffix(".log"))
                file.write_text(json.dumps(outcome))
            cells.append(json.loads(file.read_text()))
        rows.append(f"| `{name}` | {' | '.join(cells)} |")
        print(rows[-1], file=sys.stderr, flush=True)
    return "\n".join(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--methods", default="channels", help="one of gnnprune's, or all")
    parser.add_argument("--results", type=Path, default=Path("runs/any-network"))
    parser.add_argument("--attempt", choices=TOOLS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.attempt:
        print(attempt(options.attempt, options.names[0], options.methods))
    else:
        print(benchmark(options.names, options.tools, options.methods, options.results))
