"""Predicting any number of texts in constant memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.inference import predict_with_fp32_fallback
from embedding_repair.core.task.base import Task
from embedding_repair.core.types import Record
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.data.dataset import read_inputs
from embedding_repair.data.loading import assign_row_ids, get_row_ids
from embedding_repair.data.predictions import Chunk

CHUNK_TEXTS, CHUNK_CHARACTERS = 8192, 16_000_000


def _take_chunk(records: Iterator[Record]) -> list[Record]:
    chunk, character_count = [], 0
    for record in records:
        chunk.append(record)
        character_count += len(record.text) + len(str(record.cells))
        if len(chunk) == CHUNK_TEXTS or character_count >= CHUNK_CHARACTERS:
            break
    return chunk


def stream_outputs(
    source: ModelSource, task: Task, file: str, records: Iterable[Record], config: RepairConfig
) -> Iterator[Chunk]:
    """`file` names the origin of `records` in errors."""
    vocabulary, remaining = source.vocabulary, assign_row_ids(records)
    max_length = config.runtime.max_length or task.encoder.default_max_length
    frozen = FrozenModel(
        source, source.find_embeddings(with_missing_rows=False), task, config.runtime
    )
    matrix, requires_fp32 = frozen.embedding.matrix, task.decoder.requires_fp32(config.submit)
    truncated_count = text_count = 0
    while chunk := _take_chunk(remaining):
        texts = read_inputs(task, file, chunk, config.data)
        examples = task.encoder.encode(vocabulary, texts, max_length)
        truncated_count += task.encoder.count_truncated(vocabulary, texts, max_length)
        vocabulary.check_token_ids((example.ids for example in examples), len(matrix))
        token_ids = {token_id for example in examples for token_id in example.ids}
        if not matrix[[frozen.pad_id or 0, *token_ids]].float().square().sum(1).isfinite().all():
            raise RepairError(
                f"{source.name} has non-finite rows for these texts. Repair it first."
            )
        # Only the first chunk calibrates the quantized layers.
        with frozen.patched(Patch(), () if text_count else examples, requires_fp32=requires_fp32):
            outputs = predict_with_fp32_fallback(frozen, examples)
        if outputs.dtype != object and not np.isfinite(outputs).all():
            raise RepairError(f"{source.name} gives NaN. `embedding-repair detect` says why.")
        yield get_row_ids(chunk), texts, outputs
        text_count += len(chunk)
        if text_count % (8 * CHUNK_TEXTS) == 0:
            logger.info(f"{text_count:,} texts predicted")
    vocabulary.sequences.log_truncation(truncated_count, max_length)
