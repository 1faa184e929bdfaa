"""What this process may use of the machine: cores and memory, within its container's limits."""

import ctypes
import math
import os
import platform
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from resrun.errors import UsageError, checked_count

MAX_THREADS = 1024
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
OUT_OF_MEMORY = "out of memory. Give --memory a size that this machine can spare"

REUSED_BYTES = 1 << 25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"  # above `high`, the kernel throttles the cgroup
_RECLAIMABLE = "active_file", "inactive_file", "slab_reclaimable"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

Claim = int | Path | str  # a core, a cgroup, or the host's memory
_MEMORY = "memory"
_neighbours = Counter[Claim]()  # how many other ranks of this job have each claim


def claims() -> set[Claim]:
    """The cores, cgroups and host memory that this process draws on."""
    return {*allowed_cores(), *_cgroups("cpu"), *_cgroups("memory"), _MEMORY}


def share_with(neighbours: Iterable[set[Claim]]) -> None:
    """From now on, split each core and limit evenly with the `neighbours`, other ranks, that claim it too."""
    for each in neighbours:
        _neighbours.update(each)


def _own_share(claim: Claim, amount: float = 1) -> float:
    return amount / (1 + _neighbours[claim])


def allowed_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def usable_threads() -> int:
    """The cores that CPU affinity and the cgroup quota allow."""
    cores = sum(map(_own_share, allowed_cores()))
    for folder in _cgroups("cpu"):
        quota = _read_ints(folder / "cpu.max") or _read_ints(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, _own_share(folder, math.ceil(quota[0] / quota[1])))
    return max(1, int(round(cores, 6)))


def checked_threads(threads: int | None) -> int:
    return usable_threads() if threads is None else checked_count("threads", threads, most=MAX_THREADS)


def usable_memory() -> int:
    """The bytes that this process could grow to: what it holds, and what is free on the host and in its cgroups."""
    import psutil

    limits = [_own_share(_MEMORY, psutil.virtual_memory().available) + resident_memory()]
    for folder in _cgroups("memory"):
        for limit in (size for name in _MEMORY_LIMITS for size in _read_ints(folder / name)):
            free = max(0, limit - _used_memory(folder))
            limits += [_own_share(folder, limit), _own_share(folder, free) + _anonymous_memory()]
    return int(min(limits))


def _used_memory(cgroup: Path) -> int:
    """The memory in a cgroup and its children that the kernel cannot reclaim, which includes files in tmpfs."""
    stat = dict(line.split()[:2] for line in text_of(cgroup / "memory.stat").splitlines())
    # In version 1, only the `total_` counters include the cgroups below.
    reclaimable = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in _RECLAIMABLE)
    return max(
        0, sum(_read_ints(cgroup / "memory.current") + _read_ints(cgroup / "memory.usage_in_bytes")) - reclaimable
    )


def _anonymous_memory() -> int:
    """This process's part of `_used_memory`. Its mapped files are page cache, which already counts as free."""
    import psutil

    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def resident_memory() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def return_freed_memory() -> None:
    """Have glibc hand large freed blocks back at once. By default it keeps up to 64 MB of them for each thread."""
    _set_malloc_thresholds(1 << 19, at_top=1 << 17)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep freed blocks during this block: faulting in new pages costs more than reading a file."""
    _set_malloc_thresholds(REUSED_BYTES // 2, at_top=REUSED_BYTES)
    try:
        yield
    finally:
        return_freed_memory()


def _set_malloc_thresholds(largest_block: int, at_top: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, largest_block)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, at_top)


def parse_bytes(size: int | str) -> int:
    """A number of bytes, or text such as `2GB` (10^9 bytes each) or `1500MiB`."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*((?:[kmgt]i?)?)b?\s*", str(size).lower())
    if not match or not float(match[1]):
        raise UsageError(f"memory must be a size such as 2GB or 1500MiB, not {size!r}")
    if isinstance(size, str) and not match[2] and float(match[1]) < 1e6:
        raise UsageError(f"memory needs a unit, as in 2GB or 1500MiB; {size!r} would be bytes")
    return round(float(match[1]) * _UNITS[match[2]])


def format_bytes(size: float) -> str:
    for unit, name in (1e9, "GB"), (1e6, "MB"), (1e3, "kB"):
        if size >= (10 * unit if name == "GB" else unit):
            return f"{size / unit:.{int(size < 100 * unit)}f} {name}"
    return f"{size:.0f} B"


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in either version's layout."""
    for line in text_of(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in group, *group.parents:
                yield CGROUP_ROOT / controllers / level


def _read_ints(*files: Path) -> list[int]:
    """The integers in these files. Empty if a file is missing or says `max`."""
    words = [word for file in files for word in text_of(file).split() or ["max"]]
    return [] if "max" in words else [int(word) for word in words]


def text_of(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
