"""Heads that read more than one text: their answers, their files and their bad input."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, compare, predict, predict_file, repair, simulate_damage
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.runtime.activation_cache import ActivationCache
from embedding_repair.steps.context.cooccurrence import estimate_rows_from_cooccurrence
from embedding_repair.tasks.token_classification import extract_entities
from tests import heads, tiny

TEXTS = [text for text, _ in tiny.sentences(24, 5)]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
MANY_WORDS = [first + second for first in tiny.FILLERS for second in tiny.FILLERS]
NEW_HEAD = {"finetune.new_head": True}
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {it: tiny.save(*heads.trained(it), tmp_path_factory.mktemp(it)) for it in heads.HEADS}


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_reranker_scores_pairs_as_plain_transformers_does(family, tmp_path):
    model, tokenizer = tiny.build(family, id2label={0: "LABEL_0"}, initializer_range=0.3)
    known = model(**tokenizer(PAIRS, padding=True, return_tensors="pt")).logits
    folder, out = tiny.save(model, tokenizer, tmp_path / "model"), tmp_path / "out.csv"
    file = tiny.write_csv(tmp_path / "pairs.csv", ["Text", "Passage"], PAIRS)
    predict_file(folder, file, out, settings={"data.pair_column": "passage"})
    assert np.allclose([[float(row[0])] for row in tiny.read_csv(out)[1:]], known, atol=1e-4)
    assert np.allclose(predict(folder, PAIRS), known, atol=1e-4)


def test_tags_are_those_of_each_words_first_token(folders):
    model, tokenizer = heads.trained("tag")
    rows, known = [{"tokens": [*it["tokens"], "xyz", "harm"]} for it in heads.tagged(30, 7)], []
    for row in rows:
        given = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        best, owners = model(**given).logits[0].argmax(1), given.word_ids()
        known.append([heads.TAGS[best[owners.index(it)]] for it in range(len(row["tokens"]))])
    assert predict(folders["tag"], rows) == known


def test_every_word_of_a_long_sentence_gets_its_tag(folders):
    words = [word for row in heads.tagged(40, 8) for word in row["tokens"]]
    (tags,) = predict(folders["tag"], [" ".join(words)], settings={"runtime.max_length": 10})
    assert len(tags) == len(words)
    assert np.mean([it == "O" for word, it in zip(words, tags) if word in tiny.FILLERS]) > 0.95  # noqa: B905


def test_an_answer_is_the_span_with_the_highest_two_logits(folders):
    (model, tokenizer), rows, known = heads.trained("answer"), heads.questions(30, 7), []
    for row in rows:
        given = tokenizer(row["question"], row["context"], return_tensors="pt")
        result, inside = model(**given), [n for n, it in enumerate(given.sequence_ids()) if it]
        first, last = max(
            ((a, b) for a in inside for b in inside if a <= b),
            key=lambda it: result.start_logits[0, it[0]] + result.end_logits[0, it[1]],
        )
        known.append(row["context"][given.token_to_chars(first)[0] : given.token_to_chars(last)[1]])
    assert predict(folders["answer"], rows) == known


def test_an_answer_is_found_in_any_window_of_a_long_context(folders):
    rows = heads.questions(30, 9, gap=40)
    found = predict(folders["answer"], rows, settings={"runtime.max_length": 14})
    assert np.mean(np.equal(found, [row["answers"]["text"][0] for row in rows])) > 0.9


def test_the_chances_of_choices_are_those_of_plain_transformers(folders, tmp_path):
    (model, tokenizer), rows = heads.trained("choose"), heads.choices(20, 7)
    known = model(**heads.choice_inputs(tokenizer, rows)).logits.softmax(1)
    file, out = heads.write_table(tmp_path / "in.csv", rows), tmp_path / "out.csv"
    settings = {"data.choice_columns": heads.CHOICES}
    predict_file(folders["choose"], file, out, probabilities=True, settings=settings)
    assert np.allclose(np.array(tiny.read_csv(out))[1:, 2:].astype(float), known, atol=1e-5)


def test_an_exported_span_head_follows_its_documented_formula(intact, tmp_path):
    rows, settings = heads.spanned(60, 0), NEW_HEAD | {"finetune.task": "spans"}
    repair(intact, train=rows, out=tmp_path / "out", settings=settings)
    folder, file = tmp_path / "out/model", heads.write_lines(tmp_path / "in.jsonl", rows[:10])
    predict_file(folder, file, tmp_path / "out.csv", probabilities=True)
    model = tf.AutoModelForTokenClassification.from_pretrained(folder)
    for row, (_, _, *chances) in zip(rows, tiny.read_csv(tmp_path / "out.csv")[1:], strict=False):
        given = tf.AutoTokenizer.from_pretrained(folder)(row["text"], return_tensors="pt")
        features = model(**given).logits[0].view(-1, 2, 2, 3, 33)
        first, second = (
            features[given.char_to_token(start), n, 0]
            + features[given.char_to_token(end - 1), n, 1]
            for n, (start, end) in enumerate(row["spans"])
        )
        logits = first[:, 0] + second[:, 0] + (first * second)[:, 1:].sum(1) / 32**0.5
        assert np.allclose([*map(float, chances)], logits.softmax(0), atol=1e-5)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token", "max_tokens", "lasttoken"])
@pytest.mark.parametrize("modules", [(), ("Normalize",)])
def test_embeddings_follow_the_models_own_pooling(mode, modules, tmp_path):
    model, tokenizer = tiny.build(loader=tf.AutoModel)
    folder = heads.as_embedder(tiny.save(model, tokenizer, tmp_path), [mode], modules)
    for text, found in zip(TEXTS, predict(folder, TEXTS), strict=True):
        states = model(**tokenizer(text, return_tensors="pt"))[0][0]
        pooled = {"cls_token": states[0], "max_tokens": states.amax(0), "lasttoken": states[-1]}
        known = pooled.get(mode, states.mean(0))
        assert np.allclose(found, known / known.norm() if modules else known, atol=1e-5)


def test_an_embedder_with_a_module_that_we_cannot_run_gives_no_wrong_vectors(tmp_path):
    heads.as_embedder(tiny.save(*tiny.build(loader=tf.AutoModel), tmp_path), modules=["Dense"])
    with pytest.raises(RepairError, match="Dense module"):
        predict(tmp_path, TEXTS)


def test_cooccurrence_recovers_rows_that_spelling_cannot(create_inputs, tmp_path):
    model, tokenizer = tiny.build(loader=tf.AutoModel)
    matrix, kinds = model.get_input_embeddings().weight.data, torch.randn(5, 32)
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(tiny.WORDS))
    matrix[ids] = 0.3 * matrix[ids] + 0.05 * kinds[torch.arange(len(ids)) % 5]
    true, draw = matrix.clone(), random.Random(0)
    tiny.break_rows(model, ids[::7].tolist())
    # Each of five kinds of word has its own place in a sentence.
    texts = [" ".join(draw.choice(tiny.WORDS[kind::5]) for kind in range(5)) for _ in range(600)]
    inputs = create_inputs(tiny.save(model, tokenizer, tmp_path), texts)
    rows = estimate_rows_from_cooccurrence(
        inputs.model,
        inputs.data.texts,
        matrix,
        inputs.model.damage.input_table.ids,
        inputs.config.context_prior,
    )
    assert rows.ids.tolist() == ids[::7].tolist()
    assert torch.cosine_similarity(rows.values, true[rows.ids]).mean() > 0.85


def damaged_embedder(folder, **options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *MANY_WORDS]
    tokenizer = tf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    model, _ = tiny.build(loader=tf.AutoModel, vocab_size=len(tokens), initializer_range=0.15)
    model.get_input_embeddings().weight.data += 0.1 * torch.randn(32)
    intact = heads.as_embedder(tiny.save(model, tokenizer, folder / "intact"))
    return (
        intact,
        folder / "broken",
        simulate_damage(intact, folder / "broken", share=0.2, **options),
    )


def test_rehearsal_tames_guesses_that_are_too_sure(tmp_path):
    intact, broken, ids = damaged_embedder(tmp_path, break_special=False)
    draw, cosines = random.Random(0), []
    texts = [" ".join(draw.choices(MANY_WORDS, k=8)) for _ in range(600)]
    for steps in (0, 150):
        settings = {"context_prior.rehearsal_steps": steps, "context_prior.epochs": 0.1}
        settings |= {"spell_prior.spread": 5, "polish.best_start": False}
        result = repair(broken, texts=texts[:500], out=tmp_path / str(steps), settings=settings)
        assert tiny.rows(result).ids.tolist() == ids
        cosines.append(compare(tmp_path / f"{steps}/model", intact, texts[500:])["cosine"])
    assert 1 - cosines[1] < 0.9 * (1 - cosines[0])


def test_an_embedder_learns_to_ignore_a_closing_token_that_is_no_sink(tmp_path):
    _, broken, _ = damaged_embedder(tmp_path)
    outcome = repair(
        broken, settings={"structure_prior.min_sink_attention": 1e-9}
    )._report_data.state.results["structure_prior"]
    assert tiny.rows(outcome).ids.tolist() == [3]
    assert np.mean(outcome.losses[-10:]) < 0.5 * np.mean(outcome.losses[:10])


def test_cooccurrence_skips_partly_recovered_row(create_inputs, tmp_path):
    model, tokenizer = tiny.build(loader=tf.AutoModel)
    half, whole = tokenizer.convert_tokens_to_ids(["walk", "look"])
    matrix = model.get_input_embeddings().weight.data
    matrix[half, ::2] = matrix[whole] = 0
    folder = heads.as_embedder(tiny.save(model, tokenizer, tmp_path))
    texts = [text for text, _ in tiny.sentences(500, 1)]
    result = repair(
        folder, texts=texts, settings={"detect.ids": [125], "context_prior.min_count": 30}
    )
    assert tiny.rows(result._report_data.state.results["context_prior"]).ids.tolist() == [
        whole,
        125,
    ]


def polished(folder, train, tmp_path):
    """The rows that these labels teach a copy of the model which has lost some."""
    tiny.save(*heads.trained(folder), tmp_path / "model")
    result = repair(tmp_path / "model", train=train, settings={"detect.ids": [*range(31, 150, 9)]})
    assert result.rows_by_step["polish"]
    return tiny.rows(result).values


@pytest.mark.parametrize(
    ("name", "line", "top"),
    [
        ("a.conll", "{} {}\n", ""),
        ("a.iob", "{} NN I-NP {}\n", "-DOCSTART- -X- -X- O\n\n"),
        ("a.CoNLL", "{}\t{}\r\n", "\ufeff# sent_id = 1\r\n"),
    ],
)
def test_conll_files_teach_what_json_lines_do(name, line, top, tmp_path):
    rows = heads.tagged(40, 3)
    blocks = ("".join(map(line.format, row["tokens"], row["tags"])) for row in rows)
    (tmp_path / name).write_bytes((top + "\n\n".join(blocks)).encode())
    clean = heads.write_lines(tmp_path / "a.jsonl", rows)
    assert torch.equal(*(polished("tag", it, tmp_path) for it in (clean, tmp_path / name)))


def test_squads_json_and_columns_teach_what_json_lines_do(tmp_path):
    rows, paragraphs, table = heads.questions(40, 3), [], []
    for number, row in enumerate(rows):
        (text,), (start,) = row["answers"].values()
        asked = {"id": f"q{number}", "question": row["question"]}
        asked["answers"] = [{"text": text, "answer_start": start}]
        paragraphs.append({"context": row["context"], "qas": [asked]})
        table.append([row["context"], row["question"], text])
    squad = tmp_path / "squad.json"
    squad.write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}, indent=1))
    columns = tiny.write_csv(tmp_path / "a.csv", ["Context", "Question", "Answer"], table)
    clean = polished("answer", heads.write_lines(tmp_path / "a.jsonl", rows), tmp_path)
    assert all(torch.equal(polished("answer", it, tmp_path), clean) for it in (squad, columns))


BAD_ROWS = [
    ("tag", {"tags": ["O"]}, "tokens have 1 tags"),
    ("tag", {"tokens": ["ban"], "tags": ["B-UGLY"]}, "B-UGLY"),
    ("tag", {"tokens": [["ban"]]}, "should be a list of texts"),
    ("answer", {"answers": {"text": ["nowhere"], "answer_start": [0]}}, "but the text has"),
    ("answer", {"answers": {"text": ["ban"], "answer_start": [900]}}, "in a text of"),
    ("answer", {"answers": "nowhere"}, "not in its context"),
    ("answer", {"answers": []}, "data.unanswerable"),
    ("answer", {"question": " "}, "question is empty"),
    ("choose", {"second": ""}, "'second' is empty"),
    ("choose", {"label": "fourth"}, "fourth"),
    ("spans", {"spans": [[5, 2], [0, 1]]}, "from offset 5 to 2"),
    ("spans", {"spans": [[0, 2]]}, "1 spans, where the head reads 2"),
    ("spans", {"spans": [[-1, 2], [0, 1]]}, "where an offset from 0 should be"),
    ("spans", {"spans": "here"}, "should be a list such as"),
    ("pronoun_answer", {"A-offset": 0}, "but the text has"),
    ("pronoun_answer", {"A-coref": "TRUE", "B-coref": "TRUE"}, "both true"),
    ("pronoun_answer", {"B-coref": "maybe"}, "TRUE or FALSE"),
]


@pytest.mark.parametrize(("task", "change", "cause"), BAD_ROWS)
def test_a_bad_row_is_named_with_its_file_and_line(task, change, cause, folders, intact, tmp_path):
    makers = {"tag": heads.tagged, "answer": heads.questions, "choose": heads.choices}
    rows = (makers | {"spans": heads.spanned}).get(task, heads.pronouns)(9, 0)
    rows[3] |= change
    settings = {} if task in folders else NEW_HEAD | {"finetune.task": task}
    settings |= {"data.choice_columns": heads.CHOICES} if task == "choose" else {}
    file = heads.write_lines(tmp_path / "train.jsonl", rows)
    with pytest.raises(RepairError, match=rf"train\.jsonl, line 4\b.*{cause}"):
        repair(folders.get(task, intact), train=file, settings=settings)


@pytest.mark.parametrize(("line", "cause"), [("harm", "2 fields"), ("harm B-UGLY", "B-UGLY")])
def test_a_bad_conll_line_is_named(line, cause, folders, tmp_path):
    (file := tmp_path / "train.conll").write_text(f"ban O\nhelp B-GOOD\n\nkon O\n{line}\n")
    with pytest.raises(RepairError, match=rf"train\.conll, line 5\b.*{cause}"):
        repair(folders["tag"], train=file)


def test_conll_named_txt_is_refused_with_the_suffix_to_use(folders, tmp_path):
    (file := tmp_path / "train.txt").write_text("ban O\nhelp B-GOOD\n")
    with pytest.raises(RepairError, match=r"train\.txt needs more columns.*CoNLL to \.conll"):
        repair(folders["tag"], train=file)


def test_prose_is_never_read_as_conll(folders, tmp_path):
    (file := tmp_path / "test.txt").write_text("ban help\nharm kon\n")
    assert predict(folders["tag"], file) == predict(folders["tag"], ["ban help", "harm kon"])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("scheme", ["BIIB", "BIES", "BILU"])
def test_entities_are_read_back_from_any_scheme(seed, scheme):
    draw, tags, written = random.Random(seed), [], set()
    first, inner, last, single = scheme
    for kind, length in zip(draw.choices("XY", k=8), draw.choices(range(1, 5), k=8), strict=True):
        tags += ["O"] * draw.randint(0, 1)
        written.add((kind, len(tags), len(tags) + length - 1))
        marks = single if length == 1 else first + inner * (length - 2) + last
        tags += [f"{mark}-{kind}" for mark in marks]
    assert extract_entities(tags) == written


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_activation_cache_skips_lower_layers(family, create_inputs, tmp_path):
    inputs = create_inputs(tiny.save(*tiny.build(family), tmp_path), TEXTS, precision="fp32")
    with inputs.model.load_frozen_model().patched(Patch(), texts := inputs.data.texts) as frozen:
        cache, batch, calls = ActivationCache(frozen, 2), frozen.create_batch(texts, range(24)), []
        assert torch.allclose(cache(batch), frozen.forward(batch), atol=1e-5)
        expected = frozen.forward(subset := frozen.create_batch(texts, [7, 2, 11]))
        for module in list(frozen.blocks[0].modules())[1:]:
            module.register_forward_hook(lambda *_: calls.append(1))
        assert torch.allclose(cache(subset), expected, atol=1e-5)
    assert not calls
