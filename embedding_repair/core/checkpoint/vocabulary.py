"""A tokenizer's tokens, in a form that is the same for every tokenizer family."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from embedding_repair.core.checkpoint.sequences import SequenceEncoder
from embedding_repair.core.checkpoint.sequences import TokenIds as TokenIds
from embedding_repair.core.checkpoint.subwords import Subwords, find_original_subwords
from embedding_repair.core.utils.errors import RepairError, get_first_line
from embedding_repair.core.utils.process_state import silence_transformers

WORD_START_MARKERS = ("Ġ", "▁")


@dataclass(frozen=True)
class Spelling:
    letters: str
    starts_word: bool


def load_tokenizer(directory: Path, model_name: str) -> Any:
    from transformers import AutoTokenizer

    silence_transformers()
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        cause = get_first_line(error)
        raise RepairError(f"Cannot load the tokenizer of {model_name}: {cause}") from error
    # Without its vocabulary file, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise RepairError(f"The tokenizer of {model_name} has no vocabulary file.")
    return tokenizer


def _find_position_limit(config: Mapping[str, Any]) -> int | None:
    """Return the smallest limit on a sequence's length among the parts that read text."""
    sections = [config, *(config.get(name) for name in ("encoder", "decoder", "text_config"))]
    limits = [
        section.get(key)
        for section in sections
        if isinstance(section, Mapping)
        for key in ("max_position_embeddings", "n_positions", "max_seq_len")
    ]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


class Vocabulary:
    def __init__(self, tokenizer: Any, model_config: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.sequences = SequenceEncoder(tokenizer, _find_position_limit(model_config))

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the token-to-id mapping, independent of the files that store it."""
        return hashlib.sha256(json.dumps(sorted(self.ids.items())).encode()).hexdigest()

    @cached_property
    def tokens(self) -> list[str]:
        """Indexed by id, with "" for an unassigned id."""
        tokens = [""] * (max(self.ids.values()) + 1)
        for token, token_id in sorted(self.ids.items()):
            tokens[token_id] = token
        return tokens

    @cached_property
    def special_ids(self) -> list[int]:
        return sorted(self.tokenizer.all_special_ids)

    @cached_property
    def added_ids(self) -> set[int]:
        """The tokens that bypass the subword algorithm, special or not."""
        return set(self.tokenizer.added_tokens_decoder)

    @cached_property
    def base_size(self) -> int:
        """The vocabulary size without the trailing added tokens."""
        return max(set(range(len(self.tokens))) - self.added_ids, default=0) + 1

    @cached_property
    def reserved_ids(self) -> list[int]:
        """Special tokens without a standard role, whose spelling carries no meaning."""
        roles = ("bos", "eos", "unk", "cls", "sep", "mask", "pad")
        role_ids = {getattr(self.tokenizer, f"{role}_token_id") for role in roles}
        added = self.tokenizer.added_tokens_decoder.items()
        return [token_id for token_id, token in added if token.special and token_id not in role_ids]

    @cached_property
    def subwords(self) -> dict[int, Subwords]:
        return find_original_subwords(self.tokenizer)

    @cached_property
    def spellings(self) -> list[Spelling]:
        starts = [token.startswith(WORD_START_MARKERS) for token in self.tokens]
        if sum(starts) > sum(token.startswith("##") for token in self.tokens):
            pairs = zip(self.tokens, starts, strict=True)
            return [Spelling(token[1:] if start else token, start) for token, start in pairs]
        return [Spelling(t.removeprefix("##"), not t.startswith("##")) for t in self.tokens]

    def format_token(self, token_id: int) -> str:
        """Return the token for display, without space markers or byte escapes."""
        text = self.tokenizer.decode([token_id]).strip()
        prefix = "" if self.spellings[token_id].starts_word or text.startswith("##") else "…"
        if not text or "\ufffd" in text:
            return self.tokens[token_id]
        return str(prefix + text if text.isalnum() else text)

    def check_token_ids(self, texts: Iterable[TokenIds], row_count: int) -> None:
        if (max_id := max(map(max, texts), default=0)) >= row_count:
            token = self.tokens[max_id]
            raise RepairError(
                f"A text contains the token {token!r}, for which the model has no row."
            )
