"""Logging and progress bars. Both write to stderr, which leaves stdout to results."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
LOG_INTERVAL_SECONDS, BAR_INTERVAL_SECONDS = 30.0, 0.5


class _TqdmHandler(logging.Handler):
    """Writes to the current `sys.stderr` without breaking an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("embedding_repair")
# The package imports this module lazily, so the application may have set a level already.
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_TqdmHandler())
logger.propagate = False


def track_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """Yield `items`, with a bar on a terminal and otherwise a periodic log line."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        interval = BAR_INTERVAL_SECONDS
        yield from tqdm(items, title, leave=False, delay=interval, mininterval=interval)
        return
    last_log_time = time.monotonic()
    for index, item in enumerate(items):
        if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            logger.info(f"{title}: {index:,} of {len(items):,} ...")
            last_log_time = time.monotonic()
        yield item
