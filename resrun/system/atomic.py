"""Writing a file so that readers see the old one or the whole new one."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file, which atomically replaces `path` if the block succeeds."""
    path = Path(os.path.realpath(path))  # write through a symbolic link, as open() does
    # A folder, since some writers make temporary files of their own beside the one that they are given.
    folder = Path(tempfile.mkdtemp(prefix=_draft_prefix(path), dir=path.parent))
    draft = folder / "draft"
    try:
        draft.touch()
        mode = (path if path.is_file() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_drafts(path: Path) -> None:
    """Delete the temporary files of killed writers of `path`. The caller must know that no writer is alive."""
    path = Path(os.path.realpath(path))
    for folder in path.parent.glob(f"{_draft_prefix(path)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _draft_prefix(path: Path) -> str:
    return f".resrun-{zlib.crc32(os.fsencode(path.name)):08x}-"
