"""An evaluation as text."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple

from resrun.jobs.sinks.formats import csv_line
from resrun.models.results import Evaluation
from resrun.system.text import table

WIDEST_TABLE = 20  # classes; beyond it a terminal cannot show the matrix
LARGEST_MATRIX = 2000
COMMONEST = 20
_COLUMNS = "index", "label", "images", "precision", "recall", "f1"


def _as_json(result: Evaluation) -> Iterator[str]:
    yield json.dumps(
        {
            **{name: getattr(result, name) for name in ("images", "top1", "top5", "loss")},
            "classes": [asdict(score) for score in result.classes],
            "confusion_matrix": result.confusion_matrix() if len(result.classes) <= LARGEST_MATRIX else None,
            "errors": [failed.to_dict() for failed in result.errors],
        }
    )


def _as_csv(result: Evaluation) -> Iterator[str]:
    yield csv_line(_COLUMNS)
    for score in result.classes:
        yield csv_line(f"{value:.6g}" if isinstance(value, float) else value for value in astuple(score))


def _as_table(result: Evaluation) -> Iterator[str]:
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


WRITERS = {"table": _as_table, "json": _as_json, "csv": _as_csv}
