"""Watchers that also gather what a report shows."""

from pathlib import Path

from resrun.cli.watching import Watcher
from resrun.errors import UsageError
from resrun.training.start import TrainingResult


class TrainingReporter(Watcher):
    def __init__(self, path: Path, log_partition: bool | None, dump_partition: bool | None) -> None:
        raise UsageError("--report is not available yet")

    def write(self, result: TrainingResult, data: str) -> None:
        raise NotImplementedError
