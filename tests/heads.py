"""Tiny models with the heads that read more than one text, and data for each."""

import copy
import json
import random
from functools import cache

import torch
import transformers as tf

from tests import tiny

TAGS = ["O", "B-GOOD", "I-GOOD", "B-BAD", "I-BAD"]
CHOICES = ["first", "second", "third"]


def word(draw, label):
    return draw.choice(tiny.STEMS[label]) + draw.choice(tiny.ENDINGS)


def fillers(draw, low, high):
    return draw.choices(tiny.FILLERS, k=draw.randint(low, high))


def tagged(count, seed):
    """An entity is a word with a feeling, and any neutral word straight after it."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        tokens, tags = [], []
        for label, kind in draw.sample([("positive", "GOOD"), ("negative", "BAD")], 2):
            entity = [word(draw, label), word(draw, "neutral")][: draw.randint(1, 2)]
            before = fillers(draw, 1, 3)
            tokens += before + entity
            tags += ["O"] * len(before) + [f"B-{kind}", f"I-{kind}"][: len(entity)]
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def questions(count, seed, gap=3):
    """The answer is the positive word."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        answer = word(draw, "positive")
        words = [*fillers(draw, gap, 2 * gap), answer, word(draw, "negative")]
        draw.shuffle(words)
        start = len(" ".join([*words[: words.index(answer)], ""]))
        row = {"context": " ".join(words), "question": " ".join(fillers(draw, 2, 3))}
        rows.append(row | {"answers": {"text": [answer], "answer_start": [start]}})
    return rows


def choices(count, seed):
    """The right choice is the positive one."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        labels = draw.sample(tiny.CLASSES, 3)
        texts = [" ".join([*fillers(draw, 0, 2), word(draw, label)]) for label in labels]
        row = {"context": " ".join(fillers(draw, 2, 5)), "label": CHOICES[labels.index("positive")]}
        rows.append(row | dict(zip(CHOICES, texts, strict=True)))
    return rows


def _with_spans(draw, words):
    text, spans = "", []
    for it in words:
        text += " ".join([*fillers(draw, 1, 2), ""])
        spans.append([len(text), len(text + it)])
        text += f"{it} "
    return text.strip(), spans


def spanned(count, seed):
    """The class is that of the word in the first span. The text holds a word of every class."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        labels = draw.sample(tiny.CLASSES, 3)
        text, spans = _with_spans(draw, [word(draw, label) for label in labels])
        first, second = draw.sample(range(3), 2)
        rows.append({"text": text, "spans": [spans[first], spans[second]], "label": labels[first]})
    return rows


def pronouns(count, seed):
    """In GAP's columns. The pronoun means the positive word, which may be neither of the two."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        labels = draw.sample(tiny.CLASSES, 3)
        words = [*(word(draw, label) for label in labels), draw.choice(["he", "she"])]
        text, spans = _with_spans(draw, words)
        row = {"ID": f"row-{number}", "Text": text}
        for name, place in ("Pronoun", 3), ("A", 0), ("B", 1):
            row |= {name: words[place], f"{name}-offset": spans[place][0]}
        flags = [str(label == "positive").upper() for label in labels]
        rows.append(row | {"A-coref": flags[0], "B-coref": flags[1]})
    return rows


def _tagger_batch(tokenizer, seed):
    rows = tagged(32, seed)
    words = [row["tokens"] for row in rows]
    given = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = [
        [-100 if it is None else TAGS.index(row["tags"][it]) for it in given.word_ids(number)]
        for number, row in enumerate(rows)
    ]
    return {**given, "labels": torch.tensor(labels)}


def _answerer_batch(tokenizer, seed):
    rows = questions(32, seed)
    parts = ([row[key] for row in rows] for key in ("question", "context"))
    given = tokenizer(*parts, padding=True, return_tensors="pt")
    starts = [row["answers"]["answer_start"][0] for row in rows]
    places = torch.tensor([given.char_to_token(n, start, 1) for n, start in enumerate(starts)])
    return {**given, "start_positions": places, "end_positions": places}


def choice_inputs(tokenizer, rows):
    pairs = [(row["context"], row[name]) for row in rows for name in CHOICES]
    given = tokenizer(pairs, padding=True, return_tensors="pt")
    return {key: values.view(len(rows), len(CHOICES), -1) for key, values in given.items()}


def _chooser_batch(tokenizer, seed):
    rows = choices(16, seed)
    labels = torch.tensor([CHOICES.index(row["label"]) for row in rows])
    return choice_inputs(tokenizer, rows) | {"labels": labels}


HEADS = {
    "tag": (tf.AutoModelForTokenClassification, dict(enumerate(TAGS)), _tagger_batch),
    "answer": (tf.AutoModelForQuestionAnswering, {0: "LABEL_0", 1: "LABEL_1"}, _answerer_batch),
    "choose": (tf.AutoModelForMultipleChoice, {0: "LABEL_0", 1: "LABEL_1"}, _chooser_batch),
}


@cache
def _trained(head):
    loader, names, batch = HEADS[head]
    model, tokenizer = tiny.build(loader=loader, id2label=names)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(120):
        optimizer.zero_grad()
        model(**batch(tokenizer, 1000 + step)).loss.backward()
        optimizer.step()
    return model, tokenizer


def trained(head):
    """By plain transformers."""
    return copy.deepcopy(_trained(head))


def as_embedder(folder, modes=("mean_tokens",), modules=("Normalize",)):
    """Give a saved encoder the files of a sentence-transformers model."""
    listed = [
        {"path": f"{n}_{name}" if n else "", "type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(["Transformer", "Pooling", *modules])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {f"pooling_mode_{mode}": True for mode in modes}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_table(path, rows):
    return tiny.write_csv(path, list(rows[0]), [row.values() for row in rows])
