"""How much memory this machine has to spare, and how to make a process cheap to fork."""

import contextlib
import ctypes
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MADV_COLLAPSE = 25
_LARGE_PAGE_BYTES = 2 * 2**20


def free() -> int:
    """Bytes to spare, within a container's limit (Binder has one) as well as the machine's."""
    import psutil

    spare = psutil.virtual_memory().available
    for limit, stat, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, ValueError, KeyError):  # another cgroup version, or no limit
            counters = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            spare = min(spare, int((_CGROUP / limit).read_text()) - int(counters[used]))
    return max(spare, 0)


def use_large_pages() -> None:
    """Ask Linux to move this process's heap into large pages. Before 6.1 it declines, which is harmless.

    A fork, and the exit of the forked process, take time for each page: this saves a third of a warm launch.
    """
    import psutil

    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path in ("[heap]", "[anon]") and region.perms == "rw-p":
            start, end = (int(address, 16) for address in region.addr.split("-"))
            first_boundary = start + -start % _LARGE_PAGE_BYTES
            # Page by page, because one call for the region would stop at its first unused stretch.
            for page in range(first_boundary, end - _LARGE_PAGE_BYTES + 1, _LARGE_PAGE_BYTES):
                madvise(page, _LARGE_PAGE_BYTES, _MADV_COLLAPSE)
