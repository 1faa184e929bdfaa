"""A file of text for each image, which a later run can carry on wherever this one is killed.

The text alone cannot say how far a run came: an image may have many lines or none, and names are escaped. So a journal
lies beside it until the run ends: a line of settings, then an entry for each image, added after that image's text.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from resrun.data import files
from resrun.errors import DataError, UsageError, writing
from resrun.jobs.sinks.fingerprint import changes
from resrun.models.results import JudgedResult, Prediction, Result, reason_of
from resrun.system.atomic import remove_drafts, replacing
from resrun.system.outputs import OutputFile
from resrun.system.text import printable
from resrun.version import __version__

_ENTRY = struct.Struct("<IIIIif")
_FAILED, _NO_CLASS = -1, -2
_LONGEST_SETTINGS = 1 << 16


class _Entry(NamedTuple):
    name: int  # a checksum of the image's path,
    stamp: int  # one of its size and time,
    text: int  # and one of its text
    length: int
    best: int  # the likeliest class
    probability: float  # with a minus sign if the image is unknown, or below its thresholds


def journal_of(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.resume")


def journaled(output: Path, overwrite: bool, resume: bool) -> OutputFile:
    return OutputFile(output, overwrite, resume, (journal_of(output), output))


def can_keep_journal(output: Path) -> bool:
    """Whether the output is a regular or new file, in a folder where its resume journal can be written."""
    return (output.is_file() or not output.exists()) and os.access(journal_of(output).parent, os.W_OK)


def claim(output: OutputFile) -> AbstractContextManager[bool]:
    """Lock the output against other runs. The context yields whether an interrupted run is being resumed."""
    return output.claimed(Path(f"{journal_of(output.path)}.lock"))


class JournaledText:
    """A text output with a journal that lets it be resumed, provided that `settings` are unchanged."""

    def __init__(self, path: Path, header: str, settings: Mapping[str, Any], output: Path | None = None) -> None:
        self._path, self._header, self._output = path, header.encode(), output or path
        self._journal = journal_of(self._output)
        self._settings = settings
        self._text_kept = self._journal_kept = 0  # the bytes that `earlier` found sound

    def earlier(self, images: Iterable[str], classes: Sequence[str]) -> Iterator[Result]:
        """Yield the results that the interrupted run wrote. Raises UsageError if settings, inputs or text differ.

        The journal holds no reasons, so `Ranking.judged` must settle each one.
        """
        images = iter(images)
        with self._journal.open("rb") as journal, self._path.open("rb") as text:
            self._check_settings(journal.readline(_LONGEST_SETTINGS))
            if text.read(len(self._header)) != self._header:
                if text.tell() >= len(self._header) and any(_entries(journal)):
                    raise self.refusal(f"{self._path} has been edited, at its first line")
                return
            for number, entry in enumerate(_entries(journal), 1):
                written = text.read(entry.length)
                if len(written) < entry.length:  # after a power cut, either file may be the one that is behind
                    return
                if zlib.crc32(written) != entry.text:
                    raise self.refusal(f"{self._path} has been edited, at the result of image {number:,}")
                path = self._checked_image(next(images, None), number, entry)
                self._text_kept, self._journal_kept = text.tell(), journal.tell()
                best = (Prediction(entry.best, classes[entry.best], abs(entry.probability)),) if entry.best >= 0 else ()
                error = "failed before the run was interrupted" if entry.best == _FAILED else None
                yield JudgedResult(path, best, error, "unknown" if math.copysign(1, entry.probability) < 0 else None)

    def refusal(self, cause: str) -> UsageError:
        return UsageError(f"cannot resume {self._output}: {cause}. To start anew, give --overwrite and not --resume")

    def _check_settings(self, line: bytes) -> None:
        try:
            before = dict(json.loads(line))
        except (ValueError, TypeError):
            raise self.refusal(f"{self._journal.name} is damaged") from None
        if changed := changes(before, self._settings):
            raise self.refusal(changed)

    def _checked_image(self, path: str | None, number: int, entry: _Entry) -> str:
        if path is None:
            raise self.refusal(f"it has results for more images than the {number - 1:,} that are given now")
        name, stamp = _file_checksums(path)
        if name != entry.name:
            raise self.refusal(f"the inputs have changed: image {number:,} was not {printable(path)}")
        if stamp != entry.stamp:
            raise self.refusal(f"{printable(path)} has changed since it was read")
        return path

    @contextmanager
    def appending(self) -> Iterator[Callable[[Result, str], None]]:
        """Yield a function that appends an image's text and journal entry. A clean exit deletes the journal."""
        with writing(self._path), ExitStack() as opened:
            if not self._journal_kept:
                remove_drafts(self._journal)
                with replacing(self._journal) as draft:
                    first = {"resrun's version": __version__, **self._settings}
                    self._journal_kept = draft.write_bytes(json.dumps(first).encode() + b"\n")
            journal = opened.enter_context(self._journal.open("ab"))
            journal.truncate(self._journal_kept)
            text = opened.enter_context(self._path.open("ab"))
            text.truncate(self._text_kept)
            _put(text, b"" if self._text_kept else self._header)

            def append(result: Result, lines: str) -> None:
                data, best, probability = lines.encode(), _NO_CLASS if result.error is None else _FAILED, 0.0
                if result.predictions:
                    best, probability = result.predictions[0].index, result.predictions[0].probability
                    probability *= 1 if reason_of(result) in (None, "low-probability") else -1
                _put(text, data)
                entry = _ENTRY.pack(*_file_checksums(result.path or ""), zlib.crc32(data), len(data), best, probability)
                _put(journal, entry + _checksum(entry))

            yield append
            os.fsync(text.fileno())
        self._journal.unlink(missing_ok=True)


def _entries(journal: IO[bytes]) -> Iterator[_Entry]:
    """The journal's entries, up to the first that is incomplete or fails its checksum."""
    while len(data := journal.read(_ENTRY.size)) == _ENTRY.size and journal.read(4) == _checksum(data):
        yield _Entry(*_ENTRY.unpack(data))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _file_checksums(path: str) -> tuple[int, int]:
    try:
        stamp = zlib.crc32(b"%d %d" % files.stamp(path))
    except (OSError, ValueError, DataError):
        stamp = 0
    return zlib.crc32(path.encode("utf-8", "surrogatepass")), stamp


def _put(file: IO[bytes], data: bytes) -> None:
    file.write(data)
    file.flush()
