"""The encoded examples of a repair, with the labels that a step may see."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from embedding_repair.core.examples import Example, Targets
from embedding_repair.core.task.base import Task
from embedding_repair.core.training.resuming import TrainingSnapshot
from embedding_repair.core.utils.errors import RepairError

# Without labeled texts, a few others still show the report's reader what changed.
SHOWN_EXAMPLE_COUNT = 64


@dataclass(frozen=True)
class Split:
    """A labeled example has its target only where the current step may train on it.

    Attributes:
        labeled: The examples that are scored.
        unlabeled: The `test_count` examples to predict, and then the windows of plain text.
        is_self_supervised: `labeled` is a sample of the plain texts. An unlabeled example's
            `group` is then the index of the labeled example that it continues, if any.
        encoding_task: The task that encoded the examples.
        snapshots: Paused polish runs, on parts of `labeled`.
    """

    labeled: list[Example]
    unlabeled: list[Example]
    test_count: int = 0
    is_self_supervised: bool = False
    encoding_task: Task = field(default_factory=Task)
    snapshots: Sequence[TrainingSnapshot] = ()

    def with_targets(
        self, targets: Targets, groups: Sequence[int], held_out: Collection[int] = ()
    ) -> "Split":
        hidden = set(held_out)
        labeled = [
            example._replace(
                target=None if index in hidden else targets[index], group=groups[index]
            )
            for index, example in enumerate(self.labeled)
        ]
        unlabeled = [example for example in self.unlabeled if example.group not in hidden]
        return replace(self, labeled=labeled, unlabeled=unlabeled)

    def without_targets(self) -> "Split":
        return replace(self, labeled=[example._replace(target=None) for example in self.labeled])

    @property
    def texts(self) -> list[Example]:
        """What a prior may read: never a text that is itself a target."""
        if self.is_self_supervised:
            return [example for example in self.plain if example.group < 0]
        return [text for item in self.labeled + self.unlabeled for text in item.split_sequences()]

    @property
    def plain(self) -> list[Example]:
        return self.unlabeled[self.test_count :]

    @property
    def test(self) -> list[Example]:
        return self.unlabeled[: self.test_count]

    @property
    def training(self) -> list[Example]:
        return [example for example in self.labeled if example.target is not None]

    @property
    def held_out_indices(self) -> list[int]:
        return [index for index, example in enumerate(self.labeled) if example.target is None]

    def select_scored(self, task: Task) -> list[Example]:
        """Return the examples that a step is scored on: those whose targets it has not seen."""
        held_out = [self.labeled[index] for index in self.held_out_indices]
        if task.objective:
            return [*map(task.apply_objective, held_out)] if self.is_self_supervised else []
        if task.structured_encoder and type(task) is not type(self.encoding_task):
            return []
        candidates = self.test if task.structured_encoder else self.unlabeled
        return held_out if self.labeled else candidates[:SHOWN_EXAMPLE_COUNT]


def split_groups(groups: Sequence[int], fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """Return the training indices, and the validation indices: `fraction` of the groups."""
    from sklearn.model_selection import GroupShuffleSplit

    if (group_count := len(set(groups))) < 2:
        raise RepairError(
            f"A validation split needs at least 2 groups, got {group_count}. Add training data or "
            "set polish.patience=0."
        )
    size = min(max(round(fraction * group_count), 1), group_count - 1)
    splitter = GroupShuffleSplit(1, test_size=size, random_state=seed)
    training, validation = next(splitter.split(groups, groups=groups))
    return training.tolist(), validation.tolist()
