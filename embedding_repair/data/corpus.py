"""A streamed corpus of plain text, reduced to a sample of bounded size."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.examples import WINDOW_LENGTH
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.log import logger
from embedding_repair.data.duplicates import normalize_text

# A long document is cut before a space, so that a part of it can be held out.
PASSAGE = re.compile(r"(?s).{1,4000}(?=\s|$)|.{1,4000}")
# English prose has 4 to 5.
BYTES_PER_TOKEN = 5
# Added to each passage's size, since a corpus of very short lines costs memory too.
OVERHEAD_BYTES = 32


def split_passages(texts: Iterable[str]) -> Iterator[str]:
    return (passage for text in texts for passage in PASSAGE.findall(text) if passage.strip())


def compute_sample_bytes(task: Task, config: RepairConfig) -> int:
    """Return the size of the text that the longest training run can read, or the minimum."""
    language, context = config.language, config.context_prior
    window_count = language.max_steps * language.batch_size
    if not task.language_objective:
        window_count = max(window_count, context.max_steps * context.batch_size)
    window_bytes = (config.runtime.max_length or WINDOW_LENGTH) * BYTES_PER_TOKEN + OVERHEAD_BYTES
    return max(window_count * window_bytes, int(config.data.min_sample_megabytes * 1e6))


def sample_corpus(
    name: str, texts: Iterator[str], source: ModelSource, task: Task, config: RepairConfig
) -> list[str]:
    """Return all `texts` if they fit, and else a uniform sample of their distinct passages."""
    max_bytes, head, head_bytes = compute_sample_bytes(task, config), [], 0
    for text in texts:
        head.append(text)
        if (head_bytes := head_bytes + _measure_bytes(text)) > max_bytes:
            break
    else:
        return head
    sample, passage_count = _UniformSample(max_bytes, config.data.sample_seed), 0
    contexts = _AddedTokenContexts(source, max_bytes, config.data.added_token_passages)
    for passage_count, passage in enumerate(split_passages(chain(head, texts)), 1):
        key = normalize_text(passage)
        sample.add(key, (passage_count, passage))
        contexts.add(key, (passage_count, passage))
    passages = [passage for _, passage in sorted((sample.passages | contexts.passages).values())]
    logger.info(
        f"{name}: using a sample of {len(passages):,} distinct passages out of {passage_count:,}, "
        "enough for the training steps. data.min_sample_megabytes enlarges it."
    )
    return passages


def _measure_bytes(text: str) -> int:
    return len(text.encode()) + OVERHEAD_BYTES


class _UniformSample:
    """The passages with the lowest seeded hashes, which copies and order cannot affect."""

    def __init__(self, max_bytes: int, seed: int) -> None:
        self.passages: dict[str, tuple[int, str]] = {}
        self._max_heap: list[tuple[int, str]] = []
        self._free_bytes, self._salt = max_bytes, seed.to_bytes(4)

    def add(self, key: str, numbered_passage: tuple[int, str]) -> None:
        if key in self.passages:
            return
        digest = hashlib.blake2b(key.encode(), digest_size=8, salt=self._salt).digest()
        heapq.heappush(self._max_heap, (-int.from_bytes(digest), key))
        self.passages[key] = numbered_passage
        self._free_bytes -= _measure_bytes(numbered_passage[1])
        while self._free_bytes + (size := self._measure_last()) <= 0:
            del self.passages[heapq.heappop(self._max_heap)[1]]
            self._free_bytes += size

    def _measure_last(self) -> int:
        return _measure_bytes(self.passages[self._max_heap[0][1]][1])


class _AddedTokenContexts:
    """The first passages with each added token, which a uniform sample would miss if it is rare."""

    def __init__(self, source: ModelSource, max_bytes: int, max_passages: int) -> None:
        from tokenizers import Tokenizer, models

        added = source.vocabulary.tokenizer.added_tokens_decoder.values()
        words = sorted(
            {normalize_text(token.content) for token in added if not token.special} - {""}
        )
        # With no other vocabulary, a tokenizer is a fast search for many strings at once.
        self._matcher = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        self._matcher.add_tokens(words)
        # By token id, the passages and the bytes that it may still add.
        self._quotas = {
            self._matcher.token_to_id(word): (max_passages, max_bytes // len(words))
            for word in (words if max_passages else ())
        }
        self.passages: dict[str, tuple[int, str]] = {}

    def add(self, key: str, numbered_passage: tuple[int, str]) -> None:
        if not self._quotas or key in self.passages:
            return
        for token_id in self._quotas.keys() & self._matcher.encode(key).ids:
            self.passages[key] = numbered_passage
            passage_count, byte_count = self._quotas.pop(token_id)
            byte_count -= _measure_bytes(numbered_passage[1])
            if passage_count > 1 and byte_count > 0:
                self._quotas[token_id] = passage_count - 1, byte_count
