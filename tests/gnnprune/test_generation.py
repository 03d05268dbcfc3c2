"""Models that generate. The files are driven here as a loader would, from the config alone."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import gnnprune
from gnnprune.cli import main
from gnnprune.pipeline.sample import Sample
from gnnprune.pipeline.search.steps import Stop
from gnnprune.zoo.companions import generating_of
from graphs.ir.generation import operators
from graphs.ir.generation.stepwise import Stepwise
from graphs.ir.signature import Signature
from graphs.runtime.generating import check_generates
from graphs.runtime.writing import fused
from mlbase.data.readers import unpack_for
from mlbase.data.sampling import draw_sample
from tests import hub_folders
from tests.helpers import relative_error
from tests.tiny_transformers import VOCABULARY, batches, tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore:The model came with no tokenizer", "ignore:The perplexity went"
)
IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
BOTH = {"d_model": 16, "decoder_start_token_id": 1, **IDS}
BOTH |= {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


def stock(name, **fields):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**fields)).eval()


def t5(**fields):
    sizes = {"d_model": 20, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return stock("T5ForConditionalGeneration", **IDS | sizes | fields, decoder_start_token_id=0)


def whisper():
    sizes = {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 24}
    return stock("WhisperForConditionalGeneration", **BOTH, **sizes, begin_suppress_tokens=None)


def data_for(model):
    texts = batches(tiny("llama"))
    if not model.config.is_encoder_decoder:
        return texts
    sources = (
        texts
        if model.main_input_name == "input_ids"
        else [{"input_features": torch.randn(8, 4, 12)} for _ in texts]
    )
    return [x | {"labels": torch.randint(2, VOCABULARY, (8, 4 + i))} for i, x in enumerate(sources)]


def stepwise_of(model):
    sample = draw_sample(data_for(model), 32, unpack=unpack_for(model, None))
    return Stepwise.of(model, Signature.of(sample), generating_of(model))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny("gpt2", 1, attn_implementation="eager"),
        lambda: stock("OPTForCausalLM", **IDS, **SIZES, ffn_dim=32, word_embed_proj_dim=16),
        lambda: stock("GPTNeoXForCausalLM", **IDS, **SIZES, intermediate_size=32),
        lambda: stock(
            "MistralForCausalLM",
            **IDS,
            **SIZES,
            intermediate_size=32,
            num_key_value_heads=1,
            sliding_window=4,
        ),
        lambda: stock("BartForConditionalGeneration", **BOTH),
    ],
    ids=["written-out", "positions-from-the-mask", "partly-rotary", "sliding-window", "bart"],
)
def test_a_step_gives_what_the_whole_sequence_does(build):
    stepwise = stepwise_of(model := build())
    inputs = stepwise.generating.keywords(stepwise.to_check_on())
    with torch.no_grad():
        assert relative_error(stepwise.decoder.step_by_step(inputs), model(**inputs).logits) < 1e-4


def test_a_step_makes_only_the_new_rows_of_a_mask():
    decoder, sizes = stepwise_of(t5()).decoder, []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    source = {name: x[:1] for name, x in batches(tiny("llama"))[0].items()}
    state = decoder.advance(decoder.start(source), torch.ones(1, 200))[1]
    with Sizes():
        decoder.advance(state, torch.ones(1, 1))
    assert 201 * 16 <= max(sizes) < 201**2 / 4


def test_a_model_that_mixes_tokens_in_another_way_is_refused_before_any_search(monkeypatch):
    model = tiny("llama", 1)
    model.model.norm.register_forward_hook(lambda _, __, x: x + x.cumsum(1))
    monkeypatch.setattr("gnnprune.api.Searcher", None)
    with pytest.raises(gnnprune.InputError, match="mixes tokens by more than attention"):
        gnnprune.compress(model, batches(model), validation=batches(model))
    check_generates(stepwise_of(tiny("llama", 1)))


def generated(folder, ids, mask, count):
    """The logits of each next token, and the tokens."""
    config = transformers.AutoConfig.from_pretrained(folder)
    session, found = onnxruntime.InferenceSession(folder / "onnx/model.onnx"), []
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    empty = np.zeros((len(ids), heads, 0, config.hidden_size // config.num_attention_heads), "f4")
    names = [x.name for x in session.get_inputs()]
    cache, new = [empty] * (len(names) - 3), ids.numpy()
    for _ in range(count):
        positions = (mask.cumsum(1) - 1).clamp_min(0)[:, -new.shape[1] :]
        feed = dict(zip(names, [new, mask.numpy(), positions.numpy(), *cache], strict=True))
        logits, *cache = session.run(None, feed)
        found.append(torch.tensor(logits[:, -1]))
        new, mask = logits[:, -1:].argmax(2), torch.cat([mask, mask[:, -1:]], 1)
    return torch.stack(found)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_model_whose_layers_lost_unlike_heads_generates_from_its_config(name, tmp_path):
    model = tiny(name)
    small = gnnprune.prune(model, batches(model), max_macs=0.5)
    assert any("attn" in x.layer and len(x.kept) < x.before for x in small.cut.layers)
    small.export(tmp_path / "small")
    ids, mask = (x[:3].flip(1) for x in batches(model)[0].values())
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    expected = small.model.generate(ids, attention_mask=mask, **options).logits
    assert (
        relative_error(generated(tmp_path / "small", ids, mask, 20), torch.stack(expected)) < 1e-3
    )
    kinds = [x.op_type for x in onnx.load(tmp_path / "small/onnx/model.onnx").graph.node]
    assert (kinds.count("GroupQueryAttention"), kinds.count("RotaryEmbedding")) == (
        2,
        4 * (name == "llama"),
    )
    stated = json.loads((tmp_path / "small/genai_config.json").read_text())["model"]["decoder"]
    assert (stated["num_hidden_layers"], stated["head_size"]) == (2, 8)


def test_a_quantized_model_generates_before_and_after_a_reload_and_stores_its_table_once(tmp_path):
    model = tiny("gpt2", 1, vocab_size=2000)
    small = gnnprune.quantize(model, batches(model), precisions=(8,))
    small.save(tmp_path / "saved")
    ids, mask = (x[:3].flip(1) for x in batches(model)[0].values())
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    original, before, after = (
        torch.stack(x.generate(ids, attention_mask=mask, **options).logits)
        for x in (model, small.model, gnnprune.load(tmp_path / "saved"))
    )
    assert torch.equal(before, after) and relative_error(before[0], original[0]) < 0.1
    gnnprune.open(tmp_path / "saved").export(tmp_path / "small")
    assert relative_error(generated(tmp_path / "small", ids, mask, 1), before[:1]) < 0.05
    stored = onnx.load(tmp_path / "small/onnx/model.onnx").graph.initializer
    assert sum(2000 in x.dims and len(x.dims) == 2 for x in stored) == 1


def test_a_file_refuses_a_text_that_is_longer_than_its_trace_holds_for(tmp_path):
    model = stock(
        "MistralForCausalLM",
        **IDS,
        **SIZES,
        intermediate_size=32,
        num_key_value_heads=1,
        sliding_window=4096,
    )
    gnnprune.prune(model, batches(model), max_macs=0.9).export(tmp_path / "small")
    ids = torch.ones(1, 4092).long()
    assert generated(tmp_path / "small", ids, ids, 2).isfinite().all()
    with pytest.raises(Exception, match="This file needs"):
        generated(tmp_path / "small", ids, ids, 6)


def test_files_that_do_not_generate_as_the_module_does_are_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(fused._TWINS, operators.rotate, lambda x, *_: x * 1)
    model = tiny("llama", 1)
    with pytest.raises(gnnprune.InputError, match="'logits' is off by"):
        gnnprune.prune(model, batches(model), max_macs=0.9).export(tmp_path / "small")
    assert not (tmp_path / "small").exists()


@pytest.mark.parametrize("build", [lambda: t5(vocab_size=4000), whisper], ids=["t5", "whisper"])
def test_an_encoder_decoder_has_optimums_two_files(build, tmp_path):
    data = data_for(model := build())
    source = model if model.config.vocab_size == 4000 else gnnprune.prune(model, data, max_macs=0.7)
    small = gnnprune.quantize(source, data, precisions=(8,))
    small.export(tmp_path / "small")
    source = {name: x[:2] for name, x in data[0].items() if name != "labels"}
    assert len(small.model.generate(**source, max_new_tokens=3)) == 2
    encoder, decoder = (
        onnxruntime.InferenceSession(tmp_path / f"small/onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    )
    feed = {
        "encoder_hidden_states": encoder.run(None, {n: x.numpy() for n, x in source.items()})[0]
    }
    feed |= {f"encoder_{name}": x.numpy() for name, x in source.items() if name == "attention_mask"}
    pasts = [x.name for x in decoder.get_inputs() if "past" in x.name]
    assert pasts == [
        f"past_key_values.0.{a}.{b}" for a in ("decoder", "encoder") for b in ("key", "value")
    ]
    feed |= dict.fromkeys(pasts, np.zeros((2, 2, 0, model.config.d_model // 2), "f4"))
    ids, found = data[0]["labels"][:2], []
    for place in range(ids.shape[1]):
        feed |= {"input_ids": ids[:, [place]].numpy(), "use_cache_branch": np.array([place > 0])}
        logits, *cache = decoder.run(None, feed)
        feed |= dict(zip(pasts[: 2 if place else 4], cache, strict=False))
        found.append(torch.tensor(logits))
    assert (
        relative_error(torch.cat(found, 1), small.model(**source, decoder_input_ids=ids).logits)
        < 0.05
    )
    assert (tmp_path / "small/onnx/shared.data").exists() == (model.config.vocab_size == 4000)


def test_the_command_takes_pairs_and_times_by_the_token(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    t5().save_pretrained("t5")
    hub_folders.tokenizer().save_pretrained("t5")
    monkeypatch.setattr(
        "gnnprune.pipeline.search.searching.next_step", lambda *_, **__: Stop.NO_GAIN
    )
    rows = (f"{x}\t{x[::-1]}\n" for x in hub_folders.sentences(80))
    Path("pairs.tsv").write_text("english\tgerman\n" + "".join(rows))
    assert main(["compress", "t5", "--data", "pairs.tsv", "--max-drop", "0", "--out", "small"]) == 0
    printed = capsys.readouterr().out
    assert (
        "'sequence-to-sequence'" in printed and "ms a token" in printed and "first token" in printed
    )
    assert Path("small/onnx/decoder_model_merged.onnx").exists()


def with_late_units():
    """Half of its units are silent at the first 16 positions, and matter most after them."""
    model = tiny("gpt2", 1, n_positions=64)
    table, layer = model.transformer.wpe.weight, model.transformer.h[0].mlp
    with torch.no_grad():
        table[:16, 0], table[16:, 0] = -2, 2
        layer.c_fc.weight[0, :32] = 2
        layer.c_proj.weight[32:] /= 20
    return model


def test_a_cut_on_short_texts_holds_at_the_end_of_the_table_of_positions(monkeypatch):
    model, ids = with_late_units(), torch.randint(2, VOCABULARY, (8, 64))
    options = {"max_macs": 0.9, "keep": ["transformer.wpe", ".*attn"], "validation": batches(model)}

    def late_error(small):
        with torch.no_grad():
            return relative_error(small.model(ids).logits[:, 32:], model(ids).logits[:, 32:])

    small = gnnprune.prune(model, batches(model), **options)
    monkeypatch.setattr("mlbase.tasks.packing._LONGEST", 0)
    unpacked = gnnprune.prune(model, batches(model), **options)
    assert late_error(small) < late_error(unpacked) / 3
    assert small.cut.macs[0] == unpacked.cut.macs[0]


@pytest.mark.parametrize(
    ("build", "longest"),
    [
        (lambda: tiny("gpt2", 1, n_positions=40), 40),
        (lambda: tiny("gpt2", 1, n_positions=13), 12),
        (lambda: tiny("llama", 1), 12),
        (
            lambda: stock(
                "OPTForCausalLM",
                **IDS,
                **SIZES,
                ffn_dim=32,
                word_embed_proj_dim=16,
                max_position_embeddings=40,
            ),
            40,
        ),
    ],
    ids=["table", "filled", "rotary", "offset"],
)
def test_fitted_and_set_aside_samples_reach_the_last_position(build, longest):
    model = build()
    data = [x | {"labels": x["input_ids"]} for x in batches(model, size=64)]
    drawn = Sample.draw(model, data, 128, spare=32)
    for part in (drawn.batches, drawn.spare):
        assert max(x.inputs[0].shape[1] for x in part) == longest
        assert all(torch.equal(x.target, x.kwargs["input_ids"]) for x in part)
