import pytest
import torch
import torch.nn.functional as F

from embedding_repair.core.checkpoint.patch import Patch
from tests import tiny
from tests.helpers import call_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.02), ("bf16", 0.1)]
)
def test_replayed_passes_match_the_stock_model(
    family, precision, tolerance, create_inputs, tmp_path
):
    model, tokenizer = tiny.build(family, width=128)
    inputs = create_inputs(
        tiny.save(model, tokenizer, tmp_path), device="cuda", precision=precision
    )
    given = [text for text, _ in tiny.sentences(48, 0)]
    texts, targets = tiny.encode(inputs, given), torch.arange(8) % 3
    ids = torch.arange(len(tokenizer)).cuda()

    with inputs.model.load_frozen_model().patched(Patch(), texts) as frozen:
        for start in range(0, len(given), 8):
            model.zero_grad()
            encoded = tokenizer(given[start : start + 8], padding=True, return_tensors="pt")
            expected = model(**encoded).logits
            F.cross_entropy(expected, targets).backward()
            rows = frozen.embedding.matrix[ids].requires_grad_()
            with frozen.embedding.substitute_rows(frozen.embedding.build_index_map(ids), rows):
                logits = frozen.forward(frozen.create_batch(texts, range(start, start + 8))).cpu()
            F.cross_entropy(logits, targets).backward()
            gradient = model.get_input_embeddings().weight.grad[: len(ids)]
            assert (logits - expected).norm() <= tolerance * expected.norm()
            assert (rows.grad.cpu() - gradient).norm() <= 2 * tolerance * gradient.norm()
        # DeBERTa builds tensors on the host in every pass, so it cannot be recorded.
        assert bool(frozen.cuda_graphs.graphs) == (family != "deberta-v2")


@pytest.mark.parametrize("method", ["ridge", "substrings"])
def test_spelling_gives_the_estimates_of_a_cpu(method, broken, create_inputs):
    settings = {"spell_prior.method": method}
    expected, actual = (
        tiny.rows(
            call_step("spell_prior", create_inputs(broken, (), settings, device=device))
        ).values
        for device in ("cpu", "cuda")
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()
