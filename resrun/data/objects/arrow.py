"""A Hugging Face Dataset's rows, read from its Arrow table. The library's own decoding is never used."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from resrun.data.images.rows import JPEG_START
from resrun.data.images.streams import FileBytes
from resrun.data.objects.rows import SAMPLED_ROWS, ClassLabel, Rows
from resrun.data.objects.values import holds_image, image_in, text_of
from resrun.errors import UsageError
from resrun.system.mapped_files import MappedFiles

UNLABELLED = "<NA>"

_BATCH_ROWS = 1000
_MODES_WE_GIVE = None, "RGB", "RGBA"


class ArrowRows(Rows):
    def __init__(self, name: str, dataset: Any, wanted: str | None, keeps_numbers: bool) -> None:
        """With `keeps_numbers`, a ClassLabel gives its integers, and not its names."""
        if dataset.format["type"] == "custom":
            raise UsageError(
                f"{name} has a transform, and resrun does its own preprocessing. For the stored images, give "
                f"{name}.with_format(None). To keep the transform, give (image, label) pairs"
            )
        self.name, self.titles, self.count = name, dataset.column_names, len(dataset)
        features = [dataset.features[title] for title in self.titles]
        self._batches = [each for each in dataset.data.table.to_batches(_BATCH_ROWS) if len(each)]
        self._starts = np.cumsum([0, *map(len, self._batches)]).tolist()
        # shuffle, select and filter leave the table as it is. Their public readers take longer than decoding an icon.
        indices = dataset._indices  # noqa: SLF001
        self._stored_rows = np.arange(len(dataset)) if indices is None else indices.column(0).to_numpy().astype(int)
        self._mapped = MappedFiles()
        self._pages = [self._mapped.pages_of(*_extents(batch)) for batch in self._batches]
        samples = [self._sample(at, feature) for at, feature in enumerate(features)]
        holding = [at for at, sample in enumerate(samples) if any(map(holds_image, sample))]
        self.image_column = self.find_image_column(holding, wanted)
        self._converters = {
            at: _converter(features[at], keeps_numbers)
            for at, sample in enumerate(samples)
            if None not in map(text_of, sample) and at not in holding
        }
        self.class_labels = {
            at: ClassLabel(tuple(names), holds_lists=hasattr(feature, "feature"))
            for at, feature in enumerate(features)
            if (names := _class_names(feature)) is not None
        }
        self._files: list[Any] = []  # the bytes of each batch's images
        self._sizes = np.zeros(len(dataset), np.int64)
        mode = None if self.image_column is None else getattr(features[self.image_column], "mode", None)
        if mode not in _MODES_WE_GIVE:
            column = self.titles[self.image_column or 0]
            raise UsageError(
                f"{name} converts its images to the mode {mode!r}. For the stored images, give "
                f"{name}.cast_column({column!r}, datasets.Image()). To keep the mode, give (image, label) pairs"
            )

    def _sample(self, column: int, feature: Any) -> list[Any]:
        if type(feature).__name__ == "Image":
            return [{"bytes": None}]
        values = (each.as_py() for batch in self._batches[:1] for each in batch.column(column)[:SAMPLED_ROWS])
        sample = next(([value] for value in values if value is not None), [])
        self._mapped.release(self._pages[0])
        return sample

    def scan(self) -> Iterator[tuple[int, Sequence[Any]]]:
        order = np.argsort(self._stored_rows, kind="stable")
        bounds = np.searchsorted(self._stored_rows[order], self._starts)
        for at, batch in enumerate(self._batches):
            rows = order[bounds[at] : bounds[at + 1]]
            own = self._stored_rows[rows] - self._starts[at]
            columns: list[Any] = [[None] * len(rows)] * len(self.titles)
            for column, convert in self._converters.items() if len(rows) else ():
                columns[column] = list(map(convert, batch.column(column).take(own).to_pylist()))
            if self.image_column is not None:
                columns[self.image_column] = self._scan_images(batch.column(self.image_column), rows, own)
            self._mapped.release(self._pages[at])
            yield from zip(rows.tolist(), zip(*columns, strict=True), strict=True)

    def _scan_images(self, column: Any, rows: np.ndarray, own: np.ndarray) -> list[Any]:
        """For each row, its path if it has no bytes. No image is touched."""
        import pyarrow.compute

        is_struct = column.type.num_fields > 0
        fields = dict(zip((each.name for each in column.type), column.flatten(), strict=True)) if is_struct else {}
        self._files.append(files := fields.get("bytes", column))
        sizes = pyarrow.compute.binary_length(files).take(own).to_pylist()
        paths = fields["path"].take(own).to_pylist() if "path" in fields else [None] * len(own)
        self._sizes[rows] = [size or 0 for size in sizes]
        return [{"bytes": None, "path": path} if size is None else b"" for size, path in zip(sizes, paths, strict=True)]

    def _bytes(self, row: int, most: int | None = None) -> bytes | None:
        at = bisect(self._starts, stored := int(self._stored_rows[row])) - 1
        buffer = self._files[at][stored - self._starts[at]].as_buffer()
        data = None if buffer is None else memoryview(buffer)[:most].tobytes()
        self._mapped.release(self._pages[at])
        return data

    def image(self, row: int) -> Any:
        if (data := self._bytes(row)) is None:
            return image_in(None)
        return FileBytes("", data)

    def copied_bytes(self, row: int) -> int:
        return int(self._sizes[row])

    def may_be_deep(self, row: int) -> bool:
        return self._bytes(row, len(JPEG_START)) != JPEG_START


def _extents(batch: Any) -> list[tuple[int, int]]:
    buffers = (each for column in batch.columns for each in column.buffers() if each is not None)
    return [(each.address, each.address + each.size) for each in buffers]


def _class_names(feature: Any) -> list[str] | None:
    """Those of a ClassLabel, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def _converter(feature: Any, keeps_numbers: bool) -> Callable[[Any], Any]:
    if (names := _class_names(feature)) is None:
        return lambda value: value

    def named(value: Any) -> Any:
        numbers = value if isinstance(value, list) else [value]
        if not all(number is not None and 0 <= number < len(names) for number in numbers):
            return UNLABELLED
        labels = [str(number) if keeps_numbers else names[number] for number in numbers]
        return labels if isinstance(value, list) else labels[0]

    return named
