"""The sentences that benchmarks score on."""

import re

from embedding_repair.config import RepairConfig
from embedding_repair.data.dataset import load_plain_texts

SENTENCE_END = r"(?<=[a-z)]{2}[.!?]) +(?=[A-Z])"
MIN_WORDS, MAX_WORDS = 6, 50


def load_sentences(file: str) -> list[str]:
    parts = (
        it for text in load_plain_texts(file, RepairConfig()) for it in re.split(SENTENCE_END, text)
    )
    return [part for part in parts if MIN_WORDS <= len(part.split()) <= MAX_WORDS]
