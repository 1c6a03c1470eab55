"""How a task loads and calls its transformers model."""

from typing import TYPE_CHECKING, Any, NamedTuple

from embedding_repair.core.examples import Array, Batch, Example

if TYPE_CHECKING:
    from torch import Tensor


class ForwardResult(NamedTuple):
    """What the transformers model returned for `batch`."""

    result: Any
    batch: Batch


class Head:
    """The base class serves a model without a head that we know, through its hidden states."""

    auto_class_name = "AutoModel"
    # A trained prior is rejected if it keeps less than this fraction of the input dependence.
    # A good repair can halve the variance of raw logits.
    min_retained_dependence = 0.25

    @property
    def config_overrides(self) -> dict[str, Any]:
        """Keyword arguments for `from_pretrained`."""
        return {}

    @property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that a new head adds to the vocabulary, by id."""
        return {}

    def select_required_keys(self, model: Any, keys: list[str]) -> list[str]:
        """Return those of the missing `keys` without which `model` cannot serve the task."""
        return [key for key in keys if "pooler" not in key]

    def initialize(self, model: Any) -> None:
        """Set up a new head in the loaded `model`."""

    def prepare_example(self, example: Example, config: Any) -> Example:
        """Return `example` as a model with the transformers `config` is to read it."""
        return example

    def build_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        """Return the keyword arguments of the forward pass."""
        return batch.model_inputs

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        """Return the part of the model's `result` that the loss and `collect_outputs` need."""
        hidden_states: Tensor = result.last_hidden_state
        return hidden_states

    def collect_outputs(self, outputs: "Tensor", batch: Batch) -> list[Any]:
        """Return each example's outputs, on the CPU."""
        return list(outputs.cpu().double().numpy())

    def extract_features(self, result: Any, batch: Batch) -> "Tensor":
        """Return the outputs for plain texts, by [text, output] or [text, token, output]."""
        return self.extract_outputs(result, batch)

    def measure_input_dependence(self, features: Array) -> float:
        """Return the variance of `features` from text to text. All texts have one length."""
        return float(features.var(0).mean())

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        """Return, by name, values whose means measure how closely two models agree."""
        first, second = (
            (result.last_hidden_state * batch.attention_mask[..., None]).sum(1)
            for result, batch in (actual, reference)
        )
        return {"cosine": (first * second).sum(1) / first.norm(dim=1) / second.norm(dim=1)}

    def summarize_agreement(self, means: dict[str, float]) -> dict[str, float]:
        """Return the scores that `compare` reports, from the means of `compute_agreement`."""
        return means
