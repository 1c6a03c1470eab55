"""The API leaves its caller's process as it was."""

import ctypes
import gc
import logging
import os
import pickle
import platform
import random
from unittest.mock import Mock

import huggingface_hub as hub
import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

import embedding_repair as library
from embedding_repair.core.utils import memory
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.core.utils.seeding import seed_generators
from tests import tiny


@pytest.fixture
def mallopt(monkeypatch):
    libc = Mock()
    monkeypatch.setattr(memory, "ctypes", Mock(ctypes, CDLL=lambda _: libc))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    return libc.mallopt


@pytest.fixture
def verbose_caller(monkeypatch):
    """Set a caller's own logging and progress bars; return the mocks that receive them."""
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    handler, tqdm_hook = Mock(level=logging.NOTSET), Mock()
    verbosity, previous_hook = tf.logging.get_verbosity(), tf.logging.set_tqdm_hook(tqdm_hook)
    tf.logging.set_verbosity_info()
    tf.logging.add_handler(handler)
    with disable_progress_bars("caller"):
        yield handler.handle, tqdm_hook
    tf.logging.remove_handler(handler)
    tf.logging.set_verbosity(verbosity)
    tf.logging.set_tqdm_hook(previous_hook)


def get_process_state():
    tf.logging.set_tqdm_hook(tqdm_hook := tf.logging.set_tqdm_hook(None))
    return {
        "levels": [logging.getLogger(it).level for it in ("", "transformers", "huggingface_hub")],
        "transformers_bars": (tf.logging.is_progress_bar_enabled(), tqdm_hook),
        "hub_bars": [are_progress_bars_disabled(name) for name in (None, "caller")],
        "telemetry": hub.constants.HF_HUB_DISABLE_TELEMETRY,
        "environment": dict(os.environ),
        "gc": (gc.get_threshold(), gc.isenabled()),
        "python_generator": random.getstate(),
        "numpy_generator": pickle.dumps(np.random.get_state()),
        "torch_generator": torch.get_rng_state().tolist(),
        "torch_modes": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
        ),
        "matmul_precision": torch.backends.mkldnn.matmul.fp32_precision,
        "stream_warning": getattr(torch._C, "_warn_on_accumulate_grad_stream_mismatch", bool)(),
    }


@pytest.fixture
def models(broken):
    """Built before `verbose_caller`, so that only the API's own output is recorded."""
    return *tiny.build("gpt2", loader=tf.AutoModelForCausalLM), library.repair(
        broken, recipe="mean"
    )


def test_every_api_function_restores_the_process_state(
    broken, intact, test_file, models, tmp_path, monkeypatch, mallopt, verbose_caller
):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seed_gpus := Mock())
    (decoder, tokenizer, result), texts = models, tiny.stories(20, 0)
    tiny.break_rows(decoder, range(40, 60))
    training = {"train": tiny.sentences(30, 1), "settings": {"polish.dropout": True}}

    def fail():
        with pytest.raises(library.RepairError, match="HF_HUB_OFFLINE"):
            library.detect(broken, donor="absent/model")

    calls = {
        "detect": lambda: library.detect(broken),
        "repair": lambda: library.repair(broken, **training),
        "generation": lambda: library.repair(
            decoder, tokenizer=tokenizer, texts=texts, out=tmp_path / "decoder"
        ),
        "Repair": lambda: (result.save(tmp_path / "saved"), result.load_model()),
        "apply_patch": lambda: library.apply_patch(
            broken, tmp_path / "saved/patch.safetensors", tmp_path / "applied"
        ),
        "predict": lambda: library.predict(intact, texts),
        "predict_file": lambda: library.predict_file(intact, test_file, tmp_path / "out.csv"),
        "compare": lambda: library.compare(broken, intact, texts),
        "simulate_damage": lambda: library.simulate_damage(intact, tmp_path / "damaged"),
        "RepairError": fail,
    }
    assert calls.keys() >= set(library.__all__)
    expected = get_process_state()
    for name, call in calls.items():
        call()
        assert get_process_state() == expected, name
        assert not any(mock.called for mock in (mallopt, seed_gpus, *verbose_caller)), name


def test_our_own_programs_tune_the_allocator(mallopt):
    with run_as_program():
        memory.keep_freed_memory(of_any_size=True)
    mallopt.assert_any_call(memory.GLIBC_MMAP_MAX, 0)


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_seeding_touches_only_the_given_device_and_restores_it(device_type, monkeypatch):
    cuda, device = Mock(), torch.device(device_type)
    for name in "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state", "_lazy_init":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    state = torch.get_rng_state()
    with pytest.raises(KeyError), seed_generators(7, device):
        values = torch.rand(3)
        raise KeyError
    assert torch.equal(values, torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert torch.equal(torch.get_rng_state(), state)
    expected_calls = [
        ("get_rng_state", (device,), {}),
        ("manual_seed", (7,), {}),
        ("set_rng_state", (cuda.get_rng_state.return_value, device), {}),
    ]
    assert cuda.mock_calls == (expected_calls if device_type == "cuda" else [])
