"""The lists and tuples that the functions return, which also show in a notebook and become DataFrames."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from typing import Any

from PIL import Image

from resrun.data.images.loader import load_pixels
from resrun.data.images.preprocessing import Preprocessing
from resrun.data.images.rows import RowName
from resrun.data.lists.dataset import Dataset
from resrun.errors import ImageError
from resrun.models.results import Finding, JudgedResult, Result, RowFinding, reason_of
from resrun.optimization.findings import Candidate
from resrun.system.display import MOST_SHOWN, Markup, data_frame, html_table
from resrun.system.text import counted
from resrun.training.history import Epoch

_THUMBNAIL = Preprocessing(80, 80, "pad", mean=(1.0, 1.0, 1.0))
_MOST_PREDICTIONS_SHOWN = 5


class Results(list[Result]):
    """`classify`'s list of results."""

    def __getitem__(self, index: Any) -> Any:
        return Results(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def to_pandas(self) -> Any:
        """A row for each prediction, with the columns of `--format csv`. `image` is the result's place in this list."""
        columns = ["image", "path", "rank", "index", "label", "probability", "error"]
        columns += ["unsure", "reason"] * any(isinstance(result, JudgedResult) for result in self)
        rows = (
            {"image": at, "unsure": False} | vars(result) | prediction
            for at, result in enumerate(self)
            for prediction in [vars(each) | {"rank": rank} for rank, each in enumerate(result.predictions, 1)] or [{}]
        )
        return data_frame(columns, rows, integers=("rank", "index"))

    def _repr_html_(self) -> str:
        def row(at: int, result: Result) -> dict[str, Any]:
            best = (f"{each.label} {each.probability:.1%}" for each in result.predictions[:_MOST_PREDICTIONS_SHOWN])
            shown = {"image": at, "picture": _picture(result.path), "path": result.path, "predictions": "\n".join(best)}
            return shown | {"unsure": reason_of(result), "error": result.error}

        counts = {"unsure": sum(map(bool, map(reason_of, self))), "unreadable": sum(bool(r.error) for r in self)}
        caption = ", ".join([counted(len(self), "image"), *(f"{n:,} {kind}" for kind, n in counts.items() if n)])
        return html_table(caption, [row(*each) for each in enumerate(self[:MOST_SHOWN])], len(self))


class Findings(list[Finding]):
    """`audit`'s list of findings."""

    def __init__(self, findings: Iterable[Finding] = (), images: dict[str, str] | None = None) -> None:
        super().__init__(findings)
        self._images = images or {}  # by name, those that a Python object holds

    @classmethod
    def _of(cls, found: list[Finding], dataset: Dataset) -> "Findings":
        """With plain paths, and with rows if the images are of a Python object."""
        names = [name for each in found for name in (each.path, each.other) if isinstance(name, RowName)]
        own = first.column if isinstance(first := dataset.paths[0], RowName) else None

        def plain(each: Finding) -> Finding:
            path, other = each.path, each.other
            each = replace(each, path=str(path), other=str(other))
            row = path.row if isinstance(path, RowName) and path.column is own else None
            other_row = other.row if isinstance(other, RowName) else None
            return RowFinding(**vars(each), row=row, other_row=other_row) if names else each

        return cls(map(plain, found), {str(name): name for name in names})

    def __reduce__(self) -> tuple[Any, ...]:
        return Findings, (list(self),)  # without the data set

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Findings(found, self._images) if isinstance(index, slice) else found

    def to_pandas(self) -> Any:
        """A row for each finding, with its fields as columns."""
        return data_frame(_names(type(self[0]) if self else RowFinding), map(vars, self), ("row", "other_row"))

    def _repr_html_(self) -> str:
        def row(each: Finding) -> dict[str, Any]:
            picture, other = (_picture(self._images.get(name, name)) for name in (each.path, each.other))
            shown = {name: each[name] for name in _names(Finding)}
            return {"picture": picture} | shown | {"other picture": other}

        kinds = ", ".join(f"{kind} {count:,}" for kind, count in Counter(each.finding for each in self).items())
        return html_table(f"Findings: {kinds or 'none'}", list(map(row, self[:MOST_SHOWN])), len(self))


class History(tuple[Epoch, ...]):
    """A run's tuple of epochs."""

    def to_pandas(self) -> Any:
        """A row for each epoch, with the columns of the history file."""
        has_map = any(epoch.val_map is not None for epoch in self)
        return data_frame([name for name in _names(Epoch) if has_map or name != "val_map"], map(vars, self))

    def _html(self, caption: str) -> str:
        left_out = max(0, len(self) - MOST_SHOWN)
        caption += f" The last {MOST_SHOWN} of {len(self):,} rows:" * bool(left_out)
        return html_table(caption.strip(), list(map(vars, self[left_out:])))

    def _repr_html_(self) -> str:
        return self._html("")


class Candidates(tuple[Candidate, ...]):
    """`optimize`'s tuple of candidates."""

    def _rows(self) -> list[dict[str, Any]]:
        rows = list(map(asdict, self))
        for row in rows:
            row["loss_low"], row["loss_high"] = row.pop("loss_interval")
            row["verdict"] = row.pop("verdict")
        return rows

    def to_pandas(self) -> Any:
        """A row for each candidate. `loss_interval` becomes `loss_low` and `loss_high`."""
        rows = self._rows()
        return data_frame(list(rows[0]) if rows else [], rows)

    def _html(self, caption: str) -> str:
        return html_table(caption, self._rows())

    def _repr_html_(self) -> str:
        return self._html("")


def _names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def _picture(image: str | None) -> Markup | None:
    if not image:
        return None
    try:
        Image.fromarray(load_pixels(image, _THUMBNAIL)).save(file := io.BytesIO(), "JPEG", quality=85)
    except ImageError:
        return None
    data = base64.b64encode(file.getvalue()).decode()
    return Markup(f'<img src="data:image/jpeg;base64,{data}" alt="" width="{_THUMBNAIL.size}">')
