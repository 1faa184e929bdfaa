"""Writing a file so that readers see the old one or the whole new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty file beside `path`, which takes its place if the block ends well."""
    path = Path(os.path.realpath(path))  # write through a symbolic link, as open() does
    draft = path.with_name(f".resrun-{secrets.token_hex(6)}.part")
    draft.touch(exist_ok=False)
    try:
        mode = (path if path.is_file() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # some writers swap in a private temporary file of their own
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
