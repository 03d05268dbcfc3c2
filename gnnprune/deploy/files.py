"""A folder's ONNX files, under the names that its loaders look for."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

from torch import nn

from gnnprune.deploy.genai import GENAI_FILE, genai_config
from gnnprune.zoo.companions import CONFIG, TOKENIZER, Companions
from graphs.ir.generation.step import IDS, MASK
from graphs.ir.signature import Signature
from graphs.runtime.generating import DECODER_ONLY, GeneratingRuntime
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.writing.conversion import input_names
from graphs.runtime.writing.interface import Interface
from mlbase.errors import InputError

ONNX_FOLDER = "onnx"
_AXES = {
    **dict.fromkeys((IDS, MASK, "token_type_ids"), ("batch_size", "sequence_length")),
    "pixel_values": ("batch_size", "num_channels", "height", "width"),
    **dict.fromkeys(("input_values", "input_features"), ("batch_size",)),
}


def check_outputs(companions: Companions | None, outputs: object) -> None:
    if outputs is not None and companions and companions.generating:
        raise InputError("A model that generates needs all its outputs, so none can be chosen.")


def write_model(
    scratch: Path, model: nn.Module, signature: Signature, companions: Companions, asked: Interface
) -> None:
    """The checked files, and the `companions` beside them."""
    check_outputs(companions, asked.outputs)
    example, generating = signature.example, companions.generating
    first = [companions.first_input, MASK][: len(example.args)] if companions.first_input else []
    names = [*first, *input_names(example)[len(first) :]]
    is_decoder = generating and "decoder_input_ids" not in names
    if CONFIG in companions.files and IDS in names and MASK not in names and not is_decoder:
        raise InputError(
            "This result takes no attention_mask, and loaders pad their batches, so they would get "
            "wrong answers. Make it from batches that have the mask, or from plain texts."
        )
    if companions.first_input == IDS and TOKENIZER not in companions.files:
        message = "The model came with no tokenizer, so the folder has none. Give tokenizer=."
        warnings.warn(message, stacklevel=3)
    companions.write(scratch)
    if generating:
        GeneratingRuntime.write(model, signature, generating, scratch / ONNX_FOLDER, asked.metadata)
        if is_decoder:
            layers = GeneratingRuntime.layers_in(scratch / ONNX_FOLDER)
            (scratch / GENAI_FILE).write_text(
                json.dumps(genai_config(companions, layers), indent=2)
            )
        return
    # fastembed takes the first output, and no loader of a sentence encoder reads another.
    outputs = (
        [0] if asked.outputs is None and companions.pools and not example.args else asked.outputs
    )
    interface = replace(asked, outputs=outputs, inputs=first, axes=_AXES)
    Runtime.write(model, signature, scratch / ONNX_FOLDER / DECODER_ONLY, interface)
