"""Working around Pillow's process-wide state from many threads, without disturbing the caller's own use of it."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from PIL import Image, ImageFile

MAX_PIXELS = 200_000_000

T = TypeVar("T")

_thread = threading.local()


class _MatchesQuietThreads(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return getattr(_thread, "quiet", False)


class WarningWhileDecoding(Warning, metaclass=_MatchesQuietThreads):
    """In a filter, this matches every warning of a thread inside `quietly`, and nothing else."""


class _TrueOnOtherThreads:
    """Replaces a caller's `LOAD_TRUNCATED_IMAGES = True`, so that our threads still refuse truncated files."""

    def __init__(self, replaced: bool) -> None:
        self.replaced, self.users = replaced, 0

    def __bool__(self) -> bool:
        return not getattr(_thread, "quiet", False)


@contextmanager
def _refusing_truncated_files() -> Iterator[None]:
    with _locks.truncated:
        flag: Any = ImageFile.LOAD_TRUNCATED_IMAGES
        if flag and not isinstance(flag, _TrueOnOtherThreads):
            flag = ImageFile.LOAD_TRUNCATED_IMAGES = cast(Any, _TrueOnOtherThreads(flag))
        if stands_in := isinstance(flag, _TrueOnOtherThreads):
            flag.users += 1
    try:
        yield
    finally:
        if stands_in:
            with _locks.truncated:
                flag.users -= 1
                if not flag.users and cast(Any, ImageFile.LOAD_TRUNCATED_IMAGES) is flag:
                    ImageFile.LOAD_TRUNCATED_IMAGES = flag.replaced


@contextmanager
def quietly() -> Iterator[None]:
    """On this thread, ignore warnings and `LOAD_TRUNCATED_IMAGES`.

    `warnings.catch_warnings` would race with other threads, and silence them.
    """
    if not warnings.filters or warnings.filters[0][2] is not WarningWhileDecoding:
        warnings.simplefilter("ignore", WarningWhileDecoding)
    was_quiet, _thread.quiet = getattr(_thread, "quiet", False), True
    try:
        if ImageFile.LOAD_TRUNCATED_IMAGES is False:
            yield
        else:
            with _refusing_truncated_files():
                yield
    finally:
        _thread.quiet = was_quiet


class _Locks:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.pixel_limit = threading.RLock()
        self.truncated = threading.Lock()
        self.images = [threading.Lock() for _ in range(61)]  # a prime, so that aligned addresses spread evenly


_locks = _Locks()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_locks.renew)  # the thread that held one does not exist in the child


def lock_for(image: object) -> threading.Lock:
    """The lock for a PIL image or open file. Pillow decodes lazily, so two threads must not read one at once."""
    return _locks.images[id(image) % len(_locks.images)]


def under_our_pixel_limit(step: Callable[[], T]) -> T:
    """Run `step`. If Pillow's pixel limit refuses the image, retry with that limit set to MAX_PIXELS meanwhile."""
    try:
        return step()
    except Image.DecompressionBombError:
        pass
    with _locks.pixel_limit:
        callers_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its setting
        try:
            return step()
        finally:
            Image.MAX_IMAGE_PIXELS = callers_limit
