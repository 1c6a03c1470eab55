"""A corpus of plain text is streamed into a sample of bounded size."""

import random
import tracemalloc

import numpy as np
import pytest

from embedding_repair import RepairError, compare
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.task.base import Task
from embedding_repair.data.corpus import OVERHEAD_BYTES, compute_sample_bytes
from embedding_repair.data.dataset import load_dataset, load_plain_texts
from embedding_repair.tasks import detect_task
from tests import tiny

SETTINGS = {
    "language.max_steps": 1,
    "context_prior.max_steps": 1,
    "context_prior.batch_size": 1,
    "data.min_sample_megabytes": 0.02,
}
# 100 bytes each, so the sample holds 200.
TEXTS = [f"passage {number:05} ".ljust(100 - OVERHEAD_BYTES, "x") for number in range(2000)]


def load_sample(model_directory, texts, settings=None):
    params = RepairConfig().with_settings(SETTINGS | (settings or {}))
    return load_dataset(open_source(model_directory), None, None, params, texts).plain_texts


def test_small_corpus_is_unchanged(intact, capsys):
    texts = [*TEXTS[:50], *TEXTS[:50], "word " * 1000]
    assert load_sample(intact, texts) == texts
    assert capsys.readouterr().err == ""


def test_sample_is_seeded_uniform_and_reported(intact, capsys):
    sample = load_sample(intact, iter(TEXTS))
    (message,) = capsys.readouterr().err.splitlines()
    assert "sample of 200 distinct passages out of 2,000" in message
    assert sample == sorted(set(sample))
    assert np.bincount([TEXTS.index(text) // 500 for text in sample]) == pytest.approx(50, abs=20)
    assert len({*sample} & {*load_sample(intact, TEXTS, {"data.sample_seed": 1})}) < 50


@pytest.mark.parametrize("seed", range(3))
def test_copies_and_order_do_not_affect_the_sample(intact, seed):
    generator = random.Random(seed)
    texts = [text[: generator.randint(13, 68)] for text in TEXTS]
    copies = texts + generator.choices(texts[:20], k=2000)
    generator.shuffle(copies)
    assert sorted(load_sample(intact, copies)) == load_sample(intact, texts)


def test_sample_covers_the_training_steps(tmp_path):
    task = detect_task(open_source(tiny.save(*tiny.language_model("masked"), tmp_path)))
    window_bytes = 128 * 5 + OVERHEAD_BYTES
    assert compute_sample_bytes(task, RepairConfig()) == 2000 * 8 * window_bytes
    assert compute_sample_bytes(Task(), RepairConfig()) == 1000 * 32 * window_bytes
    short_run = RepairConfig().with_settings({"language.max_steps": 5})
    assert compute_sample_bytes(task, short_run) == 2_000_000


def test_rare_added_token_keeps_its_contexts(tmp_path):
    model, tokenizer = tiny.build()
    tokenizer.add_tokens(["Myocarditis", "passage"])
    directory, rare = tiny.save(model, tokenizer, tmp_path), [f"{n} myocarditis." for n in range(9)]
    sample = load_sample(directory, TEXTS + rare)
    assert sample[-9:] == rare
    assert len(sample) <= 201 + 9 + 24
    assert not {*rare} <= {*load_sample(directory, TEXTS + rare, {"data.added_token_passages": 0})}


def test_memory_does_not_grow_with_the_file(intact, tmp_path):
    path, peaks = tmp_path / "corpus.txt", []
    for line_count in (2000, 2000, 10_000):
        path.write_text("".join(f"{number} {'x' * 1000}\n" for number in range(line_count)))
        tracemalloc.start()
        load_sample(intact, path, {"data.max_megabytes": 1})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


def test_compare_reads_every_text_or_refuses(intact):
    assert load_plain_texts(TEXTS, RepairConfig().with_settings(SETTINGS)) == TEXTS
    with pytest.raises(RepairError, match="limit of 1,999 rows"):
        compare(intact, intact, TEXTS, settings={"data.max_rows": 1999})


def test_empty_corpus_is_refused(intact):
    with pytest.raises(RepairError, match="every text is empty"):
        load_sample(intact, ["", " "])
