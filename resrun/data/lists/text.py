"""A list file as numbered rows of fields."""

import csv
import io
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property

from resrun.data import files
from resrun.data.lists.names import ARCHIVE, UNREAD_FORMATS, has_suffix, suffix_of
from resrun.errors import DataError

# ImageNet-21k's 14 million lines take about half of this.
MAX_LIST_BYTES = 10**9
_MAX_LINE_LENGTH = 100_000
_SAMPLE_LINES = 100
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Besides spaces: the byte-order marks of concatenated files, DOS's end-of-file mark, and what web pages paste.
PADDING = " \t\r\n\ufeff\x1a\xa0\u200b\u3000"


class ListText:
    """The text of a list. It is decoded a line at a time on each pass, and kept in memory only if it is no plain file.

    `converted` stands for a file that is no text table. It is UTF-8 with tabs, and its first line has the number 0.
    `piped` is the text of standard input, if the caller has read it.
    """

    def __init__(
        self, source: str, converted: bytes | None = None, sheet: str = "", piped: bytes | None = None
    ) -> None:
        self.name, self.sheet = "standard input" if source == "-" else source, sheet
        data = converted if piped is None else piped
        data = read_bytes(source, self.name) if data is None else data
        self.encoding = _find_encoding(data, self.name) if converted is None else "utf_8"
        self._length = max(data.count(b"\n"), data.count(b"\r"))
        self._bytes = None if converted is None and source != "-" and os.path.isfile(source) else data
        # Earlier ones win ties. No path holds a tab, so splitting on tabs also stands for taking whole lines.
        self.delimiters, self._start = ("\t,;| ", 1) if converted is None else ("\t", 0)

    def lines(self) -> Iterator[str]:
        file = files.open_file(self.name) if self._bytes is None else io.BytesIO(self._bytes)
        with io.TextIOWrapper(file, self.encoding, errors="replace") as text:
            yield from text

    @cached_property
    def sample(self) -> list[tuple[int, str]]:
        """Numbered lines that are not blank: the first ones, then as many again from all over the list."""
        numbered = enumerate(self.lines(), self._start)
        sample = list(itertools.islice((line for line in numbered if line[1].strip(PADDING + ",;")), _SAMPLE_LINES))
        step = self._length // _SAMPLE_LINES + 1
        sample += itertools.islice(numbered, 0, None, step)
        for number, line in sample:
            if "\0" in line:
                raise _not_text(self.name)
            if len(line) > _MAX_LINE_LENGTH:
                raise DataError(
                    f"{self.name}: line {number} has over {_MAX_LINE_LENGTH:,} characters; a list has one image a line"
                )
        return sample

    def rows(self, delimiter: str) -> Iterator[tuple[int, str, list[str] | None]]:
        """Each row's line number, text and fields. The fields are None where the quoting is broken."""
        consumed: list[str] = []

        def recorded_lines() -> Iterator[str]:
            for line in self.lines():
                consumed.append(line)
                yield line

        reader = csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=True)
        number = self._start
        while True:
            try:
                fields: list[str] | None = [field.strip(PADDING) for field in next(reader)]
            except StopIteration:
                return
            except csv.Error:
                fields = None
            if len(consumed) > 1 and not _quotes_are_closed(consumed, delimiter):
                fields = None
            if fields is None or any(fields):
                yield number, consumed[0], fields
            number += len(consumed)
            consumed.clear()


def csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    for fields in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [field.strip(PADDING) for field in fields]


def _quotes_are_closed(lines: list[str], delimiter: str) -> bool:
    """Tell a spreadsheet's cell of several lines from a stray quote, which swallows the rows below it."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def read_bytes(source: str, name: str) -> bytes:
    """A list's bytes. Refuses a folder, an archive, an image, an unread format, and a file that is too large."""
    too_large = DataError(f"{name} is over {MAX_LIST_BYTES / 1e9:g} GB, the limit for a list of images")
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_LIST_BYTES + 1)
        elif files.is_folder(source):
            raise DataError(f"{name} is a {'folder' if os.path.isdir(source) else 'zip'}, not a list of images")
        elif files.is_file(source) and ARCHIVE.fullmatch(source):
            raise DataError(f"{name} is an archive, and only a .zip is read in place. Unpack it first")
        elif files.is_file(source) and (advice := UNREAD_FORMATS.get(suffix_of(source))):
            raise DataError(f"{name} is in a format that we don't read. {advice}")
        elif files.is_file(source) and files.stamp(source)[0] > MAX_LIST_BYTES:
            raise too_large
        else:
            with files.open_file(source) as file:
                if has_suffix(source):
                    raise DataError(f"{name} is an image, not a list of images")
                data = file.read(files.stamp(source)[0] or MAX_LIST_BYTES + 1)  # A pipe has no size.
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > MAX_LIST_BYTES:
        raise too_large
    return data


def _find_encoding(data: bytes, name: str) -> str:
    from charset_normalizer import from_bytes  # Deferred, as most runs read no list.

    # Paths are not prose, so none of the text is sampled for how messy it looks: the first encoding that fits is taken.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise _not_text(name)
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _not_text(name: str) -> DataError:
    return DataError(
        f"{name} is not a text file. A list has one image a line, in UTF-8, Windows-1252, or UTF-16 with a "
        "byte-order mark; a workbook's name must end in .xlsx"
    )
