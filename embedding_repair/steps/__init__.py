"""The steps of a repair, in order. Each is a package whose module `step` is a `Step`."""

from importlib import import_module
from typing import Any, NamedTuple, cast

from embedding_repair.core.step import UNREPAIRED, Step


class StepEntry(NamedTuple):
    """`name` is also the step's stage, and the attribute of `RepairConfig` that it is passed."""

    name: str
    title: str
    package: str
    uses_labels: bool = False

    def load(self) -> Step[Any]:
        """Import the step only when it runs, so that a stage depends on no other step's code."""
        return cast("Step[Any]", import_module(f"{__name__}.{self.package}.step"))


POLISH = "polish"
STEPS = {
    step.name: step
    for step in (
        StepEntry("donor", "Donor", "donor"),
        StepEntry("spell_prior", "Spelling prior", "spelling"),
        StepEntry("structure_prior", "Structure prior", "special_tokens"),
        StepEntry("output_prior", "Output prior", "logit_calibration"),
        StepEntry("pieces_prior", "Pieces prior", "distillation"),
        StepEntry("context_prior", "Context prior", "context"),
        StepEntry(POLISH, "Polished", "polish", uses_labels=True),
    )
}
PRIORS = tuple(name for name, step in STEPS.items() if not step.uses_labels)
# Every state that gets a score, in the order of the results table.
STATE_TITLES = {
    UNREPAIRED: "Unrepaired",
    "tfidf": "TF-IDF linear baseline",
    "mean_fill": "Mean fill",
    **{name: step.title for name, step in STEPS.items()},
    "ensemble": "Ensemble",
    "intact": "Intact model",
}
# The config sections that determine the exported model, and those that determine the predictions.
MODEL_SECTIONS = ("runtime", "detect", *STEPS, "language", "finetune")
PREDICTION_SECTIONS = (*MODEL_SECTIONS, "probe", "submit")
