"""Stock `transformers` models that are small enough to prune in a second, and their batches."""

from functools import cache

import torch
import transformers

from mlbase.data.sampling import draw_sample
from pruning.methods.channels.analysis import analyse

VOCABULARY = 50
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0}
_CAUSAL = {**_TEXT, "bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": True}
_CONFIGS = {
    "bert": ("BertForSequenceClassification", {**_SIZES, **_TEXT, "num_labels": 3}),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {**_TEXT, "dim": 32, "n_heads": 4, "hidden_dim": 64, "num_labels": 3},
    ),
    "vit": (
        "ViTForImageClassification",
        {**_SIZES, "image_size": 8, "patch_size": 4, "num_labels": 3},
    ),
    "gpt2": ("GPT2LMHeadModel", {**_CAUSAL, "n_embd": 32, "n_head": 4, "n_inner": 64}),
    "llama": ("LlamaForCausalLM", {**_SIZES, **_CAUSAL, "num_key_value_heads": 2}),
    "qwen3": ("Qwen3ForCausalLM", {**_SIZES, **_CAUSAL, "num_key_value_heads": 2, "head_dim": 8}),
}


def tiny(name, layers=2, **changes):
    """Its weights are large enough that every layer matters to the output."""
    class_name, fields = _CONFIGS[name]
    kind = getattr(transformers, class_name)
    config = kind.config_class(
        **{**fields, "num_hidden_layers": layers, "initializer_range": 0.15, **changes}
    )
    torch.manual_seed(0)
    return kind(config).eval()


def batches(model, count=4, size=8):
    """As a stock collator gives them: padded on the right, to lengths that differ."""
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        return [
            {"pixel_values": torch.randn(size, 3, 8, 8, generator=generator)} for _ in range(count)
        ]
    found = []
    for length in range(9, 9 + count):
        lengths = torch.randint(5, length + 1, (size, 1), generator=generator)
        mask = (torch.arange(length) < lengths).long()
        ids = torch.randint(2, VOCABULARY, (size, length), generator=generator)
        found.append({"input_ids": ids * mask, "attention_mask": mask})
    return found


@cache
def analysis_of(name):
    """Tracing takes most of a test's time, so tests share it."""
    model = tiny(name)
    return analyse(model, draw_sample(batches(model), 32))


@torch.no_grad()
def logits(model):
    return model(**batches(model)[0]).logits


def assert_generates_alike(model, **options):
    """With and without the cache, for prompts that are padded on the left and for a whole one."""
    padded = {name: tensor[:3].flip(1) for name, tensor in batches(model)[0].items()}
    assert not padded["attention_mask"].all()
    options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for prompt in (padded, {name: tensor[:1, -4:] for name, tensor in padded.items()}):
        cached, plain = (model.generate(**prompt, use_cache=x, **options) for x in (True, False))
        assert torch.equal(cached.sequences, plain.sequences)
        torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)
