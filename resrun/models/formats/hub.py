"""Files from the Hugging Face hub. One that is in the cache costs no network call.

huggingface_hub is slow to import, and a local model never needs it, so each function imports its own part.
"""

import errno
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from resrun.errors import ModelError

log = logging.getLogger("resrun")

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)
# So that the weights behind a name cannot change. Each was downloaded at this commit, and run.
COMMITS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnest14d.gluon_in1k": "b4997ec7e30ee4b3ecfb21d2282ef477d73fc19c",
    "timm/regnety_002.pycls_in1k": "3c4d5882de76610654d238ecd8f265519505aa51",
    "timm/regnety_032.ra_in1k": "8159ad6dd3b3581844c63840b917557214da7295",
    "timm/convnext_tiny.in12k_ft_in1k": "aa096f03029c7f0ec052013f64c819b34f8ad790",
    "timm/convnext_atto.d2_in1k": "435c0a8d02d5b872e90c8cde36887465982cb399",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
}
_WORTH_PROGRESS = 1 << 20  # bytes; configs are far smaller


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None


def remedy(cached: Path) -> str:
    """What to do about a damaged file. The cache holds links, and removing only the link would change nothing."""
    return f"Delete {cached.resolve()} and run again to download a new copy"


def fetch_any(repo: str, filenames: Sequence[str], *, progress: bool = True) -> Path | None:
    """The path of one of `filenames`: a cached one if there is any, or else the first that the repository has."""
    cached_first = sorted(filenames, key=lambda filename: not cached(repo, filename))
    paths = (fetch(repo, filename, progress=progress) for filename in cached_first)
    return next(filter(None, paths), None)


def fetch(repo: str, filename: str, *, progress: bool = True, optional: bool = False) -> Path | None:
    """The file's place in the cache, or None if the repository has no such file.

    That an `optional` file is absent is remembered too, so it is not asked for again.
    A ModelError gives the cause, and leaves naming the model to the caller.
    """
    known = _look_up(repo, filename, commit := COMMITS.get(repo))
    if not (isinstance(known, str) or (known and optional)):
        try:
            return _download(repo, filename, commit, progress)
        except Exception as error:  # the client lets its transports' errors through, and they share no base
            known = _look_up(repo, filename, None)
            if not (isinstance(known, str) or (known and optional)):
                raise ModelError(_explain(error)) from error
            log.info("Commit %.7s of %s cannot be downloaded, so the cached %s is used.", commit, repo, filename)
    return Path(known) if isinstance(known, str) else None


def cached(repo: str, filename: str) -> bool:
    return any(isinstance(_look_up(repo, filename, commit), str) for commit in (COMMITS.get(repo), None))


def _look_up(repo: str, filename: str, commit: str | None) -> object:
    """A path as text, None if the cache knows nothing, or a marker that the repository has no such file."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, RuntimeError):  # the download meets it again, and explains it
        return try_to_load_from_cache(repo, filename, revision=commit)
    return None


def _download(repo: str, filename: str, commit: str | None, progress: bool) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from tqdm import tqdm

    size = 0
    with suppress(RemoteEntryNotFoundError):  # the download meets it again, and records it in the cache
        # With no network this fails at once, where the download would retry for over 20 seconds.
        size = get_hf_file_metadata(hf_hub_url(repo, filename, revision=commit)).size or 0
    if size >= _WORTH_PROGRESS:
        log.info("Downloading %s (%.0f MB). Later runs use the cached copy.", repo, size / 1e6)

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            shown = progress and size >= _WORTH_PROGRESS and sys.stderr is not None
            options.update(disable=None if shown else True, leave=False)  # None: shown only on a terminal
            super().__init__(*args, **options)

    bar: Any = Bar
    try:
        return Path(hf_hub_download(repo, filename, revision=commit, tqdm_class=bar))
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
    if isinstance(error, RuntimeError) and constants.HF_HUB_CACHE.startswith("~"):
        return "it cannot be stored, as this user has no home directory. Set HF_HOME to a writable folder"
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return (
            f"it cannot be stored in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HOME (or HF_HUB_CACHE, if you use it) to a writable folder with free space"
        )
    return (
        f"it is not downloaded yet, and downloading it from {constants.ENDPOINT} failed: "
        f"{str(error).rstrip('.') or type(error).__name__}. Check the network, or give a local model"
    )
