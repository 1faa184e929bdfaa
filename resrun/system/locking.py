"""Keeping two runs off one output."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from resrun.errors import OutputError, writing

log = logging.getLogger("resrun")

_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP  # as on some NFS and Lustre mounts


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
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            log.warning("%s has no file locks, so nothing keeps a second run off this output.", path.parent)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
