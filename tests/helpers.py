"""Running a model or a single step without the pipeline around it."""

from dataclasses import replace

from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.state import RepairState
from embedding_repair.steps import STEPS


def predict_outputs(inputs, patch, examples):
    with inputs.model.load_frozen_model().patched(patch, examples) as frozen:
        return predict_low_precision(frozen, examples)


def call_step(name, inputs):
    """Return the step's own result from an empty state, neither clamped nor scored."""
    config = inputs.config.get_step_config(name)
    return STEPS[name].load().run(inputs.model, inputs.data, RepairState(), config)


def replace_data(inputs, **changes):
    return replace(inputs, data=replace(inputs.data, **changes))
