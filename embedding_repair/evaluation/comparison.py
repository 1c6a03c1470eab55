"""How closely one model's outputs follow another's."""

import math
from contextlib import ExitStack

import torch

from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.task.base import Task
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.types import ModelInput, get_text
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import track_progress
from embedding_repair.data.dataset import (
    build_input_columns,
    get_prediction_task,
    load_plain_texts,
    read_inputs,
)
from embedding_repair.data.loading import Unlabeled, get_source_name, load_records
from embedding_repair.tasks import detect_task

MAX_WINDOW_LENGTH = 1024  # A language model has a vocabulary of logits for each token.


def compare_models(
    model: ModelSource, reference: ModelSource, texts: Unlabeled, config: RepairConfig
) -> dict[str, float]:
    tasks, max_length = (detect_task(model), detect_task(reference)), config.runtime.max_length
    if type(tasks[0]) is not type(tasks[1]) or len(tasks[0].names) != len(tasks[1].names):
        raise RepairError(f"{model.name} and {reference.name} have different heads.")
    if model.vocabulary.tokens[: len(reference.vocabulary.tokens)] != reference.vocabulary.tokens:
        raise RepairError(f"{model.name} and {reference.name} have different tokenizers.")
    inputs, sides = _read_inputs(reference, tasks[1], texts, config), []
    values_by_name: dict[str, list[torch.Tensor]] = {}
    with ExitStack() as stack:
        for source, task in zip((model, reference), tasks, strict=True):
            # Logits are comparable only for the same tokens, so added tokens are not used.
            vocabulary = (reference if task.language_objective else source).vocabulary
            task = get_prediction_task(source, config) if task.structured_encoder else task
            task = task.bind_vocabulary(vocabulary, config.finetune)
            tables = source.find_embeddings(with_missing_rows=False)
            examples = _encode_inputs(task, vocabulary, inputs, max_length)
            vocabulary.check_token_ids((example.ids for example in examples), tables[0].row_count)
            frozen = FrozenModel(source, tables, task, config.runtime)
            stack.enter_context(frozen.patched(Patch(), examples, requires_fp32=True))
            sides.append((frozen, examples))
        if not task.language_objective:
            count = task.encoder.count_truncated(vocabulary, inputs, max_length)
            vocabulary.sequences.log_truncation(
                count, max_length or task.encoder.default_max_length
            )
        stack.enter_context(torch.no_grad())
        for indices in track_progress(frozen.split_micro_batches(examples), "Comparing"):
            batches = [(side, side.create_batch(encoded, indices)) for side, encoded in sides]
            results = (ForwardResult(side.run(batch), batch) for side, batch in batches)
            for name, values in task.head.compute_agreement(*results).items():
                values_by_name.setdefault(name, []).append(torch.as_tensor(values).cpu().double())
    means = {name: float(torch.cat(values).mean()) for name, values in values_by_name.items()}
    if not all(map(math.isfinite, means.values())):
        raise RepairError("One of the models gives NaN. `embedding-repair detect` says why.")
    return {"texts": len(inputs), **task.head.summarize_agreement(means)}


def _read_inputs(
    source: ModelSource, task: Task, texts: Unlabeled, config: RepairConfig
) -> list[ModelInput]:
    if not (task.structured_encoder or config.data.pair_column):
        return [*load_plain_texts(texts, config)]
    task = get_prediction_task(source, config)
    columns = build_input_columns(task, config.data)
    records = load_records(texts, columns, writes_ids=False, checks_ids=False)
    return read_inputs(task, get_source_name(texts, labeled=False), records, config.data)


def _encode_inputs(
    task: Task, vocabulary: Vocabulary, inputs: list[ModelInput], max_length: int | None
) -> list[Example]:
    if not task.language_objective:
        return task.encoder.encode(vocabulary, inputs, max_length)
    by_text = vocabulary.sequences.encode_windows(
        [*map(get_text, inputs)], max_length or MAX_WINDOW_LENGTH
    )
    return [task.apply_objective(Example(ids)) for windows in by_text for ids in windows]
