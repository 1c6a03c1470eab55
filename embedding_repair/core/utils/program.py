"""Process setup and error reporting for command-line entry points."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.memory import allow_allocator_tuning

CHECK_FAILED_EXIT_CODE, ERROR_EXIT_CODE, SIGINT_EXIT_CODE = 1, 2, 130


@contextmanager
def run_as_program() -> Iterator[None]:
    """Exit with a message and no traceback on invalid input, an OS error or Ctrl-C."""
    # Collecting torch's and transformers' objects is a quarter of the start-up and exit time.
    gc.set_threshold(200_000)
    try:
        with allow_allocator_tuning():
            yield
    except (RepairError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
    except (KeyboardInterrupt, SystemExit) as interruption:
        # Typer turns Ctrl-C into a silent exit.
        if isinstance(interruption, SystemExit) and interruption.code != SIGINT_EXIT_CODE:
            raise
        logger.warning("Interrupted. Nothing is left half written.")
        sys.exit(SIGINT_EXIT_CODE)
    finally:
        gc.freeze()
