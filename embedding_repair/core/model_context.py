"""The model that a step repairs."""

from dataclasses import dataclass, field

import torch

from embedding_repair.core.checkpoint.damage import Damage, TableDamage
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.subwords import Subwords
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Spelling, Vocabulary
from embedding_repair.core.config import (
    CalibrationConfig,
    DetectionConfig,
    RuntimeConfig,
    SpellingConfig,
)
from embedding_repair.core.examples import WINDOW_LENGTH
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.hardware import choose_device
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import UnsupportedModelError

DamagedTable = tuple[Table, TableDamage]


@dataclass(frozen=True)
class ModelContext:
    """`tables[0]` is the input embedding matrix. The configs are those that several steps use."""

    source: ModelSource
    tables: list[Table]
    damage: Damage
    task: Task
    runtime: RuntimeConfig
    detection: DetectionConfig
    spelling: SpellingConfig
    calibration: CalibrationConfig
    donor: ModelSource | None = None
    _loaded: list[FrozenModel] = field(default_factory=list)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.source.vocabulary

    @property
    def device(self) -> torch.device:
        return choose_device(self.runtime)

    @property
    def window_length(self) -> int:
        """The most tokens in a window of plain text."""
        return self.vocabulary.sequences.clamp_length(self.runtime.max_length or WINDOW_LENGTH)

    @property
    def checked_tables(self) -> list[DamagedTable]:
        return list(zip(self.tables, self.damage.tables, strict=True))

    @property
    def damaged_tables(self) -> list[DamagedTable]:
        return [(table, damage) for table, damage in self.checked_tables if damage.broken]

    @property
    def output_table(self) -> DamagedTable:
        """Of a language model."""
        return next((table, damage) for table, damage in self.checked_tables if table.is_output)

    @property
    def is_encoder(self) -> bool:
        """Like BERT: one stack that reads text alone, with a special token on each side."""
        from transformers.models.auto import modeling_auto

        config, boundary_ids = self.source.config, self.vocabulary.sequences.boundary_ids
        is_text_model = config.get("model_type") in {
            *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
            *modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        }
        has_boundaries = len(set(boundary_ids)) == len(boundary_ids) == 2
        return is_text_model and has_boundaries and not config.get("is_encoder_decoder")

    def get_spellings(self, damage: TableDamage) -> list[Spelling]:
        """A row without a token, or of another tokenizer, has an empty spelling."""
        spellings = self.vocabulary.spellings[: damage.size] if damage.matches_tokenizer else []
        return spellings + [Spelling("", True)] * (damage.size - len(spellings))

    def find_paired_table(self, table: Table, damage: TableDamage) -> DamagedTable | None:
        """Return another matrix of the model in which some of these broken tokens are intact."""
        for other, other_damage in self.checked_tables:
            is_comparable = other_damage.matches_tokenizer and not (other.is_bias or table.is_bias)
            if (
                other != table
                and is_comparable
                and torch.isin(damage.ids, other_damage.intact_ids).any()
            ):
                return other, other_damage
        return None

    def find_added_words(self, damage: TableDamage) -> dict[int, Subwords]:
        """Return the broken added tokens that the original tokenizer could spell."""
        subwords = self.vocabulary.subwords if damage.matches_tokenizer else {}
        words = {row.id: subwords[row.id] for row in damage.broken if row.id in subwords}
        unknown_ids = {self.vocabulary.tokenizer.unk_token_id}
        return {token_id: word for token_id, word in words.items() if set(word.ids) - unknown_ids}

    def load_frozen_model(self) -> FrozenModel:
        """Loaded once for this context and its copies, unless they need another head."""
        is_consistent = all(damage.matches_tokenizer for damage in self.damage.tables)
        if self.task.language_objective and not is_consistent:
            raise UnsupportedModelError("Its decoder has another tokenizer than the checkpoint's.")
        tasks = [self.task, *(model.task for model in self._loaded)]
        head, *loaded_heads = ((type(task), task.is_new) for task in tasks)
        if loaded_heads != [head]:
            self._loaded.clear()
            self._loaded.append(FrozenModel(self.source, self.tables, self.task, self.runtime))
        return self._loaded[0]

    def release_frozen_model(self) -> None:
        self._loaded.clear()
