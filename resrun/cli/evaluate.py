"""`resrun evaluate`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from resrun.cli import console, options
from resrun.cli.report import ReportOption, check_report
from resrun.jobs.sinks.formats import csv_line
from resrun.jobs.sinks.lines import check_writable, lines_to
from resrun.models.table import DEFAULT_MODEL
from resrun.system.text import printable, table

if TYPE_CHECKING:
    from resrun.evaluation.scoring import Evaluation

WIDEST_TABLE = 20  # classes; beyond it a terminal cannot show the matrix
LARGEST_MATRIX = 2000
COMMONEST = 20
_COLUMNS = "index", "label", "images", "precision", "recall", "f1"


def evaluate(
    data: options.Data,
    model: options.ModelName = DEFAULT_MODEL,
    format: Annotated[
        Literal["table", "json", "csv"] | None, Option(help="Default: by the suffix of --output; else table.")
    ] = None,
    output: options.Output = None,
    report: ReportOption = None,
    overwrite: options.Overwrite = False,
    fit: options.Fit = None,
    image_size: options.ImageSize = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    class_names: options.ClassNames = None,
    exact_jpeg: options.ExactJpeg = False,
    batch_size: options.WorkerBatch = None,
    threads: options.Threads = None,
    memory: options.Memory = None,
    root: options.Root = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    backend: options.GlowBackend = None,
    quiet: options.Quiet = False,
) -> None:
    """Score a model on labelled images.

    It prints top-1, top-5, each class's precision, recall and F1, and the confusions."""
    console.set_quiet(quiet)
    check_writable(output, overwrite, (data, model, class_names))
    check_report(report, overwrite, (data, model, class_names), outputs=[output])
    from resrun.cli.watching import Watcher
    from resrun.data.lists.dataset import read_dataset
    from resrun.data.lists.reading import ListOptions
    from resrun.evaluation.samples import Samples
    from resrun.evaluation.scoring import score
    from resrun.runtime.predictor import ImageOptions

    dataset = read_dataset(data, ListOptions(root, path_column, label_column))
    loaded = options.open_model(locals())
    settings = ImageOptions(loaded._network.preprocessing, exact_jpeg, batch_size)
    reporter = None
    if report:
        from resrun.jobs.sinks.reporters import EvaluationReporter

        reporter = EvaluationReporter(report, loaded, settings)
    result = score(loaded, Samples.of(dataset, loaded.classes), settings, reporter or Watcher())
    for failed in result.errors:
        console.error(printable(f"{failed.path}: {failed.error}"))
    writers = {"table": _as_table, "json": _as_json, "csv": _as_csv}
    try:
        with lines_to(output) as write:
            for line in writers.get(format or (output.suffix.lower()[1:] if output else ""), _as_table)(result):
                write(line)
    finally:
        if reporter:  # even if the reader of those lines has gone, as `head` does
            reporter.write(result, data)
    if result.errors:
        raise typer.Exit(1)


def _as_json(result: "Evaluation") -> Iterator[str]:
    yield json.dumps(
        {
            **{name: getattr(result, name) for name in ("images", "top1", "top5", "loss")},
            "classes": [asdict(score) for score in result.classes],
            "confusion_matrix": result.confusion_matrix() if len(result.classes) <= LARGEST_MATRIX else None,
            "errors": [failed.to_dict() for failed in result.errors],
        }
    )


def _as_csv(result: "Evaluation") -> Iterator[str]:
    yield csv_line(_COLUMNS)
    for score in result.classes:
        yield csv_line(f"{value:.6g}" if isinstance(value, float) else value for value in astuple(score))


def _as_table(result: "Evaluation") -> Iterator[str]:
    unread = f" ({len(result.errors):,} more could not be read)" if result.errors else ""
    scores = f"top-1 {result.top1:.1%}, top-5 {result.top5:.1%}, loss {result.loss:.3f}"
    yield f"{result.images:,} images{unread}: {scores}\n"
    rows = [(str(s.index), s.label, str(s.images), *(f"{v:.3f}" for v in astuple(s)[3:])) for s in result.classes]
    yield table([_COLUMNS, *rows], right=(0, 2, 3, 4, 5)) + "\n"
    if len(result.classes) <= WIDEST_TABLE:
        header = ("true \\ predicted", *(str(score.index) for score in result.classes))
        counts = zip(result.classes, result.confusion_matrix(), strict=True)
        matrix = [(f"{score.index} {score.label}", *map(str, row)) for score, row in counts]
        yield table([header, *matrix], right=tuple(range(1, len(header))))
    else:
        names = {score.index: score.label for score in result.classes}
        wrong = sorted((-count, true, guess) for (true, guess), count in result.confusions.items() if true != guess)
        mistakes = [(str(-count), names[true], names[guess]) for count, true, guess in wrong[:COMMONEST]]
        yield "The commonest mistakes (--format json has the whole matrix):"
        yield table([("images", "true", "predicted"), *mistakes], right=(0,))
