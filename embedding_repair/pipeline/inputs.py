"""Everything that a repair starts from: the model, the encoded data and the config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.damage import Damage
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.examples import MAX_TRAINING_LENGTH, WINDOW_LENGTH, Example, Targets
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.split import Split
from embedding_repair.core.task.base import Task
from embedding_repair.core.types import ModelInput, TextSplits, get_text
from embedding_repair.core.utils.log import logger
from embedding_repair.tasks import detect_task, restore_task


@dataclass(frozen=True)
class RepairInputs:
    model: ModelContext
    data: Split
    config: RepairConfig

    @classmethod
    def from_texts(
        cls,
        source: ModelSource,
        texts: TextSplits,
        config: RepairConfig,
        donor: ModelSource | None = None,
    ) -> Self:
        """Detect the damage and encode `texts`. The result has no labels yet."""
        from embedding_repair.detection import detect_damage

        vocabulary, requires_head = source.vocabulary, not config.finetune.new_head
        damage = detect_damage(source, config.detect, donor, requires_head=requires_head)
        logger.info(damage.summarize())
        data = _encode_texts(vocabulary, texts, config.runtime.max_length)
        return cls.from_split(source, damage, data, config, donor)

    @classmethod
    def from_split(
        cls,
        source: ModelSource,
        damage: Damage,
        data: Split,
        config: RepairConfig,
        donor: ModelSource | None,
    ) -> Self:
        sections = config.runtime, config.detect, config.spell_prior, config.output_prior
        model = ModelContext(source, source.find_embeddings(), damage, Task(), *sections, donor)
        return cls(model, data, config).without_labels()

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def scored_examples(self) -> list[Example]:
        return self.data.select_scored(self.task)

    def with_labels(
        self, task: Task, targets: Targets, groups: Sequence[int], held_out: Collection[int] = ()
    ) -> Self:
        return self._replace_task(task, self.data.with_targets(targets, groups, held_out))

    def without_labels(self) -> Self:
        """Return the inputs of a prior, whose task is that of the model's stored head."""
        task = self.data.encoding_task
        task = detect_task(self.model.source) if type(task) is Task else task
        return self._replace_task(Task() if task.is_new else task, self.data.without_targets())

    def _replace_task(self, task: Task, data: Split) -> Self:
        task = task.bind_vocabulary(self.model.vocabulary, self.config.finetune)
        return replace(self, model=replace(self.model, task=task), data=data)


def _encode_texts(vocabulary: Vocabulary, texts: TextSplits, max_length: int | None) -> Split:
    task, sequences = restore_task(texts.encoding_task), vocabulary.sequences
    window_length, default_length = max_length or WINDOW_LENGTH, task.encoder.default_max_length

    def encode_inputs(inputs: Sequence[ModelInput], length: int) -> list[Example]:
        sequences.log_truncation(task.encoder.count_truncated(vocabulary, inputs, length), length)
        return task.encoder.encode(vocabulary, inputs, length)

    unlabeled = encode_inputs(texts.test, max_length or default_length)
    plain_windows = sequences.encode_windows(texts.plain, window_length)
    unlabeled += [Example(ids) for windows in plain_windows for ids in windows]
    if texts.is_self_supervised:
        by_text = sequences.encode_windows([*map(get_text, texts.train)], window_length)
        labeled = [Example(windows[0]) for windows in by_text]
        unlabeled += [
            Example(ids, group=index)
            for index, windows in enumerate(by_text)
            for ids in windows[1:]
        ]
    else:
        # The backward pass keeps every layer's attention maps, which grow quadratically.
        labeled = encode_inputs(texts.train, max_length or min(default_length, MAX_TRAINING_LENGTH))
    return Split(labeled, unlabeled, len(texts.test), texts.is_self_supervised, task)
