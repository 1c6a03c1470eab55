"""Random texts, for the steps that need some input when the user gives none."""

import random

from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext


def sample_random_texts(model: ModelContext, count: int, length: int, seed: int) -> list[Example]:
    """Return sequences of random intact words."""
    vocabulary, generator = model.vocabulary, random.Random(seed)
    intact_ids = model.damage.input_table.intact_ids
    token_ids = intact_ids[intact_ids < len(vocabulary.tokens)].tolist()
    word_ids = [index for index in token_ids if vocabulary.spellings[index].letters.isalpha()]
    length = min(length, model.window_length - 2)
    bodies = (
        generator.choices(word_ids or token_ids, k=generator.randint(length // 3 or 1, length))
        for _ in range(count)
    )
    return [Example(vocabulary.sequences.add_special_tokens(body)) for body in bodies]
