"""What this machine's cores are like: their instructions, their caches, and whether some are slow."""

import ctypes
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from resrun.system.machine import text_of

DEVICES = Path("/sys/devices")
EFFICIENT_CORE = 0.5  # its speed beside a fast one's, where the system only says that there are two kinds
_ARCH_PRCTL, _GET_XCOMP_SUPP, _REQ_XCOMP_PERM, _XTILEDATA = 158, 0x1021, 0x1023, 18  # Linux's, on x86-64

# LLVM's name for a feature; Linux's HWCAP entry and bit; macOS's name; Windows' number.
_ARM_FEATURES = (
    ("dotprod", 16, 20, "FEAT_DotProd", 43),
    ("i8mm", 26, 13, "FEAT_I8MM", 66),
    ("bf16", 26, 14, "FEAT_BF16", 68),
)


@dataclass(frozen=True)
class Cores:
    """The caches and speed of the weakest core. The defaults are of the CPU on which block sizes were tuned."""

    first_cache: int = 32 << 10
    second_cache: int = 512 << 10  # a thread's share, where SMT siblings or a cluster of cores have one between them
    siblings: int = 1  # threads on a core
    slowest: float = 1.0  # the slowest core's speed, as a share of the fastest's

    def fitted(self, count: int) -> int:
        """Scale a block size that was tuned for the default L2 cache to this CPU's."""
        return max(1, int(count * min(4, max(0.5, self.second_cache / Cores.second_cache))))


@cache
def host_cores() -> Cores:
    """This machine's Cores. It ignores CPU affinity, so that affinity changes no plan."""
    if sys.platform == "darwin":
        level = f"hw.perflevel{_sysctl('hw.nperflevels') - 1}"
        second = _sysctl(f"{level}.l2cachesize") // max(1, _sysctl(f"{level}.cpusperl2"))
        slowest = EFFICIENT_CORE if _sysctl("hw.nperflevels") > 1 else 1
        return Cores(_sysctl(f"{level}.l1dcachesize") or Cores.first_cache, second or Cores.second_cache, 1, slowest)
    online = _cpu_list(DEVICES / "system/cpu/online")  # cores of one kind are numbered together, so the ends show both
    ends = [DEVICES / f"system/cpu/cpu{number}" for number in online[:1] + online[-1:]]
    capacities = [int(text) for cpu in ends if (text := text_of(cpu / "cpu_capacity"))] or [1]
    slowest = min(capacities) / max(capacities)
    return Cores(
        min((size for cpu in ends for size, _ in _caches(cpu, 1)), default=Cores.first_cache),
        min((size // users for cpu in ends for size, users in _caches(cpu, 2)), default=Cores.second_cache),
        max([1, *(len(_cpu_list(cpu / "topology/thread_siblings_list")) for cpu in ends)]),
        EFFICIENT_CORE if slowest == 1 and _cpu_list(DEVICES / "cpu_atom/cpus") else slowest,
    )


def _caches(cpu: Path, level: int) -> Iterator[tuple[int, int]]:
    """The size of each data cache at this level, and how many threads use it."""
    for index in cpu.glob("cache/index*"):
        is_wanted = text_of(index / "level").strip() == str(level) and "Instruction" not in text_of(index / "type")
        if is_wanted and (size := re.match(r"([1-9]\d*)K", text_of(index / "size"))):
            yield int(size[1]) << 10, max(1, len(_cpu_list(index / "shared_cpu_list")))


def _cpu_list(file: Path) -> list[int]:
    """The numbers in a list such as 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text_of(file))
    return [number for first, last in runs for number in range(int(first), int(last or first) + 1)]


def arm_features() -> dict[str, bool]:
    """On Arm, whether the system offers each feature that the kernels use and LLVM does not ask about."""
    if sys.platform == "darwin":
        return {name: bool(_sysctl(f"hw.optional.arm.{own}")) for name, _, _, own, _ in _ARM_FEATURES}
    if sys.platform == "win32":
        return {name: bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(own)) for name, *_, own in _ARM_FEATURES}
    return {name: bool(ctypes.CDLL(None).getauxval(entry) >> bit & 1) for name, entry, bit, *_ in _ARM_FEATURES}


def supports_amx() -> bool:
    """Whether the kernel supports AMX, on a CPU that has it. Unlike `request_amx`, this changes nothing."""
    features = ctypes.c_uint64()
    return _arch_prctl(_GET_XCOMP_SUPP, ctypes.byref(features)) and bool(features.value >> _XTILEDATA & 1)


def request_amx() -> bool:
    """Request AMX permission with `arch_prctl`, without which Linux kills the process. Threads and forks inherit it.

    It raises the minimum signal stack size, and is denied while a smaller stack is installed.
    """
    return _arch_prctl(_REQ_XCOMP_PERM, ctypes.c_long(_XTILEDATA))


def _arch_prctl(code: int, argument: object) -> bool:
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, code)), argument)


def _sysctl(name: str) -> int:
    """A macOS sysctl's integer value, or 0 if it has no such name."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value
