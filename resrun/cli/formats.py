"""Classification results as text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from resrun.cli.console import printable

if TYPE_CHECKING:
    from resrun.models.results import Result

BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
CSV_HEADER = "path", "rank", "index", "label", "probability", "error"
LABEL_WIDTH, NARROWEST_PATH = 24, 20
AFTER_PATH = LABEL_WIDTH + 10  # columns

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9.]+")


@dataclass(frozen=True)
class Formatter:
    name: str
    path_width: int | None = None  # given for a terminal, where the table is aligned
    integer_labels: bool = False

    def header(self) -> list[str]:
        return [csv_line(CSV_HEADER)] if self.name == "csv" else []

    def lines(self, number: int, result: "Result") -> Iterator[str]:
        """A failed image has a line in csv and jsonl only. The log names it in every format."""
        path = printable(result.path or "")
        if self.name == "jsonl":
            yield json.dumps(result.to_dict())
        elif self.name == "csv":
            yield from _csv_rows(result)
        elif result.error is not None:
            return
        elif self.name == "glow":
            best = result.predictions[0]
            yield f"({number}) {path}: {printable(best.label) if self.integer_labels else best.index}"
        elif self.path_width is None:
            yield "\t".join([path, *(f"{printable(p.label)}\t{p.probability:.4f}" for p in result.predictions)])
        else:
            width = max(self.path_width, NARROWEST_PATH)
            if len(path) > width:  # it takes a line of its own, so that it stays whole
                yield path
                path = ""
            for rank, p in enumerate(result.predictions):
                yield f"{'' if rank else path:{width}}  {printable(p.label):{LABEL_WIDTH}} {p.probability:6.1%}"


def _csv_rows(result: "Result") -> Iterator[str]:
    path = result.path or ""
    path = f"./{path}" if _FORMULA.match(path) else path  # still the same file, and no longer a formula
    if result.error is not None:
        yield csv_line((path, "", "", "", "", result.error))
    for rank, p in enumerate(result.predictions, 1):
        yield csv_line((path, rank, p.index, p.label, f"{p.probability:.6g}", ""))


def csv_line(cells: Iterable[object]) -> str:
    """One row, in which a spreadsheet finds no formula."""
    texts = (printable(str(cell), keep="\t\n\r") for cell in cells)
    line = io.StringIO()
    csv.writer(line).writerow(f"'{t}" if _FORMULA.match(t) and not _NUMBER.fullmatch(t) else t for t in texts)
    return line.getvalue().removesuffix("\r\n")
