"""A memory limit, as one account of named reservations.

Memory is spent in two ways. `reserve` takes it out of the room at once, and later plans fit in what is left.
`borrow` (see `ledger.py`) holds it for one decode or one batch, and waits until it is free.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product, starmap
from typing import NamedTuple, TypeVar

from resrun.errors import BudgetError
from resrun.kernels.isa import InstructionSet
from resrun.kernels.library import Library, compiler_bytes, is_compiled, load_libraries, target_machine
from resrun.system import machine
from resrun.system.machine import format_bytes

DEFAULT_SHARE = 0.85  # of the usable memory; the rest is for the page cache and for neighbours
# Memory that no plan lists: code that has yet to be touched, plans as Python objects, and stacks.
UNLISTED_BYTES = 12_000_000
THREAD_BYTES = 400_000
# Kept free on top of what is predicted, for fragmentation and for rounding to huge pages.
MARGIN_BYTES = 10_000_000
MARGIN_SHARE = 0.01
JITTER_MEGABYTES = 4  # added to the limit that a refusal names, since the process's size varies from run to run

PROCESS = "process"  # what was resident when the budget was measured
WEIGHTS = "weights"  # unpacked, in memory


T = TypeVar("T")


class Reservation(NamedTuple):
    size: int
    growth: float = 0  # the fraction of any extra memory that this reservation would also take


@dataclass(frozen=True)
class Budget:
    limit: int
    chosen: bool  # by the user, not from the machine
    threads: int = 1
    reservations: Mapping[str, Reservation] = field(default_factory=dict)
    refused: int | None = None  # while a larger limit is only being tried, the real limit

    @classmethod
    def measure(cls, memory: int | str | None, threads: int, since: int) -> "Budget":
        """The budget for `memory`, which counts all that the process has grown past `since` bytes."""
        if memory is None:
            limit = int(DEFAULT_SHARE * max(0, machine.usable_memory() - since))
        else:
            limit = machine.parse_bytes(memory)
        if memory is not None or not since:  # a caller's process is left as it is, unless they ask for a cap
            machine.return_freed_memory()
        target_machine()  # touches LLVM, whose size differs between systems, so that it is measured
        budget = cls(limit, memory is not None, threads).reserve(PROCESS, max(0, machine.resident_memory() - since))
        return budget.reserve("code and stacks", UNLISTED_BYTES + threads * THREAD_BYTES)

    @property
    def reserved(self) -> int:
        return sum(each.size for each in self.reservations.values())

    def size_of(self, name: str) -> int:
        return self.reservations.get(name, Reservation(0)).size

    @property
    def room(self) -> int:
        return int(self.limit * (1 - MARGIN_SHARE)) - MARGIN_BYTES - self.reserved

    def reserve(self, name: str, size: int, growth: float = 0) -> "Budget":
        """A copy in which `name` holds `size` bytes, in place of what it held."""
        return replace(self, reservations={**self.reservations, name: Reservation(size, growth)})

    @property
    def is_trial(self) -> bool:
        return self.refused is not None

    def fit(self, plan: Callable[["Budget"], T]) -> T:
        """Return `plan(self)`. If that is refused, try larger limits, so that the error names one that works."""
        try:
            return plan(self)
        except BudgetError as error:
            if self.is_trial:
                raise
            shortfall = error.with_traceback(None)  # which holds the plans
        while shortfall.least:
            try:
                plan(replace(self, limit=shortfall.least, refused=self.limit))
            except BudgetError as error:
                shortfall = error.with_traceback(None)
            else:
                break
        raise shortfall

    def refusal(self, size: int, work: str, advice: str) -> BudgetError:
        """The error for work that needs `size` bytes of room. It names the smallest limit that would do."""
        needed = math.ceil((size + self.reserved + MARGIN_BYTES + 1) / (1 - MARGIN_SHARE))
        growth = sum(each.growth for each in self.reservations.values())
        limit = self.limit if self.refused is None else self.refused
        named = int(needed + max(0, needed - limit) * growth / (1 - growth)) // 10**6 + JITTER_MEGABYTES
        has = f"{'the budget is' if self.chosen else 'this machine can spare'} {format_bytes(limit)}"
        error = BudgetError(f"{work} needs at least {named}MB of memory, but {has}. {advice}")
        error.least = needed
        return error

    def require(self, size: int, work: str, advice: str) -> None:
        if size > self.room:
            raise self.refusal(size, work, advice)

    def libraries(self, kernel_sets: Iterable[str], *isas: InstructionSet, held: int = 0) -> list[Library]:
        """Load these kernel sets, compiling any that are not cached, in as many processes as memory allows.

        `held` bytes of the room are in use already. A trial only checks that one compiler would fit.
        """
        wanted = list(product(kernel_sets, isas))
        each = compiler_bytes(name for name, _ in wanted)
        if self.room < each and not all(starmap(is_compiled, wanted)):
            advice = "That happens once: run with more memory the first time, and later runs need less."
            self.require(each, "compiling the kernels", advice)
        if self.is_trial:
            return []
        return load_libraries(wanted, compilers=max(1, min(self.threads, (self.room - held) // each)))
