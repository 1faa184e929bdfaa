"""Images' features, kept in a temporary file so that memory does not grow with the images."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.errors import OutputError
from resrun.system.pool import ordered_map

CHUNK_FLOATS = 1 << 19
MOST_THREADS = 8  # each holds a chunk and its results

T = TypeVar("T")


class FeatureFile:
    def __init__(self, folder: Path | None, width: int, threads: int) -> None:
        self._folder, self.width, self.threads, self._rows = folder, width, min(threads, MOST_THREADS), 0
        with self._naming_the_folder():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise OutputError(f"cannot cache features in {folder}: {error.strerror}") from None

    def close(self) -> None:
        with suppress(OSError):  # from writing what nobody will read
            self._file.close()

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: Array) -> None:
        with self._naming_the_folder():
            self._file.seek(4 * self._rows * self.width)
            self._file.write(rows.tobytes())
        self._rows += rows.size // self.width

    def read(self, start: int, count: int) -> Array:
        with self._naming_the_folder():
            self._file.seek(4 * start * self.width)
            return np.frombuffer(self._file.read(4 * count * self.width), np.float32).reshape(count, -1)

    def map(
        self,
        function: Callable[[NDArray[np.intp], Array], T],
        wanted: NDArray[np.bool_] | None = None,
        results: int = 0,
    ) -> Iterator[T]:
        """Yield `function(row numbers, features)` for chunks of the `wanted` rows. `results` is its floats per row.

        Chunks come in order and do not depend on the number of threads, so sums over them are reproducible.
        """
        size = max(1, CHUNK_FLOATS // max(self.width, results))

        def chunks() -> Iterator[tuple[NDArray[np.intp], Array]]:
            for start in range(0, self._rows, size):
                rows = np.arange(start, min(start + size, self._rows))
                if (own := np.ones(len(rows), bool) if wanted is None else wanted[rows]).any():
                    x = self.read(start, len(rows))
                    yield rows[own], x if own.all() else x[own]

        return ordered_map(lambda chunk: function(*chunk), chunks(), self.threads, self.threads)


def feature_file(folder: Path | None, width: int, threads: int) -> AbstractContextManager[FeatureFile]:
    return closing(FeatureFile(folder, width, threads))
