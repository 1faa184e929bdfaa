"""The files of `resrun embed`: a .npy that grows by a row at a time, and a line of text for each row."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from numpy.lib import format as npy

from resrun.engine.plan import FLOAT_BYTES
from resrun.errors import writing
from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.journal import JournaledText
from resrun.models.results import Result
from resrun.system.atomic import remove_drafts, replacing
from resrun.system.signals import uninterrupted
from resrun.system.text import printable


@dataclass(frozen=True)
class Embedding(Result):
    features: bytes = b""  # little-endian float32


class Vectors(Sink[Embedding]):
    """Appends embeddings to a .npy file. Its header counts a row only once that is written, so it always loads."""

    def __init__(self, output: Path, paths: Path, width: int, settings: Mapping[str, object]) -> None:
        self._output, self._width, self._rows = output, width, 0
        self.paths = JournaledText(paths, "", settings, output)

    def recall(self, number: int, result: Result) -> None:
        self._rows += result.error is None

    @contextmanager
    def opened(self) -> Iterator[None]:
        if self._rows:
            self._check_earlier_rows()
        with self.paths.appending() as self._append, writing(self._output):
            if not self._rows:
                remove_drafts(self._output)
                with replacing(self._output) as draft:
                    draft.write_bytes(self._header())
            with self._output.open("rb+") as self._file:
                self._rewrite_header()
                self._file.truncate(self._expected_file_size())
                self._file.seek(0, os.SEEK_END)
                yield
                os.fsync(self._file.fileno())

    def take(self, number: int, result: Embedding) -> None:
        with uninterrupted():
            if result.error is not None:
                self._append(result, "")
                return
            self._file.write(result.features)
            self._file.flush()
            self._append(result, f"{printable(result.path or '')}\n")
            self._rows += 1
            self._rewrite_header()

    def _header(self) -> bytes:
        """The .npy header for the rows so far. NumPy pads it, so its length does not change with their number."""
        header = BytesIO()
        npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)})
        return header.getvalue()

    def _expected_file_size(self) -> int:
        return len(self._header()) + self._rows * self._width * FLOAT_BYTES

    def _rewrite_header(self) -> None:
        self._file.seek(0)
        self._file.write(self._header())
        self._file.flush()
        self._file.seek(0, os.SEEK_END)

    def _check_earlier_rows(self) -> None:
        with self._output.open("rb") as file:
            try:
                npy.read_magic(file)
                shape, fortran_order, dtype = npy.read_array_header_1_0(file)
                is_ours = (shape[1:], fortran_order, dtype.str) == ((self._width,), False, "<f4")
            except ValueError:
                is_ours = False
            if not is_ours or file.seek(0, os.SEEK_END) < self._expected_file_size():
                raise self.paths.refusal(f"it no longer holds the {self._rows:,} rows that were written")
