"""Folders as `save_pretrained` writes them, for tiny models, and text that they can read."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "plot", "##s", "NA", "null"]
WORDS += ['"', ",", "007", "7", "the", "a", "Paris"]
LONGEST = 24
_BERT = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
_BERT |= {"num_hidden_layers": 1, "initializer_range": 0.3}
_TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": LONGEST}
_MODELS = {
    "classifier": ("BertForSequenceClassification", {"id2label": {0: "NEG", 1: "POS"}}),
    "tagger": ("BertForTokenClassification", {"id2label": {0: "O", 1: "B-LOC", 2: "I-LOC"}}),
    "reranker": ("BertForSequenceClassification", {"num_labels": 1}),
    "reader": ("BertForQuestionAnswering", {}),
    "encoder": ("BertModel", {}),
    "masked": ("BertForMaskedLM", {}),
    "causal": ("LlamaForCausalLM", {"bos_token_id": 2, "eos_token_id": 3}),
    "vit": (
        "ViTForImageClassification",
        {"image_size": 8, "patch_size": 4, "id2label": {0: "dog", 1: "cat", 2: "bird"}},
    ),
}


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", mask_token="[UNK]"
    )


def model(kind, **changes):
    name, fields = _MODELS[kind]
    stock = getattr(transformers, name)
    torch.manual_seed(0)
    sizes = _BERT if kind == "vit" else _BERT | _TEXT
    return stock(stock.config_class(**sizes | fields | changes)).eval()


def save(kind, folder, **changes):
    """Returns its `--net`."""
    model(kind, **changes).save_pretrained(folder)
    reader = transformers.ViTImageProcessor(size=8) if kind == "vit" else tokenizer()
    reader.save_pretrained(folder)
    return f"hf:{folder}"


def sentences(count, seed=0):
    draw = random.Random(seed)
    words = ["good", "bad", "film", "plots", "the", "a"]
    return [" ".join(draw.choices(words, k=draw.randint(2, 12))) for _ in range(count)]


def reviews(count, seed=0):
    """A TSV file's content."""
    rows = (f"{text}\t{int('good' in text)}\n" for text in sentences(count, seed))
    return "sentence\tlabel\n" + "".join(rows)
