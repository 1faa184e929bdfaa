"""Reading classification results back from the CSV or JSON Lines that `formats` wrote."""

import csv
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from resrun.jobs.sinks.formats import CSV_HEADER, UNSURE, Formatter
from resrun.models.results import Prediction, Result

_JSON_START = b'{"path": '
_LONGEST_ROW = 1 << 16


class Written(NamedTuple):
    """One image's lines. The path and the labels are as the file spells them."""

    path: str
    predictions: tuple[Prediction, ...]  # none, if the image failed
    unsure: bool | None
    reason: str | None
    text: bytes


def read_written(lines: Iterable[bytes], formatter: Formatter) -> Iterator[Written]:
    """The results in the lines after the header, but for a last row that is cut short. Raises ValueError."""
    try:
        yield from _from_csv(lines, len(formatter.judged_columns)) if formatter.name == "csv" else _from_jsonl(lines)
    except (csv.Error, LookupError, TypeError, RecursionError) as error:
        raise ValueError(error) from None


def as_written(result: Result, formatter: Formatter) -> Written:
    (written,) = read_written(formatter.text(0, result).encode().splitlines(keepends=True), formatter)
    return written


def _from_jsonl(lines: Iterable[bytes]) -> Iterator[Written]:
    for line in lines:
        if not line.endswith(b"\n") and _JSON_START.startswith(line[: len(_JSON_START)]):
            return
        fields = json.loads(line)
        given = () if "error" in fields else fields["predictions"]
        predictions = tuple(Prediction(int(each["index"]), each["label"], float(each["probability"])) for each in given)
        yield Written(str(fields["path"]), predictions, fields.get(UNSURE), fields.get("reason"), line)


def _from_csv(lines: Iterable[bytes], judged_columns: int) -> Iterator[Written]:
    image: Written | None = None
    for text in _whole_rows(lines):
        (cells,) = csv.reader([text.decode()], strict=True)
        if len(cells) != len(CSV_HEADER) + judged_columns:
            raise ValueError(cells)
        path, rank, index, label, probability, _, unsure, reason, *_ = *cells, "", ""
        own = (Prediction(int(index), label, float(probability)),) if rank else ()
        if image and (path, rank) == (image.path, str(len(image.predictions) + 1)) and image.predictions:
            image = image._replace(predictions=image.predictions + own, text=image.text + text)
            continue
        if rank not in ("", "1"):
            raise ValueError(cells)
        yield from filter(None, [image])
        image = Written(path, own, unsure == "true" if unsure else None, reason or None, text)
    yield from filter(None, [image])


def _whole_rows(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The rows, whose quoted cells may hold line ends. A quote that is never closed is no sign of a cut."""
    row = b""
    for line in lines:
        row += line
        if row.endswith(b"\n") and not row.count(b'"') % 2:
            yield row
            row = b""
        elif len(row) > _LONGEST_ROW:
            raise ValueError(row)
    if row.endswith(b"\n"):
        raise ValueError(row)
