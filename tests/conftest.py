import os

# Set before torch loads: two test processes share the cores, and nothing may go online.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest

import embedding_repair
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.types import TextSplits
from embedding_repair.core.utils import log
from embedding_repair.pipeline.inputs import RepairInputs
from tests import tiny

DVC_TESTS = ("test_pipeline", "test_presets", "test_head_pipelines")
# What a test reads on stderr must not depend on the machine's speed.
log.LOG_INTERVAL_SECONDS = 3600


def pytest_collection_modifyitems(items):
    """The files that drive DVC take longest, so the workers begin with them."""
    items.sort(key=lambda item: item.path.stem not in DVC_TESTS)


@pytest.fixture(scope="session")
def intact(tmp_path_factory):
    """A BERT that has learned the toy language."""
    return tiny.save(*tiny.teach(*tiny.build()), tmp_path_factory.mktemp("intact"))


@pytest.fixture(scope="session")
def broken(intact, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "broken"
    embedding_repair.simulate_damage(intact, folder, share=0.4, seed=1)
    return folder


@pytest.fixture(scope="session")
def train_file(tmp_path_factory):
    rows = [(number, *pair) for number, pair in enumerate(tiny.sentences(300, 1))]
    return tiny.write_csv(
        tmp_path_factory.mktemp("data") / "train.csv", ["id", "text", "labels"], rows
    )


@pytest.fixture(scope="session")
def test_file(tmp_path_factory):
    rows = [(f"{number:03}", text) for number, (text, _) in enumerate(tiny.sentences(150, 2))]
    return tiny.write_csv(tmp_path_factory.mktemp("data") / "test.csv", ["id", "text"], rows)


@pytest.fixture(scope="session")
def create_inputs():
    def make(folder, texts=(), settings=None, **runtime):
        chosen = {f"runtime.{key}": value for key, value in {"device": "cpu", **runtime}.items()}
        params = RepairConfig().with_settings(chosen | (settings or {}))
        return RepairInputs.from_texts(open_source(folder), TextSplits(texts), params)

    return make
