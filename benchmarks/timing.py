"""What the benchmarks time with. Timed processes import this too, so it loads no library."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
COMMAND = [sys.executable, "-c", "from embedding_repair.cli import main; main()"]


def measure_time(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result
