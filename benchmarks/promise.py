"""How often `gnnprune.compress` keeps its promise, over random halvings of the test split."""

import argparse
import tempfile
import time
from pathlib import Path

from compress import judge

import gnnprune
from gnnprune.commands.inputs import open_inputs
from gnnprune.settings.common import Common

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--net", "--weights", "--data"):
        parser.add_argument(name)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--minimize", default="size")
    parser.add_argument("--time-limit", type=float, default=1800)
    given = parser.parse_args()
    inputs = open_inputs(Common(given.net, given.weights, given.data))
    for seed in range(given.splits):
        dev, start = inputs.test.sample(len(inputs.test.rows) // 2, seed), time.monotonic()
        best = gnnprune.compress(
            inputs.model,
            inputs.train.for_training(64),
            max_drop=1,
            validation=dev,
            minimize=given.minimize,
            time_limit=given.time_limit,
            seed=seed,
        )
        seconds, chosen = time.monotonic() - start, best.search.best
        with tempfile.TemporaryDirectory() as folder:
            best.export_onnx(file := Path(folder) / "model.onnx")
            tested = judge(inputs, list(inputs.test.without(dev)))(file)
        assert chosen.quality
        drops = f"validation {chosen.quality.drop:.2f}, test {tested.drop:.2f}"
        print(f"{seed}: {best.search.headline}; drop in {drops}; {seconds:.0f} s", flush=True)
