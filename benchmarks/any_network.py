"""Take public networks to 70% of their MACs, with gnnprune and with Torch-Pruning.

MACs are counted by torch's own counter. A result must run at another batch size and keep its
output shapes. Each attempt has its own process, and `--results` lets the run resume.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gnnprune
from trainloop import clone, float_outputs

from public_networks import NAMES, build, inputs

TARGET = 0.7
TOOLS = ("gnnprune", "Torch-Pruning")
_SECONDS = 300


@torch.no_grad()
def count_macs(model: nn.Module, x: Tensor) -> int:
    torch.backends.mha.set_fastpath_enabled(False)
    # The counter's hooks need parameters that ask for no gradient.
    stand_in = clone(model).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        stand_in(x)
    return counter.get_total_flops() // 2


def attempt(tool: str, name: str) -> str:
    model = build(name)
    x = inputs(name, model, 4)
    detects = "detection" in type(model).__module__

    @torch.no_grad()
    def shapes(network: nn.Module) -> list[torch.Size]:
        # How many boxes a detector finds depends on its weights.
        return [y.shape[detects:] for y in float_outputs(network(x[:3]))]

    macs, expected, start = count_macs(model, x[:1]), shapes(model), time.perf_counter()
    if tool == "gnnprune":
        result = gnnprune.prune(model, [x], max_macs=TARGET)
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
    return f"{kept:.1%}" if kept <= TARGET else f"stops at {kept:.1%}"


def in_own_process(tool: str, name: str, log: Path) -> str:
    command = [sys.executable, __file__, "--attempt", tool, name]
    with log.open("w") as errors:
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return f"over {_SECONDS} s"
    return done.stdout.decode().splitlines()[-1] if done.returncode == 0 else "error"


def benchmark(names: list[str], tools: list[str], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [f"| Network | {' | '.join(tools)} |", "|---" * (1 + len(tools)) + "|"]
    for name in names:
        cells = []
        for tool in tools:
            file = folder / f"{tool}-{name.replace(':', '-')}.json"
            if not file.exists():
                file.write_text(json.dumps(in_own_process(tool, name, file.with_suffix(".log"))))
            cells.append(json.loads(file.read_text()))
        rows.append(f"| `{name}` | {' | '.join(cells)} |")
        print(rows[-1], file=sys.stderr, flush=True)
    return "\n".join(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--results", type=Path, default=Path("runs/any-network"))
    parser.add_argument("--attempt", choices=TOOLS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.attempt:
        print(attempt(options.attempt, options.names[0]))
    else:
        print(benchmark(options.names, options.tools, options.results))
