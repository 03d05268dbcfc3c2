"""Export a Llama with random weights that pass 2 GB, and run its file at another length."""

import tempfile
from pathlib import Path

import torch
import transformers
from text_files import outputs

from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch


def main() -> None:
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=7, num_attention_heads=16
    )
    model = transformers.LlamaForCausalLM(config).eval()
    example, other = ({"input_ids": torch.randint(1000, shape)} for shape in ((2, 8), (3, 5)))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        Runtime.write(
            model, Signature.of([Batch((), example)]), path := Path(folder) / "model.onnx"
        )
        for file in sorted(Path(folder).iterdir()):
            print(f"{file.name}: {file.stat().st_size / 1e6:,.1f} MB")
        actual, expected = next(outputs(path, [other])), model(**other).logits
    print(f"Relative error: {(actual - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
