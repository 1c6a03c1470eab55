"""The task: which components serve one kind of head, and how it is stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.examples import Array, Batch, Example, Targets
from embedding_repair.core.task.decoder import Blender, Decoder, LinearModel
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import Head
from embedding_repair.core.task.loss import LanguageObjective, Loss, SelfSupervisedObjective
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import InputSchema, Record
from embedding_repair.core.utils.errors import RepairError

if TYPE_CHECKING:
    from torch import Tensor

# Given the model, prompts of one length, a token count and a seed or None for greedy decoding.
TextGenerator = Callable[[Any, "Tensor", int, int | None], list[list[int]]]


class ContextPolicy(NamedTuple):
    """How the context prior suits a task. To a classifier, "good" and "bad" are not alike."""

    uses_cooccurrence: bool = False
    epoch_fraction: float = 1.0
    depth_fraction: float = 1.0


class OutputCalibrator(NamedTuple):
    """`fit` returns the task, calibrated on the outputs for a held-out `fraction` of the labels."""

    fraction: float
    fit: Callable[[Array, Targets], "Task"]


class Components:
    """The parts of a task. A part that is None does not apply, nor does any step that needs it.

    Attributes:
        head: Loads and calls the model.
        text_encoder: Encodes texts and pairs.
        structured_encoder: Takes its place where an input is more than that.
        decoder: Turns outputs into predictions and output files.
        blender: Combines the outputs of several models.
        metric: Scores predictions. A model without a known head has none.
        loss: Trains on the labels, or on the examples of `objective`.
        linear_model: Predicts the outputs from other features.
        calibrator: Is fitted to a newly trained head's outputs.
        objective: Scores the model without labels.
        language_objective: The same, for a model with a logit for each token.
        proxy_objective: The same, if the model was made for something else.
        consistency_loss: Sums the distances of plain texts' outputs from reference outputs.
        generator: Continues any text.
    """

    head: Head = Head()
    text_encoder: InputEncoder = InputEncoder()
    structured_encoder: InputEncoder | None = None
    decoder: Decoder = Decoder()
    blender: Blender = Blender()
    metric: Metric
    loss: Loss
    linear_model: LinearModel | None = None
    calibrator: OutputCalibrator | None = None
    objective: SelfSupervisedObjective | None = None
    language_objective: LanguageObjective | None = None
    proxy_objective: SelfSupervisedObjective | None = None
    consistency_loss: Callable[["Tensor", "Tensor", Batch], "Tensor"] | None = None
    generator: TextGenerator | None = None
    context_policy = ContextPolicy()


@dataclass
class Task(Components):
    """One kind of head. A subclass stores fields, and composes its parts in `__post_init__`.

    This class itself serves a model whose head we do not know.

    Attributes:
        names: Of the outputs, such as the classes.
        is_new: Whether the head is yet to be trained.
        key: The task's name in `finetune.task`.
        marker: The entries that identify the task in a stored record.
        data_keys: Which of data.labels, targets, span_columns and choice_columns it reads.
    """

    names: list[str] = field(default_factory=list)
    is_new: bool = False

    key: ClassVar[str] = ""
    marker: ClassVar[dict[str, Any]] = {"kind": "body"}
    data_keys: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        """Return the task of the model's stored head, or None if that is of another kind."""
        return cls()

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        """Return the columns of the task's files."""
        return InputSchema()

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> "Task":
        """Return the stored head's task with the user's output names, or raise `RepairError`."""
        raise create_missing_head_error(source)

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple["Task", list[Any]]:
        """Return the task and each record's target. A `RepairError` for a label names `file`."""
        raise create_missing_head_error(source)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = (task_field.name for task_field in fields(cls))
        return cls(**{name: stored[name] for name in names if name in stored})

    def to_json(self) -> dict[str, Any]:
        return self.identity | asdict(self)

    def bind_vocabulary(self, vocabulary: Vocabulary, finetune: FinetuneConfig) -> Self:
        """Return the task with the ids of the tokens that it needs."""
        return self

    def apply_objective(self, text: Example, seed: int = 0) -> Example:
        """Return the self-supervised example for `text`, or `text` if there is no objective."""
        return self.objective.build_example(text, seed) if self.objective else text

    @property
    def identity(self) -> dict[str, Any]:
        return {"names": self.names, **self.marker}

    @property
    def encoder(self) -> InputEncoder:
        return self.structured_encoder or self.text_encoder

    @property
    def encoding_task(self) -> "Task":
        """The task that encodes the inputs. Where any will do, all heads share cached priors."""
        return self if self.structured_encoder or self.objective else Task()

    @property
    def has_trained_head(self) -> bool:
        return bool(self.names) and not self.is_new


def create_missing_head_error(source: ModelSource, task_key: str = "") -> RepairError:
    if task_key:
        return RepairError(
            f"{source.name} has no head for the task {task_key!r}. finetune.new_head=true adds one."
        )
    if source.head_class.endswith("ForSequenceClassification") or not source.head_class:
        return RepairError(
            f"{source.name} is not a classifier with two or more classes. If it is a regressor, "
            "name its columns in data.targets."
        )
    return RepairError(
        f"{source.name} is a {source.head_class}, which has no classification head, so it cannot "
        "train on labels or predict them. `embedding-repair run` repairs it without --train, and "
        "finetune.new_head=true adds a head."
    )
