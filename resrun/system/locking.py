"""Keeping two runs off one output."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from resrun.errors import OutputError, writing


class TakenError(OutputError):
    """Another run holds the lock."""


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file, which the system releases however the process ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise TakenError(refusal) from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
