"""How a tokenizer split its added words before they were added."""

import json
from dataclasses import dataclass
from typing import Any
from unicodedata import east_asian_width


@dataclass(frozen=True)
class Subwords:
    """An added word's original tokens: `ids` in running text, `bare_ids` with no leading space.

    `space_ids` are the separate tokens, if any, that now encode the space before the word.
    """

    ids: list[int]
    bare_ids: list[int]
    space_ids: list[int]


def find_original_subwords(tokenizer: Any) -> dict[int, Subwords]:
    """Return them for each non-special added token. Only fast tokenizers support this."""
    from tokenizers import Tokenizer

    added = tokenizer.added_tokens_decoder.items()
    words = {token_id: token.content for token_id, token in added if not token.special}
    if not (words and hasattr(tokenizer, "backend_tokenizer")):
        return {}
    config, subwords = json.loads(tokenizer.backend_tokenizer.to_str()), {}
    overrides: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
    original = Tokenizer.from_str(json.dumps(config | overrides))
    for token_id, word in words.items():
        takes_space = word[0].isalnum() and east_asian_width(word[0]) != "W"
        spaced = f" {word}" if takes_space else word
        ids, bare_ids = (
            original.encode(text, add_special_tokens=False).ids for text in (spaced, word)
        )
        *space_ids, last = tokenizer(spaced, add_special_tokens=False)["input_ids"] or [None]
        if ids and bare_ids and token_id not in ids + bare_ids:
            subwords[token_id] = Subwords(ids, bare_ids, space_ids if last == token_id else [])
    return subwords
