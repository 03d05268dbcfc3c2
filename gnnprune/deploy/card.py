"""The model card, and the lines that load a folder."""

import re
from collections.abc import Sequence

import yaml

from gnnprune.zoo.companions import CONFIG, Companions

CARD_FILE = "README.md"
# By the end of an architecture's name, which is transformers' name for its head.
_PIPELINES = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForSemanticSegmentation": "image-segmentation",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
}
_GENERATORS = {
    "input_ids": "text2text-generation",
    "input_features": "automatic-speech-recognition",
    "pixel_values": "image-to-text",
}


def loading_lines(companions: Companions, folder: str) -> str:
    config = companions.stated(CONFIG)
    head = "".join(config.get("architectures", ()))
    task = next((task for end, task in _PIPELINES.items() if head.endswith(end)), None)
    if companions.generating:
        has_encoder = config.get("is_encoder_decoder")
        task = _GENERATORS.get(companions.first_input) if has_encoder else "text-generation"
    elif companions.pools or (
        task == "text-classification" and len(config.get("id2label", "ab")) == 1
    ):
        kind = "SentenceTransformer" if companions.pools else "CrossEncoder"
        return (
            f'from sentence_transformers import {kind}\nmodel = {kind}({folder!r}, backend="onnx")'
        )
    elif head.endswith("Model") and companions.first_input == "input_ids":
        task = "feature-extraction"
    if task:
        return f'from optimum.onnxruntime import pipeline\nmodel = pipeline("{task}", {folder!r})'
    return (
        f"import onnxruntime\nmodel = onnxruntime.InferenceSession({f'{folder}/onnx/model.onnx'!r})"
    )


def model_card(companions: Companions, folder: str, figures: Sequence[str]) -> str:
    """Names come from the user, so they stand only in code blocks."""
    front: dict[str, object] = {"tags": ["onnx", "gnnprune"]}
    front |= {"base_model": companions.hub_id} if companions.hub_id else {}
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        "# A compressed model",
        "Made by gnnprune. The original's licence and limits apply to it too.",
        _block(loading_lines(companions, folder), "python"),
        "## Measured",
        _block("\n".join(filter(None, figures)), "text"),
        "`report.html` says how it was made.",
    ]
    return "\n\n".join(parts) + "\n"


def _block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
