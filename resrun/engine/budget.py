"""A memory limit, and what is left of it once the process's fixed costs are paid."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product, starmap

from resrun.errors import BudgetError
from resrun.kernels.isa import InstructionSet
from resrun.kernels.library import COMPILER_BYTES, Library, is_compiled, load_libraries, target_machine
from resrun.system import machine
from resrun.system.machine import format_bytes

DEFAULT_SHARE = 0.85  # of the usable memory; the rest is for the page cache and for neighbours
# Memory that no plan lists: code that has yet to be touched, plans as Python objects, and stacks.
UNLISTED_BYTES = 12_000_000
THREAD_BYTES = 400_000
# Kept free on top of what is predicted, for fragmentation and for rounding to huge pages.
MARGIN_BYTES = 10_000_000
MARGIN_SHARE = 0.01


@dataclass(frozen=True)
class Budget:
    limit: int
    chosen: bool  # by the user, not from the machine
    fixed: int = 0  # the part of the limit that is spent before any plan
    threads: int = 1
    growth: float = 0  # the share of any further memory that `fixed` would take

    @classmethod
    def measure(cls, memory: int | str | None, threads: int, since: int) -> "Budget":
        """The budget for `memory`, which counts all that the process has grown past `since` bytes."""
        if memory is None:
            limit = int(DEFAULT_SHARE * (machine.usable_memory() - since))
        else:
            limit = machine.parse_bytes(memory)
        if memory is not None or not since:  # a caller's process is left as it is, unless they ask for a cap
            machine.return_freed_memory()
        target_machine()  # touches LLVM, whose size differs between systems, so that it is measured
        fixed = max(0, machine.resident_memory() - since) + UNLISTED_BYTES + threads * THREAD_BYTES
        return cls(limit, memory is not None, fixed, threads)

    @property
    def room(self) -> int:
        return int(self.limit * (1 - MARGIN_SHARE)) - MARGIN_BYTES - self.fixed

    def spending(self, size: int) -> "Budget":
        return replace(self, fixed=self.fixed + size)

    def refusal(self, size: int, work: str, advice: str) -> BudgetError:
        """The error for work that needs `size` bytes of room. It names the smallest limit that would do."""
        # A little more, since the fixed part is measured and varies from run to run.
        needed = (size + self.fixed + MARGIN_BYTES) / (1 - MARGIN_SHARE)
        least = int(needed + max(0, needed - self.limit) * self.growth / (1 - self.growth)) // 10**6 + 4
        has = "the budget is" if self.chosen else "this machine can spare"
        return BudgetError(f"{work} needs at least {least}MB of memory, but {has} {format_bytes(self.limit)}. {advice}")

    def require(self, size: int, work: str, advice: str) -> None:
        if size > self.room:
            raise self.refusal(size, work, advice)

    def libraries(self, kernel_sets: Iterable[str], *records: InstructionSet, held: int = 0) -> list[Library]:
        """Load these sets, and compile those that this machine never has, with as many compilers as have room.

        `held` bytes of the room are in use already.
        """
        wanted = list(product(kernel_sets, records))
        if self.room < COMPILER_BYTES and not all(starmap(is_compiled, wanted)):
            advice = "That happens once: run with more memory the first time, and later runs need less."
            self.require(COMPILER_BYTES, "compiling the kernels", advice)
        return load_libraries(wanted, compilers=max(1, min(self.threads, (self.room - held) // COMPILER_BYTES)))
