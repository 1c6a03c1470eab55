"""Tiny real models, and a toy language for them to learn."""

import copy
import csv
import random
from functools import cache

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from embedding_repair.core.checkpoint.patch import Rows

CLASSES = ["neutral", "positive", "negative"]
STEMS = {
    "neutral": ["walk", "look", "open", "count", "print", "paint"],
    "positive": ["enjoy", "cheer", "delight", "thrill", "charm", "help"],
    "negative": ["hurt", "fail", "annoy", "ruin", "sicken", "harm"],
}
ENDINGS = ["", "s", "ed", "ing", "er"]
FILLERS = [
    a + b for a in ("ba", "ko", "mi", "tu", "ze", "lo") for b in ("n", "ra", "x", "pe", "do")
]
WORDS = [
    stem + ending for stems in STEMS.values() for stem in stems for ending in ENDINGS
] + FILLERS
BERT_TABLE = "bert.embeddings.word_embeddings.weight"
LETTERS = "abcdefghijklmnopqrstuvwxyz"
FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "deberta-v2", "modernbert"]


def sentences(count, seed):
    """(text, class) pairs in which one word decides the class."""
    draw, pairs = random.Random(seed), []
    for number in range(count):
        label = CLASSES[number % 3]
        words = draw.choices(FILLERS, k=draw.randint(3, 9))
        words.insert(draw.randint(0, len(words)), draw.choice(STEMS[label]) + draw.choice(ENDINGS))
        pairs.append((" ".join(words), label))
    return pairs


def write_csv(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def tokenizer_for(family):
    """The family's own kind of vocabulary: WordPiece, byte-level or SentencePiece."""
    if family in ("bert", "distilbert", "electra"):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *WORDS]
        tokens += [f"##{letter}" for letter in LETTERS]
        return tf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family in ("xlm-roberta", "deberta-v2"):
        pieces = [*special, "▁", *LETTERS, *(f"▁{word}" for word in WORDS)]
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        pieces = [*special, "Ġ", *LETTERS, *(f"Ġ{word}" for word in WORDS)]
        vocab = {piece: i for i, piece in enumerate(pieces)}
        backend = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", ignore_merges=True))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if family == "gpt2":
        return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    roles = dict(zip(("cls", "pad", "sep", "unk", "mask"), special, strict=True))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, **{f"{role}_token": token for role, token in roles.items()}
    )


def build(family="bert", width=32, loader=tf.AutoModelForSequenceClassification, **options):
    tokenizer = tokenizer_for(family)
    sizes = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 2 * width}
    particular = {
        "electra": {"embedding_size": width // 2},
        "deberta-v2": {
            "relative_attention": True,
            "position_buckets": 8,
            "pos_att_type": ["p2c", "c2p"],
            "share_att_key": True,
            "position_biased_input": False,
            "pooler_hidden_size": width,
        },
        "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    }
    settings = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 40,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
        "eos_token_id": None,
        "initializer_range": 0.05,
        "id2label": dict(enumerate(CLASSES)),
    }
    config = tf.AutoConfig.for_model(
        family, **settings | sizes | particular.get(family, {}) | options
    )
    torch.manual_seed(0)
    return loader.from_config(config).eval(), tokenizer


def teach(model, tokenizer, steps=120, targets=None):
    """`targets` gives each class's values, for a regressor."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        texts, labels = zip(*sentences(33, 1000 + step), strict=True)
        wanted = torch.tensor([targets[it] if targets else CLASSES.index(it) for it in labels])
        optimizer.zero_grad()
        model(
            **tokenizer(list(texts), padding=True, return_tensors="pt"), labels=wanted
        ).loss.backward()
        optimizer.step()
    return model, tokenizer


def stories(count, seed):
    """Texts in which each word's stem follows from the one before, for a language model."""
    draw, stems, texts = random.Random(seed), [it for group in STEMS.values() for it in group], []
    for _ in range(count):
        start = draw.randrange(len(stems))
        words = [stems[(start + step) % len(stems)] + draw.choice(ENDINGS) for step in range(10)]
        texts.append(" ".join(words))
    return texts


@cache
def _language_model(kind):
    if kind == "seq2seq":
        tokenizer = tokenizer_for("xlm-roberta")
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        config = tf.T5Config(
            vocab_size=len(tokenizer),
            pad_token_id=1,
            decoder_start_token_id=1,
            dropout_rate=0,
            **sizes,
        )
        torch.manual_seed(0)
        model = tf.T5ForConditionalGeneration(config)
    elif kind == "masked":
        model, tokenizer = build(loader=tf.AutoModelForMaskedLM, num_hidden_layers=2)
    else:
        family = "gpt2" if kind == "tied" else "llama"
        tokenizer, options = tokenizer_for("gpt2"), {"pad_token_id": None, "num_hidden_layers": 2}
        model, _ = build(family, loader=tf.AutoModelForCausalLM, **options)
    optimizer = torch.optim.Adam(model.eval().parameters(), 1e-2 if kind == "seq2seq" else 5e-3)
    for step in range(300 if kind in ("masked", "seq2seq") else 120):
        optimizer.zero_grad()
        language_loss(model, tokenizer, stories(24, 1000 + step)).backward()
        optimizer.step()
    return model, tokenizer


def language_model(kind):
    """A model that has learned the stories: a tied or untied decoder, masked or seq2seq."""
    return copy.deepcopy(_language_model(kind))


def language_loss(model, tokenizer, texts):
    """By plain transformers, for stories."""
    ids = torch.tensor(tokenizer(texts)["input_ids"])
    if model.config.is_encoder_decoder or tokenizer.mask_token_id is None:
        return model(ids, labels=ids).loss
    hidden = (torch.arange(ids.shape[1]) + torch.arange(len(ids))[:, None]) % 5 == 0
    hidden[:, [0, -1]] = False
    masked = ids.masked_fill(hidden, tokenizer.mask_token_id)
    return model(masked, labels=ids.masked_fill(~hidden, -100)).loss


def save(model, tokenizer, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


def break_rows(model, ids, value=0.0):
    model.get_input_embeddings().weight.data[list(ids)] = value


def weights(folder):
    return {
        k: v for file in sorted(folder.glob("*.safetensors")) for k, v in load_file(file).items()
    }


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def changed_rows(before, after):
    """For each tensor whose bytes differ between two folders, the rows that do."""
    old, new = weights(before), weights(after)
    assert {k: (v.dtype, v.shape) for k, v in old.items()} == {
        k: (v.dtype, v.shape) for k, v in new.items()
    }
    differs = {
        name: (old[name].view(torch.uint8) != new[name].view(torch.uint8))
        .reshape(len(old[name]), -1)
        .any(1)
        for name in old
    }
    return {name: rows.nonzero()[:, 0].tolist() for name, rows in differs.items() if rows.any()}


@torch.no_grad()
def stock_logits(folder, texts):
    """What plain transformers computes."""
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    return model(**tokenizer(list(texts), padding=len(texts) > 1, return_tensors="pt")).logits


def stock_labels(folder, texts):
    names = tf.AutoConfig.from_pretrained(folder).id2label
    return [names[best] for best in stock_logits(folder, texts).argmax(1).tolist()]


def encode(inputs, texts):
    return inputs.task.encoder.encode(
        inputs.model.vocabulary, texts, inputs.config.runtime.max_length
    )


def rows(result):
    """The rows that a repair or a step gives the model's one table."""
    (found,) = result.patch.tables.values() or [Rows(torch.empty(0).long(), torch.empty(0, 0))]
    return found


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
