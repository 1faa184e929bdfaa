"""An evaluation as text."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from resrun.engine.backend import Array
from resrun.errors import DataError
from resrun.evaluation.changes import Comparison
from resrun.evaluation.scoring import Listener
from resrun.jobs.sinks.formats import csv_line, csv_path
from resrun.jobs.sinks.lines import lines_to
from resrun.models.network import Network
from resrun.models.results import Changes, Evaluation
from resrun.system.text import counted, printable, table

MOST_ROWS = 20  # that a terminal shows at once
LARGEST_MATRIX = 2000
_COLUMNS = "index", "label", "images", "precision", "recall", "f1"


def _as_json(result: Evaluation) -> Iterator[str]:
    yield json.dumps(
        {
            **{name: getattr(result, name) for name in ("images", "top1", "top5", "loss", "ece")},
            **({} if result.map is None else {"map": result.map}),
            "thresholds": [asdict(row) for row in result.thresholds],
            "classes": [asdict(score) for score in result.classes],
            "confusion_matrix": result.confusion_matrix()
            if result.map is None and len(result.classes) <= LARGEST_MATRIX
            else None,
            "errors": [failed.to_dict() for failed in result.errors],
            **({"changes": asdict(result.changes)} if result.changes else {}),
        }
    )


def _as_csv(result: Evaluation) -> Iterator[str]:
    changes = {each.index: (each.fixed, each.broken) for each in result.changes.classes} if result.changes else {}
    yield csv_line([*_COLUMNS, *("fixed", "broken") * bool(changes)])
    for score in result.classes:
        cells = (f"{value:.6g}" if isinstance(value, float) else value for value in astuple(score))
        yield csv_line([*cells, *changes.get(score.index, (0, 0) * bool(changes))])


def _as_table(result: Evaluation, width: int | None = None) -> Iterator[str]:
    """The headline comes last, where it stays in view. On a terminal of this `width`, long tables are cut."""
    worst_first = sorted(result.classes, key=lambda score: (not score.images, score.f1))
    shown = worst_first[: MOST_ROWS if width else None]
    rows = [(str(s.index), s.label, str(s.images), *(f"{v:.3f}" for v in astuple(s)[3:])) for s in shown]
    more = f"\nThose are the worst of {len(worst_first):,} classes; --format csv has all." * (shown != worst_first)
    yield table([_COLUMNS, *rows], right=(0, 2, 3, 4, 5), to_file=not width) + more + "\n"
    shares = [
        (f"{r.threshold:g}", f"{r.coverage:.1%}", "" if r.accuracy is None else f"{r.accuracy:.1%}")
        for r in result.thresholds
    ]
    yield table([("threshold", "coverage", "accuracy"), *shares], right=(0, 1, 2)) + "\n"
    if result.map is None:
        yield _confusions(result, width) + "\n"
    if result.changes:
        yield _changes(result.changes, width) + "\n"
    unread = f" ({len(result.errors):,} more could not be read)" if result.errors else ""
    yield f"Loss {result.loss:.3f}, calibration error {result.ece:.3f}."
    scores = f"top-1 {result.top1:.1%}, top-5 {result.top5:.1%}"
    scores = scores if result.map is None else f"mean average precision {result.map:.1%}, {scores}"
    yield f"{counted(result.images, 'image')}{unread}: {scores}"


def _changes(changes: Changes, width: int | None) -> str:
    """The classes whose answers changed, with the greatest loss first, and the totals."""
    changed = sorted((each for each in changes.classes if each.fixed or each.broken), key=lambda c: c.fixed - c.broken)
    rows = [tuple(map(str, astuple(each))) for each in changed[: MOST_ROWS if width else None]]
    lines = [table([(*_COLUMNS[:3], "fixed", "broken"), *rows], (0, 2, 3, 4), not width)] if rows else []
    lines += [f"Those are the worst of {len(changed):,} changed classes; --format csv has all."] * (
        len(rows) < len(changed)
    )
    lines.append(
        f"Against {printable(changes.against)}: {changes.fixed:,} fixed and {changes.broken:,} broken. "
        f"Right answers went from {changes.before:.1%} to {changes.after:.1%}."
    )
    if changes.could_be_chance:
        lines.append(f"That difference could be chance (McNemar's p = {changes.p_value:.2f}).")
    return "\n".join(lines)


def _confusions(result: Evaluation, width: int | None) -> str:
    """The confusion matrix as text if it fits, or else a table of the commonest mistakes."""
    if len(result.classes) <= MOST_ROWS:
        header = ("true \\ predicted", *(str(score.index) for score in result.classes))
        counts = zip(result.classes, result.confusion_matrix(), strict=True)
        matrix = [(f"{score.index} {score.label}", *map(str, row)) for score, row in counts]
        text = table([header, *matrix], right=tuple(range(1, len(header))), to_file=True)
        if not width or text.index("\n") <= width:
            return text
    names = {score.index: score.label for score in result.classes}
    wrong = sorted((-count, true, guess) for (true, guess), count in result.confusions.items() if true != guess)
    mistakes = [(str(-count), names[true], names[guess]) for count, true, guess in wrong[:MOST_ROWS]]
    title = "The commonest mistakes (--format json has the whole matrix):\n"
    return title + table([("images", "true", "predicted"), *mistakes], right=(0,), to_file=not width)


def lines_of(result: Evaluation, format: str, width: int | None) -> Iterator[str]:
    return _as_json(result) if format == "json" else _as_csv(result) if format == "csv" else _as_table(result, width)


@contextmanager
def predictions_to(path: Path, network: Network, comparison: Comparison | None) -> Iterator[Listener]:
    """Yield a callback that writes a CSV row of an image's true and predicted labels. Several are joined by |."""

    def add(image: str, label: Any, logits: Array) -> None:
        probabilities = network.task.probabilities(logits)
        true, chosen = network.task.classes_in(label), network.task.decision(probabilities, network.thresholds)
        names = ("|".join(network.classes[index] for index in each) for each in (true, chosen))
        shares = "|".join(f"{probabilities[index]:.6g}" for index in chosen)
        write(
            csv_line([csv_path(image), *names, shares, *(comparison.cells(image, label, logits) if comparison else ())])
        )

    with lines_to(path) as write:
        write("path,label,predicted,probability" + ",before,change" * bool(comparison))
        try:
            yield add
        except DataError:  # the rows are of labels that were refused
            if path.is_file():
                path.unlink()
            raise
