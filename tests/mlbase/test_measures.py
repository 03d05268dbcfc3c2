"""Each task's measure is the one that its field reports, here computed by other code."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gnnprune
from mlbase.batches import Batch, Batches, bytes_held
from mlbase.data.readers import unpack_for
from mlbase.errors import InputError
from mlbase.modules import working_copy
from mlbase.tasks import published
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.language import edit_distance
from tests.helpers import Then, compared, trained

transformers = pytest.importorskip("transformers")
SEPARATOR = 2


def noisy(model, share=0.3):
    changed = working_copy(model)
    with torch.no_grad():
        for weight in (x for x in changed.parameters() if x.ndim > 1):
            weight += share * weight.std() * torch.randn_like(weight)
    return changed


def bert(head, **settings):
    config = transformers.BertConfig(
        vocab_size=500,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        initializer_range=0.5,
        **settings,
    )
    return getattr(transformers, f"Bert{head}")(config).eval()


def pairs(queries, documents, types=True):
    """[CLS] query [SEP] document [SEP] padding, with the documents of a query together."""
    first = torch.randint(3, 500, (queries, 4)).repeat_interleave(documents, 0)
    ids = torch.cat([first, torch.randint(3, 500, (len(first), 14))], 1)
    ends = torch.randint(12, 18, (len(ids), 1))
    ids[:, 0], ids[:, 4] = 1, SEPARATOR
    mask = (torch.arange(18) <= ends).long()
    batch = {"input_ids": ids.scatter(1, ends, SEPARATOR) * mask, "attention_mask": mask}
    return batch | ({"token_type_ids": (torch.arange(18) > 4) * mask} if types else {})


def in_batches(columns, size=25):
    chunks = zip(*(x.split(size) for x in columns.values()), strict=True)
    return [dict(zip(columns, chunk, strict=True)) for chunk in chunks]


def test_explained_variance_is_the_worst_columns():
    x = torch.randn(200, 3) * torch.tensor([100, 1, 0.01]) + 5
    halved = Then(lambda y: y - (y - x.mean(0)) * torch.tensor([0.01, 0, 0.5]))
    quality = compared(Then(lambda y: y), halved, x.split(30))
    assert (quality.name, quality.after) == ("explained variance", pytest.approx(75, abs=0.01))
    assert quality.distance == pytest.approx(0.25 / 3, rel=0.25)


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_boxes_in_pixels_count_on_their_own_scale(axis):
    boxes = torch.rand(64, 50, 4) * 30 + torch.arange(50.0)[:, None] * 12
    x = torch.cat([boxes, torch.rand(64, 50, 80)], 2).movedim(2, axis)
    lost = Then(lambda y: y.index_fill(axis, torch.tensor([7]), 0.5))
    quality = compared(Then(lambda y: y), lost, x.split(16))
    assert quality.after == pytest.approx(0, abs=0.5)
    assert quality.distance == pytest.approx(1 / 84, rel=0.2)


def test_a_constant_column_is_no_total_loss():
    x = torch.cat([torch.randn(64, 2), torch.zeros(64, 1), torch.full((64, 1), 7.0)], 1)
    assert 99.9 < compared(Then(lambda y: y), Then(lambda y: y + 1e-3), [x]).after < 100


def test_with_labels_the_drop_is_the_rise_of_the_worst_targets_error():
    units = torch.tensor([100.0, 1])
    x = torch.randn(400, 2) * units
    y = x + 0.1 * torch.randn(400, 2) * units
    y[:5, 1] = math.nan
    changed = Then(lambda x: x + torch.tensor([0.05, 0.2]) * units)
    quality = compared(Then(lambda x: x), changed, list(zip(x.split(50), y.split(50), strict=True)))
    before, after = ((z - y).square().nanmean(0).sqrt()[1].item() for z in (x, changed(x)))
    assert (quality.before, quality.after) == pytest.approx((before, after), rel=1e-4)
    assert quality.drop == pytest.approx(100 * (after / before - 1), rel=1e-4)
    assert quality.drop < quality.bound < 1.3 * quality.drop


def test_labels_in_other_units_cannot_hide_a_loss():
    x = torch.randn(200, 2)
    with pytest.warns(UserWarning, match="cannot show a loss"):
        quality = compared(Then(lambda x: x), Then(lambda x: x / 2), [(x, 1000 * x + 5000)])
    assert (quality.name, quality.drop) == ("explained variance", pytest.approx(25, abs=1))


@pytest.mark.parametrize("end", [lambda x: x, torch.sigmoid])
def test_every_label_switched_on_is_a_loss_of_f1(end):
    x = torch.randn(300, 6) - 1
    y = (x + 0.3 * torch.randn_like(x) > 0).float()

    def f1(on):
        return float(200 * (on * y).sum() / (on.sum() + y.sum()))

    quality = compared(Then(end), Then(lambda x: end(x + 20)), [(x[:99], y[:99]), (x[99:], y[99:])])
    assert quality.name == "F1" and quality.distance > 1
    assert (quality.before, quality.after) == pytest.approx((f1(x > 0), f1(torch.ones_like(y))))


@torch.no_grad()
def test_a_config_tells_of_independent_labels():
    model = bert("ForSequenceClassification", num_labels=5)
    model.config.problem_type = "multi_label_classification"
    changed, batch = noisy(model, 0), pairs(100, 1)
    changed.classifier.bias += 50
    on = (model(**batch).logits > 0).sum()
    assert compared(model, changed, [batch]).after == pytest.approx(float(200 * on / (on + 500)))


@pytest.mark.parametrize(
    ("end", "labels"),
    [
        (lambda x: x, lambda y: y[:, None]),
        (lambda x: x, lambda y: F.one_hot(y).float()),
        (lambda x: x.softmax(1), lambda y: y),
        (lambda x: x[:, 1:] - x[:, :1], lambda y: y[:, None].float()),
        (lambda x: x[:, 1] - x[:, 0], lambda y: y),
        (lambda x: x.softmax(1)[:, 1:], lambda y: y.bool()),
        (lambda x: {"logits": x, "encoder_last_hidden_state": x[..., None] * 2}, lambda y: y),
    ],
)
def test_a_classifier_in_any_spelling_is_measured_by_its_accuracy(end, labels):
    x, shift = torch.randn(200, 2), torch.tensor([0.8, 0])
    y = (x + 0.5 * torch.randn_like(x)).argmax(1)
    quality = compared(Then(end), Then(lambda x: end(x + shift)), [(x, labels(y))])
    wanted = [100 * float((z.argmax(1) == y).double().mean()) for z in (x, x + shift)]
    assert (quality.name, quality.before, quality.after) == (
        "accuracy",
        *map(pytest.approx, wanted),
    )


class TwoOutputs(nn.Module):
    def __init__(self, is_upstream):
        super().__init__()
        self.first, self.is_upstream = nn.Linear(4, 4), is_upstream
        self.first.weight.data = torch.eye(4)

    def forward(self, x):
        features = self.first(x)
        return 2 * features, features if self.is_upstream else features.sin()


def test_features_beside_class_scores_are_no_second_answer_but_another_head_is():
    x = 3 * torch.randn(100, 4)
    sample = [Batch((x,), {}, x.argmax(1))]
    assert find_task(TwoOutputs(is_upstream=True), sample).name == "classification"
    with pytest.raises(InputError, match=r"task='classification'.*task='outputs'"):
        find_task(TwoOutputs(is_upstream=False), sample)


def test_an_encoder_is_no_classifier_of_its_datas_labels():
    y = torch.randint(5, (256,))
    x = torch.randn(5, 8)[y] + 0.3 * torch.randn(256, 8)
    encoder, data = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 64)), [(x, y)]
    with pytest.raises(InputError, match="task='embedding' if it is an encoder"):
        gnnprune.prune(encoder, data, max_macs=0.5)
    assert gnnprune.inspect(encoder, data).groups
    small = gnnprune.prune(encoder, data, max_macs=0.5, task="embedding")
    assert small.quality.name == "centred cosine"
    assert find_task(encoder, [Batch((x,), {}, y[torch.randperm(256)])]).name == "outputs"


def test_labels_numbered_in_another_way_neither_measure_nor_teach():
    x = torch.randn(512, 4)
    model = trained(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4)), x, x.argmax(1))
    data = [(part, (part.argmax(1) + 1) % 4) for part in x.split(16)]
    with pytest.warns(UserWarning, match="cannot show a loss"):
        small = gnnprune.retrain(gnnprune.prune(model, data, max_macs=0.3), data, epochs=3)
    assert small.quality.name == "top-1 agreement"
    bare = [part for part, _ in data]
    alone = gnnprune.prune(model, bare, max_macs=0.3, task="classification")
    torch.testing.assert_close(small.model(x), gnnprune.retrain(alone, bare, epochs=3).model(x))


def centred_cosine(new, old):
    return 100 * float(F.cosine_similarity(new - old.mean(0), old - old.mean(0)).mean())


def test_a_shared_direction_does_not_hide_what_an_embedding_lost():
    x = torch.randn(300, 16) + 10
    changed = Then(lambda y: y + y.roll(1, 1) - 10)
    quality = compared(Then(lambda y: y), changed, x.split(50), "embedding")
    assert F.cosine_similarity(changed(x), x).mean() > 0.99
    assert quality.after == pytest.approx(centred_cosine(changed(x), x), abs=1e-3)
    assert quality.distance == pytest.approx(quality.drop / 100, rel=0.1) and quality.drop > 25


def with_pooling(folder, config, normalizes=False):
    bert("Model").save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalizes]
    modules = [{"path": f"{i}_{x}", "type": f"st.models.{x}"} for i, x in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    return transformers.AutoModel.from_pretrained(folder)


@pytest.mark.parametrize(
    ("config", "normalizes", "pool"),
    [
        (
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            False,
            lambda x: x[0],
        ),
        ({"pooling_mode_mean_tokens": True}, True, lambda x: F.normalize(x.mean(0), dim=0)),
        ({"pooling_mode": "lasttoken"}, False, lambda x: x[-1]),
        ({"pooling_mode": ["cls", "max"]}, False, lambda x: torch.cat([x[0], x.amax(0)])),
    ],
)
@torch.no_grad()
def test_an_encoder_is_judged_after_its_own_pooling(tmp_path, config, normalizes, pool):
    model, batch = with_pooling(tmp_path, config, normalizes), pairs(60, 1)
    changed, real = noisy(model), batch["attention_mask"].bool()
    new, old = (
        torch.stack([pool(x[keep]) for x, keep in zip(m(**batch)[0], real, strict=True)])
        for m in (changed, model)
    )
    quality = compared(model, changed, in_batches(batch))
    assert quality.after == pytest.approx(centred_cosine(new, old), abs=1e-3)


def test_a_pooling_that_cannot_be_read_is_named(tmp_path):
    model = with_pooling(tmp_path, {"pooling_mode": "attention"})
    with pytest.raises(InputError, match=r"pooling in .*modules.json"):
        compared(model, model, [pairs(8, 1)])


def test_where_the_hub_does_not_answer_the_worst_usual_pooling_decides(tmp_path, monkeypatch):
    def unreachable(*_):
        raise published.Unreachable

    model, data = with_pooling(tmp_path, {"pooling_mode": "cls"}), in_batches(pairs(60, 1))
    known = compared(model, changed := noisy(model), data)
    monkeypatch.setattr(published, "published_file", unreachable)
    assert compared(model, changed, data).drop >= known.drop > 0


def ndcg(scores, gains):
    discounts = 1 / torch.log2(torch.arange(10.0) + 2)
    found, best = (gains.gather(1, x.argsort(1, descending=True)) for x in (scores, gains))
    return 100 * float(((found[:, :10] @ discounts) / (best[:, :10] @ discounts)).mean())


@pytest.mark.parametrize("types", [True, False])
@torch.no_grad()
def test_a_reranker_is_measured_within_each_query(types):
    model, batch = bert("ForSequenceClassification", num_labels=1), pairs(30, 12, types)
    changed, order = noisy(model), torch.randperm(360)
    old, new = (m(**batch).logits.view(30, 12) for m in (model, changed))
    gains = ((old + 0.2 * old.std() * torch.randn_like(old)).argsort(1).argsort(1) // 4).float()
    shuffled = {key: x[order] for key, x in (batch | {"labels": gains.flatten()}).items()}
    quality = compared(model, changed, in_batches(shuffled))
    assert (quality.before, quality.after) == pytest.approx((ndcg(old, gains), ndcg(new, gains)))
    first = F.one_hot(old.argmax(1), 12).float()
    assert compared(model, changed, in_batches(batch)).after == pytest.approx(ndcg(new, first))


def test_scores_that_are_all_alike_gain_nothing_from_the_order_of_the_data():
    x = torch.tensor([[2.0, 1, 0]]).repeat(20, 1)
    quality = compared(Then(lambda x: x), Then(lambda x: 0 * x), [(x, x > 1)], "ranking")
    assert quality.after == pytest.approx(100 * (1 + 1 / math.log2(3) + 1 / 2) / 3)


class Scorer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("as_loader", [False, True])
def test_whole_queries_are_set_aside(as_loader):
    columns = {"x": torch.randn(4000, 6), "query_id": torch.arange(4000) // 20}
    data = in_batches(columns)
    if as_loader:
        data = torch.utils.data.DataLoader(torch.utils.data.StackDataset(**columns), 32)
    small = gnnprune.prune(Scorer(), data, max_macs=0.5, calibration=128)
    queries = torch.cat([batch.target["query_id"] for batch in small.validation.batches])
    assert small.task.name == "ranking"
    assert queries.unique(return_counts=True)[1].tolist() == [20] * 13


def test_pairs_that_show_no_task_stop_with_the_choices_unless_the_validation_shows_it():
    model, data = bert("ForSequenceClassification", num_labels=1), in_batches(pairs(50, 1))
    with pytest.raises(InputError, match=r"task='ranking'.*task='classification'.*task='outputs'"):
        gnnprune.prune(model, data, max_macs=0.8)
    small = gnnprune.prune(model, data, max_macs=0.8, validation=in_batches(pairs(5, 10)))
    assert small.quality.name.startswith("nDCG@10")


def best_spans(output, batch):
    spans = []
    for start, end, mask in zip(*output.values(), batch["attention_mask"], strict=True):
        places = range(5, int(mask.sum()) - 1)
        candidates = [(i, j) for i in places for j in places if i <= j]
        spans.append(max(candidates, key=lambda x, s=start, e=end: s[x[0]] + e[x[1]]))
    return spans


def span_f1(found, wanted):
    scores = []
    for new, old in zip(found, wanted, strict=True):
        new, old = (set(range(i, j + 1)) for i, j in (new, old))
        scores.append(2 * len(new & old) / (len(new) + len(old)))
    return 100 * sum(scores) / len(scores)


@torch.no_grad()
def test_answers_are_measured_by_the_f1_of_their_spans():
    model, batch = bert("ForQuestionAnswering"), pairs(100, 1)
    changed = noisy(model)
    old, new = (best_spans(m(**batch), batch) for m in (model, changed))
    truth = old[:80] + [(5, 6)] * 20
    start, end = torch.tensor(truth).T
    labelled = in_batches(batch | {"start_positions": start, "end_positions": end})
    quality = compared(model, changed, labelled)
    assert quality.name == "span F1"
    wanted = span_f1(old, truth), span_f1(new, truth)
    assert (quality.before, quality.after) == pytest.approx(wanted, abs=0.5)


class Pointer(nn.Module):
    """Points at the tokens 3 and 4, or at the first if it finds them less than `sure`."""

    def __init__(self, sure):
        super().__init__()
        self.table, self.sure = nn.Embedding(500, 2), sure
        self.table.weight.data = F.pad(torch.eye(2), (0, 0, 3, 495))

    def forward(self, input_ids, attention_mask):
        start, end = self.table(input_ids).index_fill(1, torch.tensor([0]), self.sure).unbind(2)
        return {"start_logits": start, "end_logits": end}


def test_no_answer_is_an_answer_where_the_original_often_gives_it():
    batch = pairs(100, 1, types=False)
    batch["input_ids"][(batch["input_ids"] == 3) | (batch["input_ids"] == 4)] = 5
    batch["input_ids"][:70, 6:8] = torch.tensor([3, 4])
    assert compared(Pointer(0.5), Pointer(-1), [batch]).after == pytest.approx(70)


def test_answer_positions_do_not_reach_the_model():
    batch = pairs(40, 1) | {"start_positions": torch.full((40,), 6)}
    data = in_batches(batch | {"end_positions": torch.full((40,), 8)})
    small = gnnprune.prune(bert("ForQuestionAnswering"), data, max_macs=0.8)
    assert small.task.name == "question-answering" and 0 <= small.quality.after <= 100
    assert list(small.signature.example.kwargs) == list(pairs(1, 1))


def encoder_decoder(kind):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.5}
    settings = {
        "T5": {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
        "MBart": sizes,
        "Whisper": sizes | {"num_mel_bins": 4, "max_source_positions": 5},
    }[kind]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=40, d_model=16, **tokens, **settings)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    labels = torch.randint(3, 40, (32, 7))
    labels[:10, 5:] = -100
    if kind == "Whisper":
        return model, {"input_features": torch.randn(32, 4, 10), "labels": labels}
    return model, {"input_ids": torch.randint(3, 40, (32, 7)), "labels": labels}


@pytest.mark.parametrize("kind", ["T5", "MBart", "Whisper"])
@torch.no_grad()
def test_an_encoder_decoder_is_measured_by_the_perplexity_of_its_targets(kind):
    model, batch = encoder_decoder(kind)
    quality = compared(model, changed := noisy(model), in_batches(batch, 8))
    wanted = [float(m(**batch).loss.exp()) for m in (model, changed)]
    assert [quality.before, quality.after] == pytest.approx(wanted, rel=1e-4)
    assert "token error rate" in str(quality)


@torch.no_grad()
def test_the_error_rate_is_that_of_generating_token_by_token():
    model, batch = encoder_decoder("Whisper")
    changed, audio = noisy(model, 0.1), batch["input_features"]

    def generate(network):
        ids = torch.full((len(audio), 1), 2)
        for _ in range(7):
            last = network(input_features=audio, decoder_input_ids=ids).logits[:, -1:]
            ids = torch.cat([ids, last.argmax(2)], 1)
        return [x[: x.index(1) + 1] if 1 in x else x for x in ids[:, 1:].tolist()]

    old, new = generate(model), generate(changed)
    batches = list(Batches([batch], unpack_for(model, None)))
    task, [batch] = find_task(model, batches), batches
    guess = task.generate(lambda x: x.feed(model), batch)
    found = task.error_rates([task.generate(lambda x: x.feed(changed), batch, guess)], [guess])
    wanted = 100 * sum(map(edit_distance, new, old)) / sum(map(len, old))
    assert found == {"token error rate": pytest.approx(wanted)} and 0 < wanted < 100
    assert edit_distance("kitten", "sitting") == 3


def test_an_encoder_decoder_is_pruned_and_asks_for_targets():
    model, batch = encoder_decoder("T5")
    small = gnnprune.prune(model, in_batches(batch, 8), max_macs=0.8)
    assert small.task.name == "sequence-to-sequence"
    assert small.quality.after == pytest.approx(small.model(**batch).loss.exp().item(), rel=1e-3)
    with pytest.raises(InputError, match="needs the target's tokens"):
        gnnprune.prune(model, [{"input_ids": batch["input_ids"]}], max_macs=0.8)


@torch.no_grad()
def test_what_a_cache_holds_is_counted():
    config = transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=3, n_head=2)
    output = transformers.GPT2LMHeadModel(config)(torch.zeros(4, 10).long())
    assert bytes_held(output) == 4 * (4 * 10 * 8 + 3 * 2 * 4 * 10 * 32)
