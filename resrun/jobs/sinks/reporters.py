"""Gathering a report from each kind of job. Each needs the results alone, and reads the images that it shows itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from resrun.api.model import Model
from resrun.cli import console
from resrun.cli.watching import Watcher
from resrun.engine.backend import Array
from resrun.errors import ImageError
from resrun.evaluation.samples import Samples
from resrun.evaluation.scoring import Evaluation, score
from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.formats import is_unsure
from resrun.models.results import Result
from resrun.report.curves import saved_epoch
from resrun.report.page import Contents, write_page
from resrun.report.tally import Tally, Unreadable
from resrun.runtime.predictor import ImageOptions
from resrun.system.text import counted, printable
from resrun.training.recipe import Recipe
from resrun.training.start import TrainingResult


class _Report:
    """Make it before the model first runs, as it takes its memory out of the model's budget."""

    def __init__(self, path: Path, model: Model, options: ImageOptions) -> None:
        self._path, self._model, self._options = path, model, replace(options, batch_size=None, trace=None)
        self.tally = Tally(len(model.classes))
        model._budget = model._budget.spending(self.tally.most_bytes)

    def write(self, contents: Contents) -> None:
        seen = self._options.preprocessing
        facts = {"Model": self._model.name, "Input": f"{seen.size} pixels, by {seen.fit}", **contents.facts}
        contents = replace(contents, facts=facts)
        write_page(self._path, contents, self._model, self._options, Watcher(), printable)
        console.log.info("Wrote the report %s.", self._path)


class ClassifyReporter(Sink[Result]):
    """Put it after the rows. It then writes before their journal goes, so `--resume` can still make a lost page."""

    def __init__(
        self, path: Path, model: Model, options: ImageOptions, inputs: Sequence[str], min_probability: float | None
    ) -> None:
        self._report, self._unreadable, self._recalled = _Report(path, model, options), Unreadable(), 0
        self._subject = inputs[0] + (f" and {len(inputs) - 1:,} more" if inputs[1:] else "")
        self._min_probability = min_probability

    def recall(self, number: int, result: Result) -> None:
        self._recalled += 1
        self.take(number, result)

    def take(self, number: int, result: Result) -> None:
        if result.error is not None:
            self._unreadable.add(str(result.path), result.error)
        else:
            predictions = [(each.index, each.probability) for each in result.predictions]
            self._report.tally.add_classified(str(result.path), predictions, is_unsure(result, self._min_probability))

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield
        resumed = (
            f"The job was resumed after {counted(self._recalled, 'image')}. "
            "This page covers those too, with their likeliest class only."
        )
        contents = Contents("Classified", self._subject, self._report.tally, self._unreadable)
        self._report.write(
            replace(contents, min_probability=self._min_probability, notes=[resumed] if self._recalled else [])
        )


class EvaluationReporter(Watcher):
    def __init__(self, path: Path, model: Model, options: ImageOptions) -> None:
        super().__init__()
        self._report, self.left_out = _Report(path, model, options), Unreadable()

    def unreadable(self, error: ImageError) -> None:
        self.left_out.add(error.name, error.cause)

    def scored(self, path: str, label: int, logits: Array) -> None:
        self._report.tally.add_scored(path, label, logits)

    def write(self, evaluation: Evaluation, data: str) -> None:
        self._report.write(Contents("Evaluated on", data, self._report.tally, self.left_out, evaluation))


class TrainingReporter(Watcher):
    def __init__(self, path: Path, log_partition: bool | None, dump_partition: bool | None) -> None:
        super().__init__(log_partition, dump_partition)
        self._path, self._left_out = path, Unreadable()

    def unreadable(self, error: ImageError) -> None:
        self._left_out.add(error.name, error.cause)

    def prepared(self, recipe: Recipe, validation: Samples) -> None:
        self._recipe, self._validation = recipe, validation

    def write(self, result: TrainingResult, data: str) -> None:
        """The saved model is scored once more: its epoch need not be the last, nor even of this process."""
        recipe, options = self._recipe, ImageOptions(result.model._network.preprocessing)
        scorer = EvaluationReporter(self._path, result.model, options)
        scorer.left_out = self._left_out
        evaluation = score(result.model, self._validation, options, scorer)
        facts = {
            "Saved": f"{result.path}, after epoch {saved_epoch(result.history).epoch:g} of {recipe.epochs:,}",
            "Learning rate": f"{recipe.lr:.3g}",
            "Scored on": result.scored_on,
        }
        notes = [] if result.finished else ["The run stopped at its time limit. --resume carries it on."]
        report = scorer._report
        contents = Contents("Trained on", data, report.tally, self._left_out, evaluation, result.history)
        report.write(replace(contents, facts=facts, notes=notes))
