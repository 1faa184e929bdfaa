"""Any image source -> the upright RGB picture that a viewer shows, decoded inside a memory reservation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeAlias, TypeVar

from PIL import Image

from resrun.data.images.colour import to_rgb
from resrun.data.images.depth import DeepImage, Extent
from resrun.data.images.footprint import BLOCK_BYTES, FIXED_BYTES, stored_bytes
from resrun.data.images.formats import TOO_MANY_PIXELS, PastPixelLimit, UnreadableError
from resrun.data.images.guards import quietly
from resrun.data.images.sources import Header, ImageSource, read_header, source_name, unpacked_bytes
from resrun.errors import BudgetError, ImageError

# Given a number of bytes, holds them while it is entered. It may block, or raise BudgetError.
Reserve: TypeAlias = Callable[[int], AbstractContextManager[object]]

T = TypeVar("T")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SMALL_FILE_BYTES = 1 << 20
_OUT_OF_MEMORY = "there is not enough memory to decode it"


class ImageTooLargeError(ImageError):
    """An image that may be valid, but does not fit in the available memory."""


class TooManyPixelsError(ImageError):
    """An image over the pixel limit, which applies whatever the memory budget is."""


@contextmanager
def open_picture(
    source: ImageSource,
    *,
    least_side: int | None = None,
    white_level: float | None = None,
    reserve: Reserve | None = None,
    working_bytes: Callable[[tuple[int, int]], int] = lambda size: 0,
) -> Iterator[Image.Image]:
    """Yield the picture, and free it on leaving. Raises ImageError.

    A JPEG file is decoded at 1/2, 1/4 or 1/8 of its size if that leaves both sides at least `least_side` long.
    `working_bytes` says what the block itself will allocate for a picture of a given size, to be reserved as well.
    """
    name = source_name(source)
    with _header_with_memory_reserved(source, least_side, reserve, working_bytes) as header:
        picture = _run_or_raise_image_error(name, lambda: _upright_rgb(header, white_level), header.explain)
        try:
            yield picture
        except MemoryError:
            raise ImageTooLargeError(name, _OUT_OF_MEMORY) from None
        finally:
            picture.close()


def white_level_evidence(source: ImageSource, reserve: Reserve | None = None) -> Extent | None:
    """The sample range of a 16-bit or float image. None for an 8-bit one, which is not decoded. Raises ImageError."""

    def measure() -> Extent | None:
        return image.evidence() if header.is_deep and isinstance(image := header.decode()[0], DeepImage) else None

    with _header_with_memory_reserved(source, None, reserve, lambda size: 0) as header:
        return _run_or_raise_image_error(source_name(source), measure, header.explain)


@contextmanager
def _header_with_memory_reserved(
    source: ImageSource,
    least_side: int | None,
    reserve: Reserve | None,
    working_bytes: Callable[[tuple[int, int]], int],
) -> Iterator[Header]:
    name, unpacked = source_name(source), unpacked_bytes(source)

    def header_in(scope: ExitStack) -> Header:
        return _run_or_raise_image_error(name, lambda: read_header(source, least_side, scope), str)

    def needs(header: Header) -> tuple[int, str]:
        return unpacked + _peak_bytes(header, working_bytes), "decoding its {}x{} pixels".format(*header.full_size)

    def hold(scope: ExitStack, size: int, work: str) -> None:
        try:
            scope.enter_context(reserve(size) if reserve else nullcontext())
        except BudgetError as error:
            raise ImageTooLargeError(name, f"{work} takes {size / 1e6:,.0f} MB: {error}") from error

    with ExitStack() as cleanup:
        if reserve and unpacked > _SMALL_FILE_BYTES:
            # It is unpacked twice, as threads that held one reservation while they waited for another could deadlock.
            with ExitStack() as trial:
                hold(trial, unpacked, "unpacking it")
                needed = needs(header_in(trial))
            hold(cleanup, *needed)
            header = header_in(cleanup)
        else:
            header = header_in(cleanup)
            try:
                hold(cleanup, *needs(header))
            except ImageTooLargeError:
                del header  # the traceback would keep its copy of the file alive
                raise
        yield header


def _upright_rgb(header: Header, white_level: float | None) -> Image.Image:
    # One name is rebound throughout, so that no more than two copies exist at once.
    image, orientation = header.decode()
    if isinstance(image, DeepImage):
        image = image.in_8_bits(white_level)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    image = to_rgb(image)
    image.info = {}  # or the orientation could be applied twice
    return image


def _peak_bytes(header: Header, working_bytes: Callable[[tuple[int, int]], int]) -> int:
    rgb = stored_bytes("RGB", header.size)
    decoding = header.pixel_bytes + header.decoder_bytes
    # A caller's image costs nothing itself, but is not freed either: it may be copied twice.
    two_copies = (header.pixel_bytes or rgb) + rgb
    converting = 0 if header.is_final else two_copies + min(decoding, BLOCK_BYTES)
    # The allocator may keep freed memory resident, so the caller's working memory is added on top.
    return FIXED_BYTES + max(decoding, converting) + max(working_bytes(header.size), working_bytes(header.size[::-1]))


def _run_or_raise_image_error(name: str, step: Callable[[], T], explain: Callable[[Exception], str]) -> T:
    failure: ImageError
    try:
        with quietly():
            return step()
    except UnreadableError as error:
        failure = (TooManyPixelsError if isinstance(error, PastPixelLimit) else ImageError)(name, str(error))
    except Image.DecompressionBombError:
        failure = TooManyPixelsError(name, TOO_MANY_PIXELS)
    except MemoryError:
        failure = ImageTooLargeError(name, _OUT_OF_MEMORY)
    except Exception as error:  # decoders raise nearly every type on malformed files
        failure = ImageError(name, explain(error))
    # Raised out here so that it does not hold the first error, whose traceback holds a half-decoded image.
    try:
        raise failure
    finally:
        del failure  # its traceback holds this frame, and that cycle would keep the source until a collection
