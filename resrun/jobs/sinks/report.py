"""`--report`: gathering a page from a job's results. It reads again the images that it did not see being run.

Import it before the model is opened, so that the budget counts its code.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from resrun.engine.backend import Array
from resrun.errors import BudgetError, OutputError, UsageError
from resrun.evaluation.changes import Comparison
from resrun.evaluation.samples import Unreadable
from resrun.jobs.options import Destination
from resrun.jobs.sinks.delivery import Sink
from resrun.models.results import Evaluation, Result, reason_of
from resrun.models.tasks.label_sets import USUAL_THRESHOLD
from resrun.report.page import Contents, write_page
from resrun.report.pictures import Keeper, Pictures
from resrun.report.tally import Tally
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.system.outputs import OutputFile
from resrun.system.text import counted

log = logging.getLogger("resrun")

SHARE_FOR_PICTURES = 1 / 8  # of the budget's room, so that keeping them seldom takes memory that the job could use
_SIGNATURE = b'<meta name="generator" content="resrun '


def check_report(path: Path, to: Destination, inputs: Iterable[str | None], *outputs: Path | None) -> None:
    """Fail before the work. A resumed run may replace a report, as its earlier part may have written one."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report's name must end in .html, unlike {path}")
    if os.path.realpath(path) in (os.path.realpath(output) for output in outputs if output):
        raise UsageError(f"{path} is another of this run's outputs; give the report a name of its own")
    OutputFile(path, to.overwrite or (to.resume and _is_report(path))).check(inputs)
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file")
    if not os.access(folder := os.path.dirname(os.path.realpath(path)), os.W_OK):  # the draft is made there
        raise OutputError(f"cannot write {path}: {folder} is missing or read-only")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(200)


class Report:
    """Gathers results for the HTML report. Make it before the model runs, as it reserves memory in the budget."""

    def __init__(self, path: Path, session: Session, options: ImageOptions, observer: Observer) -> None:
        self._path, self._session, self._observer = path, session, observer
        self._job_options, self._options = options, replace(options, batch_size=None, trace=None)
        network, classes = session.network, len(session.network.classes)
        thresholds = np.full(classes, network.thresholds or USUAL_THRESHOLD) if network.task.multi_label else None
        self.tally, self.unreadable = Tally(classes, thresholds), Unreadable()
        self._keeper: Keeper | None = None
        session.reserve("report", self.tally.most_bytes)

    def watching(self, count: int, predictor_with: Callable[[ImageOptions], Predictor]) -> Predictor:
        """The predictor for a job of `count` images. If memory is ample, it keeps their pictures for the page."""
        session, options = self._session, self._job_options
        keeper = Keeper(session.network, options, count)
        if keeper.most_bytes <= SHARE_FOR_PICTURES * session.budget.room:
            session.reserve("report's pictures", keeper.most_bytes)
            predictor = predictor_with(replace(options, onlooker=keeper, result_bytes=keeper.bytes_per_image))
            with suppress(BudgetError):
                predictor.schedule(count)
                self._keeper = keeper
                return predictor
            session.reserve("report's pictures", 0)
            session.release()
        return predictor_with(options)

    def scored(self, path: str, label: Any, logits: Array, comparison: Comparison | None = None) -> None:
        """Tally one evaluated image, from its true label and its logits."""
        difference = comparison.difference(path, label, logits) if comparison else None
        self.tally.add_scored(path, label, self._session.network.task.probabilities(logits), difference)

    def write(self, kind: str, subject: str, evaluation: Evaluation | None = None, **more: Any) -> None:
        """Write the HTML page, headed by `kind` and `subject`. `more` are further fields of `Contents`."""
        for failed in evaluation.errors if evaluation else ():
            self.unreadable.add(str(failed.path), str(failed.error))
        contents = Contents(kind, subject, self.tally, self.unreadable, evaluation, **more)
        seen = self._options.preprocessing
        facts = {"Model": self._session.name, "Input": f"{seen.size} pixels, by {seen.fit}", **contents.facts}
        pictures_of = partial(Pictures, session=self._session, options=self._options, keeper=self._keeper)
        write_page(self._path, replace(contents, facts=facts), self._session, pictures_of, self._observer)
        log.info("Wrote the report %s.", self._path)


class ReportSink(Sink[Result]):
    """Tallies results, and writes the report on closing. Put it after the rows, so their journal outlives it."""

    def __init__(self, report: Report, inputs: Sequence[str], min_probability: float | None) -> None:
        self._report, self._min_probability, self._recalled = report, min_probability, 0
        self._subject = inputs[0] + (f" and {len(inputs) - 1:,} more" if inputs[1:] else "")

    def recall(self, number: int, result: Result) -> None:
        self._recalled += 1
        self.take(number, result)

    def take(self, number: int, result: Result) -> None:
        if result.error is not None:
            self._report.unreadable.add(str(result.path), result.error)
        else:
            predictions = [(each.index, each.probability) for each in result.predictions]
            self._report.tally.add_classified(str(result.path), predictions, reason_of(result))

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield
        resumed = (
            f"The job was resumed after {counted(self._recalled, 'image')}. "
            "This page covers those too, with their likeliest class only."
        )
        notes = [resumed] if self._recalled else []
        self._report.write("Classified", self._subject, min_probability=self._min_probability, notes=notes)
