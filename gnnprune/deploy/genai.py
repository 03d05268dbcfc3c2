"""What onnxruntime-genai needs to know of a language model's file."""

from typing import Any

from gnnprune.zoo.companions import CONFIG, GENERATION, Companions
from graphs.ir.generation.step import IDS, MASK, PAST, POSITIONS, PRESENT
from graphs.runtime.generating import DECODER_ONLY
from graphs.runtime.writing.fused import is_fused

GENAI_FILE = "genai_config.json"
_SEARCH = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("num_beams", "length_penalty", "min_length", "no_repeat_ngram_size"),
)


def genai_config(companions: Companions, layers: int) -> dict[str, Any]:
    generating, config, settings = (
        companions.generating,
        *map(companions.stated, (CONFIG, GENERATION)),
    )
    assert generating
    cache, vocabulary = generating.cache, config.get("text_config", config)["vocab_size"]
    tokens = {
        f"{kind}_token_id": settings.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")
    }
    ends = tokens["eos_token_id"]
    end = min(ends) if isinstance(ends, list) else ends or 0
    kinds = ("key", "value")
    decoder = {
        "filename": f"onnx/{DECODER_ONLY}",
        "session_options": {"provider_options": []},
        "num_hidden_layers": layers,
        "num_key_value_heads": cache.heads,
        "head_size": cache.width,
        "inputs": {name: name for name in (IDS, MASK, POSITIONS)}
        | {f"past_{kind}_names": f"{PAST}.%d.{kind}" for kind in kinds},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"{PRESENT}.%d.{kind}" for kind in kinds},
    }
    model = {"type": "decoder", "vocab_size": vocabulary, "context_length": generating.longest}
    model |= {name: end if token is None else token for name, token in tokens.items()}
    search = {name: settings[name] for name in _SEARCH if settings.get(name) is not None}
    # The fused kernel then writes each new key in place, and copies no cache.
    in_place = is_fused(cache.width) and generating.loaders_width == cache.width
    search |= {"max_length": generating.longest, "past_present_share_buffer": in_place}
    return {"model": model | {"decoder": decoder}, "search": search}
