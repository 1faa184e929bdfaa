"""Workbooks and JSON, as the text of a table."""

import csv
import io
import json
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from resrun.data.lists.names import has_suffix, suffix_of
from resrun.data.lists.text import MAX_LIST_BYTES, PADDING, ListText, read_bytes
from resrun.errors import DataError

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_MOST_COLUMNS = 100_000


def texts_of(source: str, piped: bytes | None = None) -> list[ListText]:
    """A list as the text of a table: one text for each sheet of a workbook, and one for any other file."""
    if suffix_of(source) in (".xlsx", ".xlsm"):
        return _sheets(source)
    text = ListText(source, piped=piped)
    if suffix_of(source) not in _JSON_SUFFIXES and not next(_json_lines(text), "").startswith('{"'):
        return [text]
    titles = list(dict.fromkeys(title for record in _records(text) for title in record))
    if len(titles) > _MOST_COLUMNS:
        raise DataError(f"{text.name} has over {_MOST_COLUMNS:,} keys; a list has the same few in each record")
    return [as_tab_separated(source, chain([titles], (map(record.get, titles) for record in _records(text))))]


def _sheets(source: str) -> list[ListText]:
    from openpyxl import load_workbook  # Deferred, as most runs read no workbook.

    data, texts = io.BytesIO(read_bytes(source, source)), []
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no cells
            for sheet in load_workbook(data, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some writers state too few rows
                texts.append(as_tab_separated(source, chain([()], sheet.iter_rows(values_only=True)), sheet.title))
    except Exception as error:  # openpyxl lets through whatever zipfile and its XML parser raise
        raise DataError(f"cannot read the workbook {source}: {error}. Save it again, as .xlsx or CSV") from error
    return texts


def _json_lines(text: ListText) -> Iterator[str]:
    return ("" if line.startswith(("#", "//", "```")) else line.strip(PADDING) for line in text.lines())


def _records(text: ListText) -> Iterator[dict[str, Any]]:
    """The rows of JSON Lines, a JSON list of objects, or an object from path to label or from label to paths."""
    first, number = next(filter(None, _json_lines(text)), "{}"), 0
    is_json_lines = first[0] == "{" and first.endswith(("}", "},"))
    try:
        for line in _json_lines(text) if is_json_lines else ["".join(_json_lines(text))]:
            number, value = number + 1, json.loads(line.removesuffix(",") or "{}")
            if isinstance(value, list):
                yield from map(_flattened, value)
            elif len(value) > 1 and all(map(has_suffix, value)):
                yield from ({"path": path, "label": label} for path, label in value.items())
            elif value and all(isinstance(own, list) and all(map(has_suffix, map(str, own))) for own in value.values()):
                yield from ({"path": path, "label": label} for label, paths in value.items() for path in paths)
            else:
                yield _flattened(value)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{text.name}: line {number + 1} is not a JSON object with a path and a label") from error


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def as_tab_separated(source: str, rows: Iterable[Iterable[object]], sheet: str = "") -> ListText:
    text = io.TextIOWrapper(data := io.BytesIO(), "utf_8", "replace", newline="")
    writer = csv.writer(text, delimiter="\t")
    for row in rows:
        cells = (json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for cell in row)
        writer.writerow(" ".join(cell.splitlines()) if isinstance(cell, str) else cell for cell in cells)
        if data.tell() > MAX_LIST_BYTES:
            raise DataError(f"{source} holds over {MAX_LIST_BYTES / 1e9:g} GB of text, the limit for a list of images")
    text.flush()
    return ListText(source, data.getvalue(), sheet)
