"""The sinks that write classification results as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.formats import CSV_HEADER, UNSURE, Formatter, csv_line
from resrun.jobs.sinks.journal import JournaledText
from resrun.jobs.sinks.lines import lines_to
from resrun.models.results import Result


class StreamedRows(Sink[Result]):
    """To standard output, a pipe or a device."""

    def __init__(self, formatter: Formatter, output: Path | None) -> None:
        self._formatter, self._output = formatter, output

    @contextmanager
    def opened(self) -> Iterator[None]:
        with lines_to(self._output) as self._write:
            for line in self._formatter.header():
                self._write(line)
            yield

    def take(self, number: int, result: Result) -> None:
        if lines := list(self._formatter.lines(number, result)):
            self._write("\n".join(lines))


class ResumableRows(Sink[Result]):
    def __init__(self, formatter: Formatter, output: Path, settings: dict[str, object]) -> None:
        self._formatter = formatter
        self.text = JournaledText(output, formatter.header_text(), settings)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self.text.appending() as self._append:
            yield

    def take(self, number: int, result: Result) -> None:
        self._append(result, self._formatter.text(number, result))


def continuing(formatter: Formatter, output: Path) -> Formatter:
    """The formatter for more rows of `output`. In a CSV that 0.1.0 began, the last column is `unsure`."""
    header = f"{csv_line([*CSV_HEADER, UNSURE])}\n".encode()
    with output.open("rb") as file:
        lacks_reasons = file.read(len(header)) == header
    return replace(formatter, judged_columns=formatter.judged_columns[:1]) if lacks_reasons else formatter
