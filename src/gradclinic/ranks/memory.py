"""How much memory this machine has to spare."""

import contextlib
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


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
