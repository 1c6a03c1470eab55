"""The process-wide settings that the library changes while it runs, and restoring them."""

import csv
import os
import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

TELEMETRY_VARIABLE = "HF_HUB_DISABLE_TELEMETRY"


def silence_transformers() -> None:
    """Hide its warnings and progress bars. Downloads from the Hub keep their bars."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Run an API call with transformers silenced, and restore the caller's settings on exit."""
    import numpy as np
    import torch
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import progress_bar_states
    from transformers.utils import logging

    with ExitStack() as stack:
        # Some libraries set variables on import.
        stack.callback(_restore_mapping, os.environ, dict(os.environ))
        stack.callback(_restore_mapping, progress_bar_states, dict(progress_bar_states))
        stack.callback(logging.set_verbosity, logging.get_logger().level)
        stack.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(None))
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        if TELEMETRY_VARIABLE not in os.environ:
            # huggingface_hub reads the variable only on import.
            stack.callback(
                setattr, constants, TELEMETRY_VARIABLE, constants.HF_HUB_DISABLE_TELEMETRY
            )
            constants.HF_HUB_DISABLE_TELEMETRY = True
        # CUDA graph capture turns this warning off, and torch has no public getter for it.
        if get_flag := getattr(torch._C, "_warn_on_accumulate_grad_stream_mismatch", None):
            set_flag = torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch
            stack.callback(set_flag, get_flag())
        # This package uses private generators, but its dependencies use the global ones.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
        silence_transformers()
        yield


def _restore_mapping(mapping: MutableMapping[str, Any], snapshot: dict[str, Any]) -> None:
    for key in mapping.keys() - snapshot.keys():
        del mapping[key]
    mapping.update({key: value for key, value in snapshot.items() if mapping.get(key) != value})
