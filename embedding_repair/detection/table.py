"""Detecting the broken rows of one table."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from embedding_repair.core.checkpoint import faults
from embedding_repair.core.checkpoint.architecture import build_meta_model
from embedding_repair.core.checkpoint.chunks import compute_row_norms
from embedding_repair.core.checkpoint.damage import NEW, BrokenRow, TableDamage
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DetectionConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.detection.added_tokens import find_new_words
from embedding_repair.detection.ignore import get_token_ids
from embedding_repair.detection.row_statistics import (
    DOMINANT_LOGIT,
    UNDER_TRAINED,
    RowStatistics,
    select_trailing_run,
)
from embedding_repair.detection.scale import compute_expected_norm, find_healthy_norm

Reasons = dict[int, str]


@dataclass(frozen=True)
class TableChecker:
    source: ModelSource
    table: Table
    vocabulary: Vocabulary
    matches_tokenizer: bool
    config: DetectionConfig

    @cached_property
    def tokens(self) -> list[str]:
        """Rows past the tokenizer are never read, but each one yields a logit."""
        tokens = self.vocabulary.tokens[: self.table.row_count] if self.matches_tokenizer else []
        if self.matches_tokenizer and not self.table.is_output:
            return tokens
        return tokens + [""] * (self.table.row_count - len(tokens))

    @cached_property
    def matrix(self) -> Tensor:
        return self.table.read()[: len(self.tokens)]

    @cached_property
    def norms(self) -> Tensor:
        return compute_row_norms(self.matrix)

    def find_damage(self, layer_scale: float, output_damage: TableDamage | None) -> TableDamage:
        """`output_damage` is that of the LM head, if it is a separate table."""
        tokens, config = self.tokens, self.config
        reasons, unused = Reasons(), self._find_zero_padding()
        if self.matches_tokenizer:
            reasons = dict.fromkeys(self._get_configured_ids(), "named")
            unused |= {i for i, token in enumerate(tokens) if not token}
        typical_norm = self._find_typical_norm([*reasons, *unused], layer_scale)
        detected: Reasons = {}
        if config.automatic:
            detected = faults.find_faults(self.matrix, self.norms, typical_norm, config)
        reasons |= {i: reason for i, reason in detected.items() if i not in unused}

        suspects: Reasons = {}
        healthy_ids = torch.tensor(
            sorted(set(range(len(tokens))) - unused - detected.keys() - {*reasons})
        )
        if config.automatic and len(healthy_ids) > 3:
            get_value = self.source.config.get
            init_std = get_value("initializer_range") or get_value("initializer_factor")
            stats = RowStatistics(self.matrix, healthy_ids, init_std)
            new, suspects = self._find_untrained_rows(stats, typical_norm)
            last_trained_id = max({*healthy_ids.tolist()} - new.keys() - suspects.keys(), default=0)
            unseen = self._find_unseen_rows(stats, reasons, output_damage, last_trained_id)
            reasons = {i: reasons[i] for i in reasons.keys() - unseen}
            suspects |= dict.fromkeys(unseen, UNDER_TRAINED)
            if self.table.is_output:
                reasons = self._find_harmful_logits(stats, unused, detected) | reasons
            reasons = new | reasons
            suspects = {i: reason for i, reason in suspects.items() if i not in reasons}
        if config.suspects:
            reasons, suspects = reasons | suspects, {}

        def list_rows(rows: Reasons) -> list[BrokenRow]:
            return [BrokenRow(i, tokens[i], rows[i], self.table.name) for i in sorted(rows)]

        # Output rows that were never a target are not representative training data.
        unused |= suspects.keys() if self.table.is_output else set()
        return TableDamage(
            table=self.table.name,
            size=len(tokens),
            typical_norm=typical_norm,
            matches_tokenizer=self.matches_tokenizer,
            broken=list_rows(reasons),
            unused=sorted(unused - reasons.keys()),
            suspect=list_rows(suspects),
        )

    def _find_typical_norm(self, ignored: list[int], layer_scale: float) -> float:
        norms = self.norms.clone()
        norms[ignored] = 0
        expected = compute_expected_norm(self.source, self.table, layer_scale)
        typical_norm = self.config.typical_norm or find_healthy_norm(norms, expected)
        if typical_norm is not None:
            return typical_norm
        groups = faults.find_norm_groups(norms)
        if not self.config.automatic:
            return groups[0][0]
        description = ", ".join(f"{count:,} near {norm:.3g}" for norm, count in groups[:4])
        raise RepairError(
            f"Cannot tell which rows of {self.table.name} are the healthy ones, so nothing was "
            f"changed. Their norms form groups ({description}), and the model's other weights "
            "do not decide it. Set detect.typical_norm to the norm of a healthy row."
        )

    def _find_untrained_rows(
        self, stats: RowStatistics, typical_norm: float
    ) -> tuple[Reasons, Reasons]:
        """Return the rows that still have a resize's initialization, and the suspect rows."""
        healthy_ids = stats.healthy_ids
        added = healthy_ids[
            torch.isin(healthy_ids, torch.tensor([*self.vocabulary.added_ids], dtype=torch.long))
        ]
        new = select_trailing_run(added, stats.is_mean_row(added))
        suspects = healthy_ids[
            self.norms[healthy_ids] < typical_norm / self.config.max_norm
        ].tolist()
        noise = select_trailing_run(added, stats.is_random_init(added))
        if self.table.is_output:
            new, suspects = new + noise, suspects + stats.find_untrained_cluster().tolist()
        else:
            # Fine-tuning hardly moves an input row, so the model may have learned to use this one.
            suspects += noise
        if self.matches_tokenizer:
            words = find_new_words(stats, self.vocabulary, set(suspects))
            # Special tokens that came with new words are new as well.
            new += words + (noise if set(noise) & set(words) else [])
        return dict.fromkeys(new, NEW), dict.fromkeys(suspects, UNDER_TRAINED)

    def _find_unseen_rows(
        self,
        stats: RowStatistics,
        detected: Reasons,
        output_damage: TableDamage | None,
        last_trained_id: int,
    ) -> list[int]:
        """Rows that look broken only because their token never occurred in training.

        An added token that precedes a trained one was in the vocabulary during training.
        """
        trained_size = max(self.vocabulary.base_size, last_trained_id)
        base_reasons = {i: reason for i, reason in detected.items() if i < trained_size}
        if self.table.is_output:
            duplicate_ids = [i for i, reason in base_reasons.items() if reason == faults.IDENTICAL]
            return stats.select_unseen_targets(torch.tensor(duplicate_ids, dtype=torch.long))
        # Weight decay shrinks an input row that is never read.
        suspects = output_damage.suspect if output_damage else []
        return [row.id for row in suspects if base_reasons.get(row.id) == faults.NEAR_ZERO]

    def _find_harmful_logits(
        self, stats: RowStatistics, unused: set[int], detected: Reasons
    ) -> Reasons:
        """Return the unused output rows that would corrupt or dominate every prediction."""
        ids = torch.tensor(sorted(unused), dtype=torch.long)
        is_zero = torch.tensor(
            [detected.get(i) in (faults.ZERO, faults.NEAR_ZERO) for i in ids.tolist()]
        )
        dominant_ids = (
            ids[is_zero.bool() | stats.is_random_init(ids)] if stats.has_offset else ids[:0]
        )
        corrupting_reasons = (faults.NOT_FINITE, faults.EXPLODED)
        return dict.fromkeys(dominant_ids.tolist(), DOMINANT_LOGIT) | {
            i: detected[i] for i in unused if detected.get(i) in corrupting_reasons
        }

    def _find_zero_padding(self) -> set[int]:
        """Return the padding tokens with a zero row and no second role, such as EOS."""
        tokenizer, config = self.vocabulary.tokenizer, self.source.config
        sections = [config, *(value for value in config.values() if isinstance(value, dict))]
        padding = {tokenizer.pad_token_id, *(section.get("pad_token_id") for section in sections)}
        roles = ("bos", "eos", "unk", "cls", "sep")
        padding -= {getattr(tokenizer, f"{role}_token_id") for role in roles}
        zero_ids = {i for i in range(len(self.tokens)) if i in padding and not self.matrix[i].any()}
        # Some decoders start from the padding token, and only some of those keep its row at zero.
        if (start := config.get("decoder_start_token_id")) in zero_ids:
            embedding = build_meta_model(self.source).get_input_embeddings()
            return zero_ids if embedding.padding_idx == start else zero_ids - {start}
        return zero_ids

    def _get_configured_ids(self) -> list[int]:
        vocabulary, config = self.vocabulary, self.config
        for token_id in config.ids:
            if token_id >= len(self.tokens):
                raise RepairError(
                    f"detect.ids: {token_id} is past the last id, {len(self.tokens) - 1}."
                )
        return [*config.ids, *get_token_ids(vocabulary, config.tokens, "detect.tokens")]


def check_bias(table: Table, head: TableDamage, vocabulary: Vocabulary) -> TableDamage:
    """A value is broken if it is not finite, or was zeroed together with its row."""
    values = table.read()[:, 0].float()
    # Minus infinity bans a token on purpose.
    reasons = dict.fromkeys((~(values < torch.inf)).nonzero()[:, 0].tolist(), faults.NOT_FINITE)
    if values[head.intact_ids].ne(0).float().mean() > 0.9:
        reasons |= dict.fromkeys(head.ids[values[head.ids] == 0].tolist(), faults.ZERO)
    tokens = dict(enumerate(vocabulary.tokens if head.matches_tokenizer else ()))
    broken = [BrokenRow(i, tokens.get(i, ""), reasons[i], table.name) for i in sorted(reasons)]
    unused = {*head.unused, *(values == -torch.inf).nonzero()[:, 0].tolist()} - reasons.keys()
    return TableDamage(
        table.name, table.row_count, 0, head.matches_tokenizer, broken, sorted(unused)
    )
