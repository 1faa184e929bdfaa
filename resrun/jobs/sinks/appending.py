"""`--append`: adding to an output only the images that it lacks.

The output itself says which images it has. A record beside it holds the settings, and a checksum of the text that they
made. Text that no record vouches for, as after a run without `--append`, is checked by classifying some of it again.
"""

import heapq
import json
import logging
import os
import sqlite3
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from resrun.data import files
from resrun.errors import UsageError, writing
from resrun.jobs.sinks.delivery import Sink
from resrun.jobs.sinks.fingerprint import changes
from resrun.jobs.sinks.formats import Formatter
from resrun.jobs.sinks.journal import journal_of
from resrun.jobs.sinks.written import Written, as_written, read_written
from resrun.models.results import Prediction, Result
from resrun.runtime.answers import Ranking
from resrun.system.atomic import remove_drafts, replacing
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

RECORD_VERSION = 1
CHECKED_IMAGES = 16
SAME_PROBABILITY = 1e-4  # float32 rounds differently on another CPU
_PIECE_BYTES = 1 << 20

Classifying = Callable[[Iterable[str]], Iterator[Result]]


class _Prefix(NamedTuple):
    """The start of a text: its length and its checksum."""

    length: int = 0
    checksum: int = 0

    def followed_by(self, text: bytes) -> "_Prefix":
        return _Prefix(self.length + len(text), zlib.crc32(text, self.checksum))


