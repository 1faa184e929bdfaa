"""Classification results as text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from resrun.models.results import Result, reason_of
from resrun.system.text import printable

CSV_HEADER = "path", "rank", "index", "label", "probability", "error"
UNSURE = "unsure"
JUDGED_COLUMNS = UNSURE, "reason"
LABEL_WIDTH, NARROWEST_PATH = 24, 20
AFTER_PATH = LABEL_WIDTH + 10  # columns

_KEPT_IN_CSV = "\t\n\r"
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9.]+")


@dataclass(frozen=True)
class Formatter:
    """Formats results as table, csv, jsonl or glow lines."""

    name: str
    path_width: int | None = None  # given for a terminal, where the table is aligned
    numbers: Sequence[object] = ()  # each class's integer label, if it was trained on such
    judged_columns: tuple[str, ...] = ()  # a CSV's last columns, if results can be unsure
    multi_label: bool = False  # whether every prediction is an answer, and not only the first

    def header(self) -> list[str]:
        return [csv_line([*CSV_HEADER, *self.judged_columns])] if self.name == "csv" else []

    def header_text(self) -> str:
        return "".join(f"{line}\n" for line in self.header())

    def text(self, number: int, result: Result) -> str:
        return "".join(f"{line}\n" for line in self.lines(number, result))

    def written_path(self, path: str) -> str:
        """The path as a reader of csv or jsonl gets it back."""
        return printable(csv_path(path), keep=_KEPT_IN_CSV) if self.name == "csv" else path

    def lines(self, number: int, result: Result) -> Iterator[str]:
        """One image's lines of output. A failed image has a line in csv and jsonl only."""
        path, reason = printable(result.path or ""), reason_of(result)
        if self.name == "jsonl":
            yield json.dumps(result.to_dict())
        elif self.name == "csv":
            verdict = "" if result.error is not None else "true" if reason else "false"
            added = (verdict, reason or "")[: len(self.judged_columns)]
            yield from (csv_line([*row, *added]) for row in _csv_rows(result))
        elif result.error is not None:
            return
        elif self.name == "glow":
            chosen = result.predictions[: None if self.multi_label else 1]
            answer = " ".join(str(self.numbers[best.index] if self.numbers else best.index) for best in chosen)
            yield f"({number}) {path}: {UNSURE if reason else answer}"
        elif self.path_width is None:
            guesses = (f"{printable(p.label)}\t{p.probability:.4f}" for p in result.predictions)
            yield "\t".join([path, *guesses, *([reason, UNSURE] if reason else [])])
        else:
            width = max(self.path_width, NARROWEST_PATH)
            if len(path) > width:  # it takes a line of its own, so that it stays whole
                yield path
                path = ""
            for rank, p in enumerate(result.predictions):
                line = f"{'' if rank else path:{width}}  {printable(p.label):{LABEL_WIDTH}} {p.probability:6.1%}"
                yield f"{line}  {UNSURE}: {reason}" if reason and not rank else line


def csv_path(path: str) -> str:
    """The path, with ./ before it if a spreadsheet would take it for a formula."""
    return f"./{path}" if _FORMULA.match(path) else path


def _csv_rows(result: Result) -> Iterator[tuple[object, ...]]:
    path = csv_path(result.path or "")
    if result.error is not None:
        yield path, "", "", "", "", result.error
    for rank, p in enumerate(result.predictions, 1):
        yield path, rank, p.index, p.label, f"{p.probability:.6g}", ""


def csv_line(cells: Iterable[object]) -> str:
    """One row, in which a spreadsheet finds no formula."""
    texts = (printable(str(cell), keep=_KEPT_IN_CSV) for cell in cells)
    line = io.StringIO()
    csv.writer(line).writerow(f"'{t}" if _FORMULA.match(t) and not _NUMBER.fullmatch(t) else t for t in texts)
    return line.getvalue().removesuffix("\r\n")
