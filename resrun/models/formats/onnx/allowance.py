"""The memory that opening a file may take before any plan exists."""

from collections.abc import Callable
from functools import cached_property

from resrun.engine.budget import Budget

UNCOUNTED_BYTES = 8_000_000  # within the budget's margin, so an ordinary file is never refused here


class Allowance:
    """Counts the memory that parsing and constant folding take, and raises before it would pass the budget."""

    def __init__(self, measure: Callable[[], Budget]) -> None:
        self._measure = measure
        self.spent = 0

    @cached_property
    def _budget(self) -> Budget:
        return self._measure()

    def spend(self, kept: int, passing: int = 0) -> None:
        """Account for `kept` more bytes, plus `passing` temporary ones. Raises BudgetError if they do not fit."""
        if (peak := self.spent + kept + passing) > UNCOUNTED_BYTES:
            advice = (
                "That is for its description, and for the constants that it has computed from its weights so far. "
                "The rest, and running it, need more: `resrun plan --model FILE` without --memory shows how much."
            )
            self._budget.require(peak, "opening this ONNX file", advice)
        self.spent += kept
