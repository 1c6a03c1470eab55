"""Encoding texts as token ids: special tokens, pairs, windows and truncation."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger

TokenIds = list[int]
TextOrPair = str | tuple[str, str]
# Token ids, and segment ids unless they are all 0.
Encoding = tuple[TokenIds, list[int] | None]
WORD_END, CHARACTERS_PER_TOKEN = re.compile(r"(?<=\S) "), 7
# A tokenizer's output takes 40 bytes or more for each character, until only the ids are kept.
BATCH_CHARACTERS = 1_000_000


class PairLayout(NamedTuple):
    """A pair's special tokens. `segments` has the segment ids of its five parts, in order."""

    prefix: TokenIds
    separator: TokenIds
    suffix: TokenIds
    segments: list[list[int]]


def split_evenly(ids: TokenIds, max_length: int) -> list[TokenIds]:
    size = math.ceil(len(ids) / math.ceil(len(ids) / max_length)) if ids else 1
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _split_batches(texts: Iterable[Any]) -> Iterator[list[Any]]:
    """Group texts, pairs or lists of words into batches of about `BATCH_CHARACTERS`."""
    batch, character_count = [], 0
    for text in texts:
        batch.append(text)
        character_count += 32 + (len(text) if isinstance(text, str) else sum(map(len, text)))
        if character_count >= BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


