"""The rows of tokens that have a function in the model, and no meaning to spell."""

from dataclasses import replace

from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.random_texts import sample_random_texts
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.steps.special_tokens.boundaries import restore_boundary_tokens
from embedding_repair.steps.special_tokens.config import SpecialTokenConfig
from embedding_repair.steps.special_tokens.query_token import restore_query_token

RANDOM_TEXT_COUNT = 256


def run(
    model: ModelContext, data: Split, state: RepairState, config: SpecialTokenConfig
) -> StepResult:
    if not config.enabled:
        return StepResult.skip("disabled")

    def get_texts(length: int) -> list[Example]:
        """Return the beginnings of the user's texts, or else random words."""
        sequences = model.vocabulary.sequences
        bodies = (sequences.strip_special_tokens(text.ids)[:length] for text in data.texts)
        texts = [Example(sequences.add_special_tokens(body)) for body in bodies if body]
        return texts or sample_random_texts(model, RANDOM_TEXT_COUNT, length, config.seed)

    objective = model.task.language_objective
    query_id = objective.get_query_token_id(model.source) if objective else None
    if not model.is_encoder and query_id is None:
        return StepResult.skip("the model is not an encoder with a first and a last special token")

    result = StepResult.skip("no special token is broken")
    mutable_ids = state.get_mutable_ids(model.damage.input_table).tolist()
    if model.is_encoder and (ids := {*model.vocabulary.sequences.boundary_ids} & {*mutable_ids}):
        result = restore_boundary_tokens(
            model, get_texts(config.text_length), state.patch, ids, config
        )

    table, damage = [pair for pair in model.checked_tables if pair[0].is_input][-1]
    if query_id is not None and query_id in state.get_mutable_ids(damage):
        if not config.steps:
            return replace(result, note="structure_prior.steps is 0", origin=RowOrigin.TRAINED)
        texts, patch = get_texts(config.query_text_length), state.patch.merge(result.patch)
        if model.is_encoder and not data.texts:
            # A masked random word can be predicted if the text says everything twice.
            half = model.window_length // 2
            texts = [
                Example(t.ids[:-1][:half] + t.ids[1:][-model.window_length // 2 :]) for t in texts
            ]
        query = restore_query_token(model, texts, patch, (table, damage), query_id, config)
        note = result.note if result.patch else ""
        result = replace(query, patch=result.patch.merge(query.patch), note=note)
    return replace(result, origin=RowOrigin.TRAINED)
