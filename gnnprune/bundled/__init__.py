"""The demo's data and weights, and a scorer. `scripts/` rebuilds them; see `NOTICE.md`."""

from pathlib import Path

DEMO_DATA = Path(__file__).with_name("fashion-mnist-sample.npz")
DEMO_WEIGHTS = Path(__file__).with_name("wrn_40_2-fashion-mnist.safetensors")
SCORER = Path(__file__).with_name("scorer.safetensors")
