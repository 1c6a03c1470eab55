"""Memory limits and allocator settings."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from embedding_repair.core.utils.errors import RepairError

# A container's memory limit, in cgroups v2 and v1.
LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
GLIBC_TRIM_THRESHOLD, GLIBC_MMAP_THRESHOLD, GLIBC_MMAP_MAX = -1, -3, -4
# For systems that do not report their memory.
ASSUMED_GIBIBYTES = 8.0

_may_tune_allocator = False


def enable_huge_pages() -> None:
    """Call this before the first tensor is allocated, since torch reads the variable once."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def allow_allocator_tuning() -> Iterator[None]:
    """Enable `keep_freed_memory`. Only entry points may, since mallopt cannot be undone."""
    global _may_tune_allocator
    was_allowed, _may_tune_allocator = _may_tune_allocator, True
    try:
        yield
    finally:
        _may_tune_allocator = was_allowed


def keep_freed_memory(*, of_any_size: bool) -> None:
    """Stop glibc from returning freed tensors to the kernel, which causes page faults on reuse."""
    if _may_tune_allocator and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(GLIBC_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(GLIBC_TRIM_THRESHOLD, 1 << 30)
        if of_any_size:
            libc.mallopt(GLIBC_MMAP_MAX, 0)


def require_memory(operation: str, required_bytes: int, advice: str) -> None:
    """Raise `RepairError` now, rather than be killed later for lack of memory."""
    if (available_bytes := _get_main_memory()) and required_bytes > available_bytes:
        raise RepairError(
            f"{operation} takes {required_bytes / 1e9:.1f} GB of memory or more, and there are "
            f"{available_bytes / 1e9:.1f}. {advice}"
        )


@cache
def get_available_gibibytes() -> float:
    """Return the memory that this process may use, also under `ulimit -v`."""
    if not (byte_count := _get_main_memory()):
        return ASSUMED_GIBIBYTES
    import resource

    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (min(byte_count, address_limit) if address_limit > 0 else byte_count) / 2**30


def _get_main_memory() -> int | None:
    """Return the limit in bytes, or None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [file.read_text().strip() for file in map(Path, LIMIT_FILES) if file.is_file()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])