def record_of(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.append")


@contextmanager
def appending_to(
    output: Path, formatter: Formatter, settings: Mapping[str, Any], ranking: Ranking, classifying: Classifying
) -> Iterator["AppendedRows"]:
    """Read and check the output, whose lock the caller holds, and yield the sink that adds to it."""
    # With no name, SQLite keeps its tables in a temporary file, so memory does not grow with the images.
    with closing(sqlite3.connect("", check_same_thread=False)) as index:
        rows = AppendedRows(formatter, output, settings, ranking, index)
        with writing(output):
            rows.read(classifying)
        yield rows


class AppendedRows(Sink[Result]):
    def __init__(
        self,
        formatter: Formatter,
        output: Path,
        settings: Mapping[str, Any],
        ranking: Ranking,
        index: sqlite3.Connection,
    ) -> None:
        self._formatter, self._output, self._settings, self._ranking = formatter, output, settings, ranking
        self._header, self._record = formatter.header_text().encode(), record_of(output)
        self._folder = os.path.relpath(os.getcwd(), self._record.parent)  # that relative paths start from
        self._kept = _Prefix()  # the text that is whole
        self._has_results = False
        self._has_retried = False  # whether an image has an error as well as a later result
        self._index, self._real = index, lru_cache(1024)(os.path.realpath)
        index.execute("CREATE TABLE images (path PRIMARY KEY, is_done) WITHOUT ROWID")

    def read(self, classifying: Classifying) -> None:
        """Learn which images the output has. Raises UsageError unless this run's results belong with them."""
        if not self._output.exists():
            return
        record, last = self._vouching_record(), None
        with self._output.open("rb") as file:
            start = file.read(len(self._header))
        if start != self._header:
            if start.endswith(b"\r") or start.startswith(BOM_UTF8):
                cause = "another program has saved it, with Windows line ends or a byte-order mark"
                raise self._refusal(cause, "Restore the file that resrun wrote")
            if not self._header.startswith(start):
                raise self._refusal(f"its first line is not {self._header.decode().strip()}, as this run's would be")
            return
        self._kept, relative = self._kept.followed_by(start), None
        for written in self._written():
            if last:
                self._keep(last)
            last, relative = written, relative if os.path.isabs(written.path) else written.path
        if last and self._is_whole(last, record.get("length", 0)):
            self._keep(last)
        if relative and record.get("folder", self._folder) != self._folder:
            folder = os.path.normpath(self._record.parent / record["folder"])
            if files.is_file(os.path.join(folder, relative)) or not files.is_file(relative):
                raise self._refusal(f"its paths are relative to {folder}", "Run from that folder")
            record = {}  # the output has been moved, and its images have not
        if self._has_results and record and (changed := changes(record["settings"], self._settings)):
            raise self._refusal(changed)
        if self._has_results and not record:
            self._check_results(classifying)

    def lacks(self, path: str) -> bool:
        return not self._is_done(self._formatter.written_path(path))

    def earlier(self) -> Iterator[Result]:
        """The output's results, without the images that failed."""
        length = len(self._header)
        for written in self._written() if self._kept.length else ():
            length += len(written.text)
            if written.predictions and length <= self._kept.length:
                yield self._judged(written)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with writing(self._output):
            remove_drafts(self._output)
            remove_drafts(self._record)
            journal_of(self._output).unlink(missing_ok=True)  # --resume would cut off what is added now
            with self._output.open("ab") as self._file:
                if self._file.tell() < self._kept.length:  # the last row has no line end
                    self._file.write(b"\n")
                self._file.truncate(self._kept.length)
                self._write(b"" if self._kept.length else self._header)
                self._vouch_for(self._kept)
                yield
                os.fsync(self._file.fileno())
            if self._has_retried:
                self._drop_retried_errors()
            self._vouch_for(self._kept, is_growing=False)

    def take(self, number: int, result: Result) -> None:
        path, is_done = self._formatter.written_path(result.path or ""), result.error is None
        if self._is_done(path) in (True, is_done):  # it was named twice, or has failed again
            return
        self._write(self._formatter.text(number, result).encode())
        is_first = is_done and not self._has_results
        self._note(path, is_done)
        if is_first:
            self._vouch_for(self._kept)

    def _refusal(self, cause: str, advice: str = "Use the model and options that made it") -> UsageError:
        return UsageError(printable(f"cannot append to {self._output}: {cause}. {advice}, or give another --output"))

    def _written(self) -> Iterator[Written]:
        with self._output.open("rb") as file:
            file.seek(len(self._header))
            count = 0
            try:
                for count, written in enumerate(read_written(file, self._formatter), 1):  # noqa: B007
                    yield written
            except ValueError:
                cause = f"after {counted(count, 'image')}, it is not {self._formatter.name} as resrun writes it"
                raise self._refusal(cause, "Undo any edits") from None

    def _key(self, written_path: str) -> bytes:
        """The same for each way to name an image's folder."""
        folder, name = os.path.split(written_path.replace("\0", "\\x00"))
        return os.path.join(self._real(folder), name).encode("utf-8", "surrogatepass")

    def _is_done(self, written_path: str) -> bool | None:
        """False for an image that has failed, and None for one that the output does not name."""
        row = self._index.execute("SELECT is_done FROM images WHERE path = ?", [self._key(written_path)]).fetchone()
        return row and bool(row[0])

    def _note(self, written_path: str, is_done: bool) -> None:
        before = self._is_done(written_path)
        self._has_results |= is_done
        self._has_retried |= before is not None and before != is_done
        self._index.execute("REPLACE INTO images VALUES (?, ?)", [self._key(written_path), is_done or bool(before)])

    def _keep(self, written: Written) -> None:
        self._kept = self._kept.followed_by(written.text)
        self._note(written.path, bool(written.predictions))

    def _is_whole(self, last: Written, vouched_length: int) -> bool:
        """Whether the last image has all its rows. If a kill may have come between them, it is classified again."""
        if self._formatter.name != "csv" or not last.predictions or self._kept.length < vouched_length:
            return True
        if self._ranking.uses_thresholds:
            return not files.is_file(last.path)
        return len(last.predictions) >= min(self._ranking.topk or 1, len(self._ranking.network.classes))

    def _write(self, text: bytes) -> None:
        self._file.write(text)
        self._file.flush()
        self._kept = self._kept.followed_by(text)

    def _drop_retried_errors(self) -> None:
        kept = _Prefix().followed_by(self._header)
        with replacing(self._output) as draft, draft.open("wb") as file:
            file.write(self._header)
            for written in self._written():
                if written.predictions or not self._is_done(written.path):
                    file.write(written.text)
                    kept = kept.followed_by(written.text)
            self._vouch_for(self._kept, kept)  # a kill may leave either text
        self._kept = kept

    def _vouch_for(self, *texts: _Prefix, is_growing: bool = True) -> None:
        """Record that these settings made a text that starts as one of these. Without results, any model's could."""
        record = {"version": RECORD_VERSION, "settings": self._settings, "folder": self._folder}
        record |= {"texts": texts if self._has_results else (), "is_growing": is_growing}
        with replacing(self._record) as draft:
            draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")

    def _vouching_record(self) -> dict[str, Any]:
        """The record, with the `length` that it vouches for. Empty if it is missing, or is of another text."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._record.read_bytes())
            for length, checksum in record["texts"] if record["version"] == RECORD_VERSION else ():
                may_follow = record["is_growing"] or length == self._output.stat().st_size
                if may_follow and self._prefix(length) == (length, checksum):
                    return {"settings": dict(record["settings"]), "folder": str(record["folder"]), "length": length}
        return {}

    def _prefix(self, length: int) -> _Prefix:
        prefix = _Prefix()
        with self._output.open("rb") as file:
            while piece := file.read(min(_PIECE_BYTES, length - prefix.length)):
                prefix = prefix.followed_by(piece)
        return prefix

    def _judged(self, written: Written) -> Result:
        """The result as this run would give it, if its model gave these probabilities."""
        classes = self._ranking.network.classes
        named = tuple(Prediction(p.index, classes[p.index % len(classes)], p.probability) for p in written.predictions)
        may_be_unknown = self._ranking.rejects_unknown and written.reason in (None, "unknown")  # 0.1.0 gave no reasons
        return self._ranking.judged(Result(written.path, named), bool(written.unsure) and may_be_unknown)

    def _check_results(self, classifying: Classifying) -> None:
        """Refuse unless every result fits this run's classes and limits, and the least sure ones come out again."""
        has_unknown = False

        def checked() -> Iterator[Written]:
            nonlocal has_unknown
            for written in (each for each in self._written() if each.predictions):
                if not _are_alike(written, as_written(self._judged(written), self._formatter)):
                    raise self._refusal(f"its result for {written.path} has other classes, or other rules for unsure")
                has_unknown = has_unknown or written.reason == "unknown"
                if self._is_done(written.path) and files.is_file(written.path):
                    yield written

        # Two models differ most where they are least sure.
        sample = heapq.nsmallest(CHECKED_IMAGES, checked(), key=lambda each: each.predictions[0].probability)
        unproven = "it was made or changed without --append"
        if self._ranking.rejects_unknown and not has_unknown:
            raise self._refusal(f"{unproven}, and nothing in it shows --reject-unknown", "Delete it to start anew")
        compared = 0
        for written, result in zip(sample, classifying([each.path for each in sample]), strict=True):
            compared += result.error is None
            if result.error is None and not _are_alike(written, as_written(result, self._formatter)):
                raise self._refusal(
                    f"this run gives another result for {written.path}, so the model, an option or that image differs"
                )
        if compared:
            log.info("%s fits this model, going by %s classified again.", self._output, counted(compared, "image"))
        else:
            cause = f"{unproven}, and none of its images can be read to check that this model made it"
            raise self._refusal(cause, "Run from the folder that its paths start from")


def _are_alike(old: Written, new: Written) -> bool:
    """`old` has no reason if 0.1.0 wrote it."""
    ranked = [[(each.index, each.label) for each in written.predictions] for written in (old, new)]
    pairs = zip(old.predictions, new.predictions, strict=False)
    are_close = all(abs(one.probability - other.probability) <= SAME_PROBABILITY for one, other in pairs)
    return ranked[0] == ranked[1] and are_close and old.unsure == new.unsure and old.reason in (None, new.reason)
