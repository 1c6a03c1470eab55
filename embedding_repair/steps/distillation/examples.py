"""Short texts around an added word, each tokenized with the word and with its subwords."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.sequences import TokenIds
from embedding_repair.core.checkpoint.subwords import Subwords
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.random_texts import sample_random_texts
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.steps.distillation.config import DistillationConfig

GENERATED_TEXT_COUNT, GENERATED_LENGTH, MAX_TEXT_COUNT = 64, 48, 2000
# The defaults of pieces_prior.contexts. A decoder gains nothing from more.
CONTEXT_COUNT, DECODER_CONTEXT_COUNT = 48, 12
# The tokens to the left and to the right of a word.
Context = tuple[TokenIds, TokenIds]


class DistillationExample(NamedTuple):
    """`spans` holds, for each token of `student`, its first and last position in `teacher`."""

    student: Example
    teacher: Example
    spans: list[tuple[int, int]]
    word_id: int


def build_examples(
    model: ModelContext,
    frozen: FrozenModel,
    texts: Sequence[Example],
    words: dict[int, Subwords],
    config: DistillationConfig,
) -> list[DistillationExample]:
    """Use a word's own contexts where `texts` have them, and else those of any other word."""
    sequences, generator = model.vocabulary.sequences, random.Random(config.seed)
    bodies = [sequences.strip_special_tokens(text.ids) for text in texts]
    occurrences: dict[int, list[tuple[TokenIds, int]]] = {word_id: [] for word_id in words}
    for body in bodies:
        for index, token_id in enumerate(body):
            if token_id in words:
                occurrences[token_id].append((body, index))
    other_contexts = _list_word_contexts(model, bodies, config)
    if len(other_contexts) < GENERATED_TEXT_COUNT * GENERATED_LENGTH // 2:
        other_contexts += _list_word_contexts(model, _generate_texts(model, frozen, config), config)

    max_length, examples = model.window_length, []
    count = config.contexts or (DECODER_CONTEXT_COUNT if model.task.generator else CONTEXT_COUNT)
    for word_id, word in words.items():
        sample = generator.sample(occurrences[word_id], min(len(occurrences[word_id]), count // 2))
        contexts = [(body[:index], body[index + 1 :]) for body, index in sample]
        for left, right in generator.choices(other_contexts, k=count - len(contexts)):
            contexts.append((left + word.space_ids, right))
        for left, right in contexts:
            left = left[-generator.randint(config.left_length // 2, config.left_length) :]
            ids = sequences.add_special_tokens([*left, word_id, *right[: config.right_length]])
            if (
                len((example := _align_tokenizations(ids, word_id, words)).teacher.ids)
                <= max_length
            ):
                examples.append(example)
    return examples


def create_teacher_batch(
    frozen: FrozenModel, examples: Sequence[DistillationExample], student: Batch
) -> tuple[Batch, Tensor, Tensor]:
    """Return the same texts in subwords, and where each student token's span starts and ends."""
    selected, length = [examples[index] for index in student.indices], student.ids.shape[1]
    spans = [example.spans + [(0, -1)] * (length - len(example.spans)) for example in selected]
    starts, ends = torch.tensor(spans, device=frozen.device).unbind(2)
    teachers = [example.teacher for example in selected]
    return frozen.create_batch(teachers, range(len(teachers))), starts, ends


def _list_word_contexts(
    model: ModelContext, bodies: Sequence[TokenIds], config: DistillationConfig
) -> list[Context]:
    spellings, contexts = model.vocabulary.spellings, []

    def continues_word(token_id: int) -> bool:
        return not spellings[token_id].starts_word and spellings[token_id].letters.isalnum()

    for body in bodies[:: len(bodies) // MAX_TEXT_COUNT + 1]:
        starts = [index for index, token_id in enumerate(body) if not continues_word(token_id)]
        for start, end in pairwise(starts):
            if start and spellings[body[start]].letters.isalpha():
                left = body[max(start - config.left_length, 0) : start]
                contexts.append((left, body[end : end + config.right_length]))
    # A script without spaces has no word boundaries.
    return contexts or [(body[:1], body[1:][: config.right_length]) for body in bodies if body]


def _generate_texts(
    model: ModelContext, frozen: FrozenModel, config: DistillationConfig
) -> list[TokenIds]:
    """A decoder generates its own. Random words serve any other model as well as real texts do."""
    sequences, length = model.vocabulary.sequences, config.left_length + config.right_length
    texts = sample_random_texts(model, 8 * GENERATED_TEXT_COUNT, length, config.seed)
    if not model.task.generator:
        return [sequences.strip_special_tokens(text.ids) for text in texts]
    prefix_length, size = len(sequences.prefix_ids), len(model.vocabulary.tokens)
    prompts = torch.tensor([text.ids[: prefix_length + 1] for text in texts[:GENERATED_TEXT_COUNT]])
    generated = model.task.generator(frozen.model, prompts, GENERATED_LENGTH, config.seed)
    return [[token_id for token_id in ids[prefix_length:] if token_id < size] for ids in generated]


def _align_tokenizations(
    ids: TokenIds, word_id: int, words: dict[int, Subwords]
) -> DistillationExample:
    teacher_ids, spans = list[int](), list[tuple[int, int]]()
    for index, token_id in enumerate(ids):
        subword_ids = [token_id]
        if word := words.get(token_id):
            space_count = len(word.space_ids)
            has_space = ids[max(index - space_count, 0) : index] == word.space_ids
            subword_ids = word.ids if has_space else word.bare_ids
            if has_space and space_count:
                # The subwords include the space, whose own tokens then have no span.
                del teacher_ids[-space_count:]
                spans[-space_count:] = [(len(teacher_ids), -1)] * space_count
        spans.append((len(teacher_ids), len(teacher_ids) + len(subword_ids) - 1))
        teacher_ids += subword_ids
    return DistillationExample(Example(ids), Example(teacher_ids), spans, word_id)
