"""From a file's records to token ids."""

from collections.abc import Sequence

from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig
from embedding_repair.core.examples import UNLIMITED_LENGTH, Example
from embedding_repair.core.types import ModelInput, Record

# The cell of a pair's second text, where no column names it.
PAIR_KEY = "pair"


class InputEncoder:
    """Encodes single texts and pairs. Every `max_length` is `runtime.max_length`, or None."""

    def __init__(self, default_max_length: int = UNLIMITED_LENGTH) -> None:
        self.default_max_length = default_max_length

    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        """Return what the model is asked about `record`. A `RepairError` names `file`."""
        pair = record.cells.get(data.pair_column or PAIR_KEY)
        return record.text if pair is None else {"text": record.text, PAIR_KEY: pair}

    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[ModelInput], max_length: int | None
    ) -> list[Example]:
        """Return one example for each input."""
        texts, max_length = [*map(_convert_to_pair, inputs)], max_length or self.default_max_length
        return [Example(*encoded) for encoded in vocabulary.sequences.encode(texts, max_length)]

    def count_truncated(
        self, vocabulary: Vocabulary, inputs: Sequence[ModelInput], max_length: int | None
    ) -> int:
        """Return how many inputs `encode` reads only in part."""
        texts, max_length = [*map(_convert_to_pair, inputs)], max_length or self.default_max_length
        return vocabulary.sequences.count_truncated(texts, max_length)

    def get_slice(self, model_input: ModelInput) -> str:
        """Return the name of the data slice that is also scored separately, if any."""
        return ""


def _convert_to_pair(model_input: ModelInput) -> str | tuple[str, str]:
    if isinstance(model_input, str):
        return model_input
    text: str = model_input["text"]
    return (text, model_input[PAIR_KEY]) if PAIR_KEY in model_input else text
