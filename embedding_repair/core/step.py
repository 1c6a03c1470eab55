"""The protocol of a repair step. Nothing here imports torch."""

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from embedding_repair.core.model_context import ModelContext
    from embedding_repair.core.split import Split
    from embedding_repair.core.state import RepairState, StepResult

# The name of the state before the first step.
UNREPAIRED = "unrepaired"
Config = TypeVar("Config", contravariant=True)


class Step(Protocol[Config]):
    """The module `step` in a step's package."""

    def run(
        self, model: "ModelContext", data: "Split", state: "RepairState", config: Config
    ) -> "StepResult":
        """Improve the broken rows.

        Args:
            model: The model, its damage and its task.
            data: The examples. A prior gets them without any target.
            state: What the earlier steps did.
            config: The step's own section of params.yaml.

        Returns:
            The rows that it changed, or `StepResult.skip` with the reason why it did nothing.

        Raises:
            UnsupportedModelError: If the architecture lacks what it needs, which skips a prior.
            RepairError: For bad input.
        """
