"""What `resrun train` shows: a table of epochs on a terminal, and Glow's lines elsewhere."""

import logging
import shlex
import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from resrun.cli.console import PlanningConsole, log, write_if_possible
from resrun.cli.glow import Aliases
from resrun.jobs.options import given, glow
from resrun.runtime.epoch_table import EpochTable
from resrun.runtime.observer import ScoredEpoch
from resrun.system.text import printable

if TYPE_CHECKING:
    from resrun.jobs.train import Trained


@dataclass(frozen=True, kw_only=True)
class TrainingConsole(PlanningConsole):
    aliases: Aliases
    verbose: Annotated[bool, glow("--verbose/--no-verbose", help="Log the settings and every step.")] = False
    has_one_dash: bool = False  # as Glow's flags do
    _table: EpochTable = field(default_factory=EpochTable, compare=False)
    _started: float = field(default_factory=time.monotonic, compare=False)

    @property
    def _is_as_glow(self) -> bool:
        """Scripts read Glow's two lines."""
        has_flags = (
            self.has_one_dash or given(self.aliases) or self.verbose or self.log_partition or self.dump_partition
        )
        return bool(has_flags) or not sys.stdout.isatty()

    def set_level(self) -> None:
        super().set_level()
        if self.verbose and not self.quiet:
            log.setLevel(logging.DEBUG)

    def epoch_began(self, number: int, epochs: int) -> None:
        if self._is_as_glow:
            write_if_possible(f"Training - epoch #{number} from total {epochs}", results=True)

    def epoch_scored(self, epoch: ScoredEpoch) -> None:
        if self._is_as_glow:
            super().epoch_scored(epoch)
        else:
            for line in self._table.lines(epoch):
                log.info("%s", line)

    def trained(self, result: "Trained") -> None:
        if result.unreadable:
            log.warning("Images left out because they could not be read: %s.", f"{result.unreadable:,}")
        measure = "Top-1" if result.history[0].val_map is None else "Mean average precision"
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        headline = f"{measure}: {result.accuracy:.1%} on {result.scored_on}."
        if self._is_as_glow:
            lines = [f"Saved {result.path}.", headline, f"Total accuracy: {100 * result.accuracy:.2f}"]
        else:
            lines = ["", headline, f"Saved {result.path}, after {f'{minutes} min ' if minutes else ''}{seconds} s."]
            lines += [f"Next: resrun classify PHOTOS --model {shlex.quote(str(result.path))}"]
        for line in lines:
            write_if_possible(printable(line), results=True)
