"""Reading classification results back from the CSV or JSON Lines that `formats` wrote."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, get_args

from resrun.jobs.sinks.formats import CSV_HEADER, UNSURE, Formatter
from resrun.models.results import Prediction, Reason, Result

_JSON_START = b'{"path": '
_LONGEST_ROW = 1 << 16


class Written(NamedTuple):
    """One image's lines. The path and the labels are as the file spells them."""

    path: str
    predictions: tuple[Prediction, ...]  # none, if the image failed
    unsure: bool | None
    reason: str | None
    text: bytes  # with a line end, even if the file's last line has none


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
        try:
            fields = json.loads(line)
        except ValueError:
            if line.endswith(b"\n") or not _JSON_START.startswith(line[: len(_JSON_START)]):
                raise
            return
        given = () if "error" in fields else fields["predictions"]
        predictions = tuple(Prediction(int(each["index"]), each["label"], float(each["probability"])) for each in given)
        yield Written(str(fields["path"]), predictions, fields.get(UNSURE), fields.get("reason"), _ended(line))


def _from_csv(lines: Iterable[bytes], judged_columns: int) -> Iterator[Written]:
    image: Written | None = None
    for text in _rows(lines):
        if not (text.endswith(b"\n") or _is_complete(text, judged_columns)):
            break
        (cells,) = csv.reader([(text := _ended(text)).decode()], strict=True)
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


def _ended(row: bytes) -> bytes:
    return row.removesuffix(b"\n") + b"\n"


def _is_complete(row: bytes, judged_columns: int) -> bool:
    """Whether a prediction's row lacks only its line end, as some editors save a file."""
    with suppress(ValueError, csv.Error):
        (cells,) = csv.reader([row.decode()], strict=True)
        endings = [["false", ""], *(["true", reason] for reason in get_args(Reason))]
        return cells[len(CSV_HEADER) - 1 :] in [["", *each[:judged_columns]] for each in endings] and bool(cells[1])
    return False


def _rows(lines: Iterable[bytes]) -> Iterator[bytes]:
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
    yield from filter(None, [row])
