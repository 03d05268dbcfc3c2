"""What `generation.py` and `in_loaders.py` share. It imports nothing of gnnprune's."""

import re
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
TRANSLATE = "translate English to German: "


def sentences(text: Path, count: int) -> list[str]:
    """Of WikiText-2, from all over it: those of 8 to 30 plain words."""
    parts = (x.strip() for line in text.read_text().splitlines() for x in line.split(" . "))
    plain = [x for x in parts if 8 <= len(x.split()) <= 30 and re.fullmatch("[A-Z][A-Za-z ,]+", x)]
    return [x.replace(" ,", ",") + "." for x in plain[:: max(1, len(plain) // count)][:count]]


def spoken(sentence: str) -> np.ndarray:
    """At 16 kHz, by the program flite in its voice `slt`."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["flite", "-voice", "slt", "-t", sentence, "-o", f"{folder}/a.wav"], check=True
        )
        with wave.open(f"{folder}/a.wav") as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)
