"""Files from the Hugging Face hub. One that is in the cache costs no network call.

huggingface_hub is slow to import, and a local model never needs it, so each function imports its own part.
"""

import errno
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from resrun.errors import ModelError

log = logging.getLogger("resrun")

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)
_WORTH_PROGRESS = 1 << 20  # bytes; configs are far smaller


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None


def remedy(cached: Path) -> str:
    """What to do about a damaged file. The cache holds links, and removing only the link would change nothing."""
    return f"Delete {cached.resolve()} and run again to download a new copy"


def fetch_any(repo: str, filenames: Sequence[str], *, progress: bool = True) -> Path | None:
    """One of these files that is in the cache, or else the first that the repository has."""
    cached_first = sorted(filenames, key=lambda filename: not cached(repo, filename))
    paths = (fetch(repo, filename, progress=progress) for filename in cached_first)
    return next(filter(None, paths), None)


def fetch(repo: str, filename: str, *, progress: bool = True, optional: bool = False) -> Path | None:
    """The file's place in the cache, or None if the repository has no such file.

    That an `optional` file is absent is remembered too, so it is not asked for again.
    A ModelError gives the cause, and leaves naming the model to the caller.
    """
    if path := cached(repo, filename):
        return path
    if optional and cached(repo, filename, ".no_exist"):
        return None
    try:
        return _download(repo, filename, progress)
    except Exception as error:  # the client lets its transports' errors through, and they share no base
        raise ModelError(_explain(error)) from error


def cached(repo: str, filename: str, kind: str = "snapshots") -> Path | None:
    """By the cache's documented layout. The client's own look-up takes a tenth of a second to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    with suppress(OSError, ValueError):  # the download meets it again, and explains it
        revision = (folder / "refs/main").read_text() if (folder / "refs/main").exists() else "main"
        if (path := folder / kind / revision / filename).is_file():
            return path
    return None


def _download(repo: str, filename: str, progress: bool) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from tqdm import tqdm

    size = 0
    with suppress(RemoteEntryNotFoundError):  # the download meets it again, and records it in the cache
        # With no network this fails at once, where the download would retry for over 20 seconds.
        size = get_hf_file_metadata(hf_hub_url(repo, filename)).size or 0
    if size >= _WORTH_PROGRESS:
        log.info("Downloading %s (%.0f MB). Later runs use the cached copy.", repo, size / 1e6)

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            shown = progress and size >= _WORTH_PROGRESS
            options.update(disable=None if shown else True, leave=False)  # None: shown only on a terminal
            super().__init__(*args, **options)

    bar: Any = Bar
    try:
        return Path(hf_hub_download(repo, filename, tqdm_class=bar))
    except RemoteEntryNotFoundError:
        return None


def _explain(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN to your access token"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "there is no such local path or Hugging Face model. For a private model, set HF_TOKEN"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it for one run, or give a local model"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hugging Face hub answered with HTTP status {error.response.status_code}"
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return (
            f"it cannot be stored in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HOME (or HF_HUB_CACHE, if you use it) to a writable folder with free space"
        )
    return (
        f"it is not downloaded yet, and downloading it from {constants.ENDPOINT} failed: "
        f"{str(error).rstrip('.') or type(error).__name__}. Check the network, or give a local model"
    )
