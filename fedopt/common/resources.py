"""The CPU and memory that this process may use, including the limits of its container."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    """Return the cores in the affinity mask, or the cgroup CPU quota rounded up if that is lower."""
    counts = [os.process_cpu_count() or 1]
    for directory in _list_cgroup_directories("cpu"):
        version_2 = _read_limits(directory / "cpu.max")
        version_1 = _read_limits(directory / "cpu.cfs_quota_us") + _read_limits(
            directory / "cpu.cfs_period_us"
        )
        counts += [math.ceil(limits[0] / limits[1]) for limits in (version_2, version_1) if len(limits) == 2]
    return min(counts)


def get_cgroup_memory_limit() -> int | None:
    """Return the lowest limit in bytes of this process's cgroup and its ancestors, or None if unlimited."""
    limits = [
        limit
        for directory in _list_cgroup_directories("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _read_limits(directory / name)
    ]
    return min(limits, default=None)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and of its ancestors, which need not all exist.

    `controller`, such as "cpu" or "memory", selects the hierarchy in cgroup version 1. A container may mount
    any of the ancestors as the root.
    """
    for line in _read_text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 lists no controllers.
            group = PurePosixPath(name.lstrip("/"))
            for path in (group, *group.parents):
                yield _CGROUP_ROOT / controllers / path


def _read_limits(path: Path) -> list[int]:
    """Return the positive integers in the cgroup file `path`, or [] if it cannot be read.

    `max` and `-1`, which mean that there is no limit, are skipped.
    """
    return [int(word) for word in _read_text(path).split() if word.isdecimal() and int(word) > 0]


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