class SequenceEncoder:
    def __init__(self, tokenizer: Any, position_count: int | None) -> None:
        self._tokenizer, self._position_count = tokenizer, position_count
        # Stands in for an empty text, to which a decoder's tokenizer adds no special token.
        self.blank_id = int(tokenizer.eos_token_id or 0)

    @cached_property
    def boundary_ids(self) -> TokenIds:
        """The special tokens around every text, such as [CLS] and [SEP]."""
        return list(self._tokenizer("")["input_ids"])

    @property
    def prefix_ids(self) -> TokenIds:
        return self._affixes[0]

    @property
    def suffix_ids(self) -> TokenIds:
        return self._affixes[1]

    def add_special_tokens(self, ids: TokenIds) -> TokenIds:
        return self.prefix_ids + ids + self.suffix_ids

    def strip_special_tokens(self, ids: TokenIds) -> TokenIds:
        return ids[len(self.prefix_ids) : len(ids) - len(self.suffix_ids)]

    def clamp_length(self, max_length: int) -> int:
        limit = min(max_length, self._tokenizer.model_max_length)
        if self._position_count:
            # RoBERTa reserves two positions for padding, which its tokenizer usually accounts for.
            reserved = 0 if self._tokenizer.model_max_length <= self._position_count else 2
            limit = min(limit, self._position_count - reserved)
        return int(limit)

    def encode(self, texts: Sequence[TextOrPair], max_length: int) -> list[Encoding]:
        return list(self._encode_truncated(texts, self.clamp_length(max_length)))

    def encode_with_offsets(
        self, texts: Sequence[str]
    ) -> list[tuple[TokenIds, list[tuple[int, int]]]]:
        """Return ids and character offsets, without truncation or special tokens."""
        return [
            pair
            for batch in self._encode_fast(texts, return_offsets_mapping=True)
            for pair in zip(batch["input_ids"], batch["offset_mapping"], strict=True)
        ]

    def encode_words(self, sentences: Sequence[list[str]]) -> list[list[TokenIds]]:
        """Return at least one token for each word of each sentence."""
        batches = self._encode_fast(filter(None, sentences), is_split_into_words=True)
        encodings = (encoding for batch in batches for encoding in batch.encodings)
        results, unknown_id = [], self._tokenizer.unk_token_id
        fallback_id = self.blank_id if unknown_id is None else unknown_id
        for words in sentences:
            ids_by_word: list[TokenIds] = [[] for _ in words]
            if words:
                encoding = next(encodings)
                for token_id, word_index in zip(encoding.ids, encoding.word_ids, strict=True):
                    ids_by_word[word_index].append(token_id)
            results.append([ids or [fallback_id] for ids in ids_by_word])
        return results

    def encode_windows(self, texts: Sequence[str], max_length: int) -> list[list[TokenIds]]:
        """Split each text into the fewest windows of equal length."""
        capacity = self.clamp_length(max_length) - len(self.add_special_tokens([]))
        return [
            [*map(self.add_special_tokens, split_evenly(ids, capacity) or [[self.blank_id]])]
            for batch in _split_batches(texts)
            for ids in self._tokenizer(batch, add_special_tokens=False)["input_ids"]
        ]

    @cached_property
    def pair_layout(self) -> PairLayout:
        encoded = self._tokenizer("a", "b")
        ids, text_ids = encoded["input_ids"], encoded.sequence_ids()
        segments = encoded.get("token_type_ids") or [0] * len(ids)
        first, second = text_ids.index(0), text_ids.index(1)
        edges = [0, first, first + text_ids.count(0), second, second + text_ids.count(1), len(ids)]
        parts = [slice(*pair) for pair in pairwise(edges)]
        prefix, separator, suffix = (ids[part] for part in parts[::2])
        return PairLayout(prefix, separator, suffix, [segments[part] for part in parts])

    @property
    def pair_overhead(self) -> int:
        """The number of special tokens in a pair."""
        return sum(map(len, self.pair_layout[:3]))

    def join_pair(self, first: TokenIds, second: TokenIds) -> Encoding:
        prefix, separator, suffix, (before, left, between, right, after) = self.pair_layout
        segments = before + left[:1] * len(first) + between + right[:1] * len(second) + after
        return prefix + first + separator + second + suffix, segments if any(segments) else None

    def count_truncated(self, texts: Sequence[TextOrPair], max_length: int) -> int:
        limit = self.clamp_length(max_length)
        # No token is shorter than a byte, so most texts need no second tokenization.
        long_texts = (
            text
            for text in texts
            if len((text if isinstance(text, str) else "".join(text)).encode()) + 6 > limit
        )
        return sum(len(ids) > limit for ids, _ in self._encode_truncated(long_texts, limit + 1))

    def log_truncation(self, count: int, max_length: int) -> None:
        if count:
            subject = "1 text was" if count == 1 else f"{count:,} texts were"
            limit = self.clamp_length(max_length)
            logger.warning(f"{subject} truncated to {limit} tokens (runtime.max_length).")

    @cached_property
    def _affixes(self) -> tuple[TokenIds, TokenIds]:
        ids, bare = (
            self._tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (True, False)
        )
        start = next(i for i in range(len(ids) + 1) if ids[i : i + len(bare)] == bare)
        return ids[:start], ids[start + len(bare) :]

    def _encode_truncated(self, texts: Iterable[TextOrPair], limit: int) -> Iterator[Encoding]:
        for batch in _split_batches(texts):
            prefixes = [self._shorten_text(text, limit) for text in batch]
            encoded = self._tokenizer(
                prefixes, truncation=True, max_length=limit, return_attention_mask=False
            )
            segment_lists = encoded.get("token_type_ids") or [[]] * len(batch)
            for text, prefix, ids, segments in zip(
                batch, prefixes, encoded["input_ids"], segment_lists, strict=True
            ):
                if len(ids) < limit and prefix != text:
                    full = self._tokenizer(text, truncation=True, max_length=limit)
                    ids, segments = full["input_ids"], full.get("token_type_ids") or []
                yield ids or [self.blank_id], segments if any(segments) else None

    def _shorten_text(self, text: TextOrPair, limit: int) -> TextOrPair:
        """Return a prefix of complete words that probably has `limit` tokens or more."""
        if not isinstance(text, str) or self._tokenizer.truncation_side != "right":
            return text
        end = WORD_END.search(text, CHARACTERS_PER_TOKEN * limit)
        return text[: end.start()] if end else text

    def _encode_fast(self, texts: Iterable[Any], **options: bool) -> Iterator[Any]:
        for batch in _split_batches(texts):
            if not hasattr(self._tokenizer, "backend_tokenizer"):
                raise RepairError("This task needs a fast tokenizer, which returns token offsets.")
            yield self._tokenizer(batch, add_special_tokens=False, **options)
