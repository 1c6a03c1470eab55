"""Validating the rows of a chat template's special tokens, which plain text never contains."""

from dataclasses import replace
from os.path import commonprefix

import torch
from jinja2 import TemplateError

from embedding_repair.core.baselines import remove_rows, zero_non_finite_rows
from embedding_repair.core.checkpoint.damage import MISSING, NEW
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import IGNORE_INDEX, Example
from embedding_repair.core.metrics import Scorer
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.validation.builtin_texts import CONVERSATIONS
from embedding_repair.validation.label_free import PERPLEXITY_TOLERANCE, predict_states
from embedding_repair.validation.verdict import Verdict


def validate_template_tokens(inputs: RepairInputs, patch: Patch, verdict: Verdict) -> Verdict:
    """Revert those rows of `patch` if they make the built-in replies clearly less likely."""
    task, vocabulary = inputs.task, inputs.model.vocabulary
    # A row that was never trained has no function to lose.
    broken_ids = {row.id for row in inputs.model.damage.broken if row.reason not in (NEW, MISSING)}
    broken_ids &= vocabulary.added_ids
    if not (task.generator and broken_ids and vocabulary.tokenizer.chat_template):
        return verdict
    examples = _encode_conversations(inputs)
    token_ids = sorted(broken_ids & {token_id for example in examples for token_id in example.ids})
    if not token_ids:
        return verdict
    reverted = remove_rows(patch, dict.fromkeys(patch.tables, torch.tensor(token_ids)))
    zeros = zero_non_finite_rows(inputs.model)
    patches = {"reverted": zeros.merge(reverted), "repaired": zeros.merge(patch)}
    predictions, scorer = (
        predict_states(inputs, patches, examples),
        Scorer(task, [0] * len(examples)),
    )
    margin = PERPLEXITY_TOLERANCE * scorer.score(predictions["reverted"])
    if scorer.select_best(predictions, margin) == "repaired":
        return verdict
    before, after = (
        task.metric.format_score(scorer.score(values)) for values in predictions.values()
    )
    tokens = ", ".join(vocabulary.tokens[token_id] for token_id in token_ids)
    summary = (
        f"{verdict.summary} The rows of {tokens} are NOT repaired: that would raise the perplexity "
        f"of {len(examples)} built-in chat replies from {before} to {after}. Try a donor."
    )
    return replace(verdict, summary=summary, reverted_ids=token_ids, is_poor=True)


def _encode_conversations(inputs: RepairInputs) -> list[Example]:
    """Only the replies have labels. A template that rejects these messages gives no example."""
    tokenizer, examples = inputs.model.vocabulary.tokenizer, []
    for prompt, reply in CONVERSATIONS:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        try:
            token_ids = tokenizer.apply_chat_template(messages, return_dict=False)
            prompt_ids = tokenizer.apply_chat_template(
                messages[:1], add_generation_prompt=True, return_dict=False
            )
        except (TemplateError, TypeError, ValueError):
            return []
        prompt_length = max(len(commonprefix([token_ids, prompt_ids])), 1)
        labels = [*[IGNORE_INDEX] * (prompt_length - 1), *token_ids[prompt_length:], IGNORE_INDEX]
        max_length = inputs.model.vocabulary.sequences.clamp_length(len(token_ids))
        examples.append(Example(token_ids[-max_length:], labels=labels[-max_length:]))
    return examples
