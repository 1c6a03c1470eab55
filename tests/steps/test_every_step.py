"""Each step by itself, with no other before it, improves a model that it fits."""

import random

import pytest
import torch
import torch.nn.functional as F

from embedding_repair import pipeline
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.state import RepairState
from embedding_repair.steps import STEPS
from embedding_repair.tasks.classification import ClassificationTask
from tests import tiny
from tests.helpers import predict_outputs

SCORED = tiny.sentences(150, 2)


def passages(count, seed):
    """Several words of one class each, so that a word's company tells its class."""
    draw, labels = random.Random(seed), [tiny.CLASSES[number % 3] for number in range(count)]
    words = {
        label: [stem + end for stem in tiny.STEMS[label] for end in tiny.ENDINGS]
        for label in labels
    }
    return [(" ".join(draw.choices(words[label], k=6)), label) for label in labels]


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A classifier that can also guess hidden words, and whose [CLS] row mirrors position 0."""
    model, tokenizer = tiny.build()
    tables, optimizer = model.bert.embeddings, torch.optim.Adam(model.parameters(), 3e-3)
    matrix, first = tables.word_embeddings.weight, tables.position_embeddings.weight
    first.data[0] *= 4
    for step in range(200):
        matrix.data[tokenizer.cls_token_id] = first.data[0]
        texts, labels = zip(*tiny.sentences(15, step), *passages(15, step), strict=True)
        given = tokenizer(list(texts), padding=True, return_tensors="pt")
        ids = given["input_ids"]
        hidden = (torch.rand(ids.shape) < 0.3) & (ids > tokenizer.mask_token_id)
        hidden[:15] = False
        given["input_ids"] = ids.masked_fill(hidden, tokenizer.mask_token_id)
        targets = torch.tensor([*map(tiny.CLASSES.index, labels)])
        result = model(**given, labels=targets, output_hidden_states=True)
        guessing = F.cross_entropy(result.hidden_states[2][hidden] @ matrix.T, ids[hidden])
        optimizer.zero_grad()
        (result.loss + guessing).backward()
        optimizer.step()
    # The opening token is lost in one copy, and a third of the words in the other.
    directories, intact, hurt = {}, matrix.data.clone(), tokenizer.convert_tokens_to_ids("hurt")
    for lost, ids in ("opening", [tokenizer.cls_token_id]), ("words", range(31, 121, 3)):
        matrix.data.copy_(intact)
        tiny.break_rows(model, ids, 0.0 if lost == "words" else 30 * intact[hurt])
        directories[lost] = tiny.save(model, tokenizer, tmp_path_factory.mktemp(lost))
    return directories


def test_the_output_prior_stops_one_row_from_taking_every_prediction(create_inputs, tmp_path):
    model, tokenizer = tiny.language_model("tied")
    # The final states share a direction, which one row of ordinary length leans towards.
    last_norm, rows = model.transformer.ln_f, model.lm_head.weight.data
    last_norm.weight.data[0], last_norm.bias.data[0] = 0, 40
    rows[:, 0], rows[60, 0] = 0, 0.5
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), settings={"detect.ids": [60]})
    scored = [*map(inputs.task.apply_objective, tiny.encode(inputs, tiny.stories(50, 0)))]
    before, after = (
        predict_outputs(inputs, patch, scored)[:, 0].sum()
        for patch in (Patch(), pipeline.run_step("output_prior", inputs, RepairState()).patch)
    )
    assert after < 0.7 * before


# The donor and the pieces prior have their own inputs, and their own files of tests.
@pytest.mark.parametrize("step", sorted(STEPS.keys() - {"output_prior", "donor", "pieces_prior"}))
def test_the_step_lowers_the_loss_on_other_texts(step, damaged, create_inputs):
    texts, labels = zip(
        *(tiny.sentences if STEPS[step].uses_labels else passages)(600, 1), strict=True
    )
    inputs = create_inputs(damaged["opening" if step == "structure_prior" else "words"], texts)
    inputs = inputs.with_labels(
        ClassificationTask(tiny.CLASSES), [*map(tiny.CLASSES.index, labels)], range(600)
    )
    scored = tiny.encode(inputs, [text for text, _ in SCORED])
    targets = [tiny.CLASSES.index(label) for _, label in SCORED]
    before, after = (
        inputs.task.blender.compute_loss(
            predict_outputs(inputs, patch, scored), targets, is_balanced=False
        )
        for patch in (Patch(), pipeline.run_step(step, inputs, RepairState()).patch)
    )
    assert after < 0.7 * before
