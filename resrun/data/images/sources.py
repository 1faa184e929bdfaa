"""Every kind of image behind one interface: first the size and cost of the pixels, then the pixels."""

import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageMode, ImagePalette

from resrun.data import files
from resrun.data.images import colour, tiff
from resrun.data.images.containers import file_size, read_at
from resrun.data.images.depth import DeepImage
from resrun.data.images.footprint import decoder_bytes, stored_bytes
from resrun.data.images.formats import TRUNCATED, Format, UnreadableError, check_size, identify
from resrun.data.images.guards import lock_for, under_our_pixel_limit
from resrun.data.images.rows import RowImage
from resrun.data.images.streams import FileBytes, captured, stream_name
from resrun.errors import DataError

ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | NDArray[np.uint8]
)

# Without this flag, opening a FIFO waits for a writer. It has no effect on a regular file.
_DO_NOT_WAIT = 0 if sys.platform == "win32" else os.O_NONBLOCK
_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")


@dataclass(frozen=True)
class Header:
    """What is known before decoding. `decode` returns the pixels and their EXIF orientation."""

    full_size: tuple[int, int]
    size: tuple[int, int]  # smaller than `full_size` for a draft
    pixel_bytes: int  # the decoded image, unless the caller already holds it
    decoder_bytes: int  # needed only while decoding
    is_final: bool  # upright and plain RGB as decoded, so never copied
    decode: Callable[[], tuple[Image.Image | DeepImage, int]]
    explain: Callable[[Exception], str] = lambda error: f"its pixels cannot be read ({error})"
    is_deep: bool = False  # whether it has samples of over 8 bits


def source_name(source: object) -> str:
    """What an error message calls this image."""
    if isinstance(source, str | os.PathLike):
        return str(os.fsdecode(source))  # an error must not keep a row's data set alive
    if isinstance(source, Image.Image):
        return os.fsdecode(getattr(source, "filename", "")) or f"<PIL image {source.width}x{source.height}>"
    if isinstance(source, np.ndarray):
        return f"<array {'x'.join(map(str, source.shape))}>"
    return stream_name(source)


def path_of(source: object) -> str | None:
    """As a plain string, which keeps no data set alive. None for an image in memory."""
    return (
        str(os.fsdecode(source)) if isinstance(source, str | os.PathLike) and not isinstance(source, RowImage) else None
    )


def unpacked_bytes(source: object) -> int:
    """The memory that an image's file takes once it is unpacked from a zip, or copied from its row. Otherwise 0."""
    if isinstance(source, RowImage):
        return source.column.copied_bytes(source.row)
    with suppress(DataError):  # `read_header` reports it
        if isinstance(source, str | os.PathLike) and (found := files.member(os.fsdecode(source))):
            return found.info.file_size * 9 // 8  # a buffer grows by an eighth at a time
    return 0


def read_header(source: object, least_side: int | None, cleanup: ExitStack) -> Header:
    if isinstance(source, RowImage):
        source = source.column.image(source.row)
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return _file_header(cleanup.enter_context(_open_regular_file(path)), path, least_side)
    if isinstance(source, Image.Image):
        with lock_for(source):
            data = _deep_file_of(source)
            return _file_header(io.BytesIO(data), "", least_side) if data else _image_header(source)
    if isinstance(source, np.ndarray):
        return _array_header(source)
    if isinstance(source := captured(source), FileBytes):
        if source.fault:
            raise UnreadableError(source.fault)
        return _file_header(io.BytesIO(source.data), source.name, least_side)
    raise UnreadableError("not an image: give a path, a file's bytes, an open file, a PIL image or a uint8 array")


def _open_regular_file(path: str) -> IO[bytes]:
    try:
        if found := files.member(path):
            return found.unpacked()
        if files.is_zipped(path) and files.is_folder(path):
            raise UnreadableError("a zip or a folder in one, not an image file")
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            os.scandir(path).close()  # a search yields the folders that it cannot list; find out why
            raise UnreadableError("a folder, not an image file")
        if not stat.S_ISREG(mode):
            raise UnreadableError("a pipe, socket or device, not a regular file")
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | _DO_NOT_WAIT))
    except (FileNotFoundError, NotADirectoryError):
        raise UnreadableError("a link whose target is not found" if os.path.islink(path) else "not found") from None
    except OSError as error:
        raise UnreadableError((error.strerror or str(error)).lower()) from None
    except DataError as error:
        raise UnreadableError(str(error)) from None
    except ValueError:
        raise UnreadableError("not a valid path") from None


def _file_header(file: IO[bytes], path: str, least_side: int | None) -> Header:
    form = identify(file, path)
    try:
        if form.name == "TIFF" and (layout := tiff.Layout.of(tiff.read_tags(file), file)):
            return _tiff_header(layout, form, file)
        image = under_our_pixel_limit(lambda: form.read_header(file))
        working = decoder_bytes(image, file_size(file))
    except (UnreadableError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:  # plugins raise nearly every type on malformed files
        raise UnreadableError(form.explain(error, file)) from None
    if isinstance(image.fp, io.BytesIO) and image.fp is not file:  # a copy of the file without its broken metadata
        working += 2 * file_size(file)
    full_size, orientation, is_16_bit_colour = image.size, _orientation(image), _is_16_bit_colour(image)
    if least_side and image.format == "JPEG" and not image.info.get("lossless"):  # libjpeg cannot scale lossless
        image.draft(None, (least_side, least_side))
    pixel_bytes, is_deep = stored_bytes(image.mode, image.size), is_16_bit_colour or image.mode in _DEEP_MODES
    pending = [image]  # emptied on use, so that the decoder's buffers are freed as soon as it is done

    def decode() -> tuple[Image.Image | DeepImage, int]:
        if is_16_bit_colour:
            return _16_bit_colour(pending.pop(), form, file), orientation
        return _as_deep_image_if_over_8_bits(_Loaded(pending.pop())), orientation

    return Header(
        full_size=full_size,
        size=image.size,
        pixel_bytes=pixel_bytes * (2 if is_16_bit_colour else 1),
        decoder_bytes=working + pixel_bytes * is_deep,
        is_final=orientation == 1 and not is_deep and colour.is_plain_rgb(image),
        decode=decode,
        explain=lambda error: form.explain(error, file),
        is_deep=is_deep,
    )


def _tiff_header(layout: tiff.Layout, form: Format, file: IO[bytes]) -> Header:
    orientation = layout.tags.get(ExifTags.Base.Orientation, 1)
    return Header(
        full_size=layout.size,
        size=layout.size,
        pixel_bytes=layout.sample_bytes,
        decoder_bytes=layout.decoder_bytes,
        is_final=False,
        decode=lambda: (layout.decode(file), int(orientation) if orientation in range(1, 9) else 1),
        explain=lambda error: form.explain(error, file),
        is_deep=layout.dtype.itemsize > 1,
    )


def _image_header(image: Image.Image) -> Header:
    check_size(*image.size)

    def decode() -> tuple[Image.Image | DeepImage, int]:
        with lock_for(image):
            if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
                raise UnreadableError("its file was closed before its pixels were loaded")
            pixels = _Loaded(image)
            pixels.readonly = 1  # Pillow then copies before any write
            # The orientation is read only now: loading a TIFF applies it, and drops the tag.
            return _as_deep_image_if_over_8_bits(pixels), _orientation(image)

    file, pixel_bytes = getattr(image, "fp", None), stored_bytes(image.mode, image.size)
    copied = pixel_bytes * (is_deep := image.mode in _DEEP_MODES)
    if file is None or getattr(file, "closed", False):
        is_final = _orientation(image) == 1 and colour.is_plain_rgb(image)
        return Header(image.size, image.size, copied, 0, is_final, decode, is_deep=is_deep)
    working = decoder_bytes(image, file_size(file))
    return Header(image.size, image.size, pixel_bytes + copied, working, False, decode, is_deep=is_deep)


def check_array(array: NDArray[Any]) -> None:
    if array.dtype != np.uint8:
        raise UnreadableError(f"an array must hold uint8 values from 0 to 255, not {array.dtype}")
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (1, 3, 4)):
        raise UnreadableError("an array must be (height, width) or (height, width, channels), with 1, 3 or 4 channels")


def _array_header(array: NDArray[np.uint8]) -> Header:
    check_array(array)
    size = array.shape[1], array.shape[0]
    check_size(*size)
    is_rgb = array.shape[2:] == (3,)
    samples = array[:, :, 0] if array.shape[2:] == (1,) else array
    packed_bytes = 0 if samples.flags.c_contiguous else samples.nbytes
    # Pillow uses packed gray and RGBA where they lie, and copies RGB to pad it.
    pixel_bytes = stored_bytes("RGB", size) if is_rgb else packed_bytes + 8 * max(size)
    return Header(size, size, pixel_bytes, packed_bytes, is_rgb, lambda: (Image.fromarray(samples), 1))


class _Loaded(Image.Image):
    """A PIL image that shares another's decoded pixels, and holds neither its file nor its decoder."""

    def __init__(self, image: Image.Image) -> None:
        super().__init__()
        under_our_pixel_limit(image.load)
        self.im, self._mode, self._size, self.info = image.im, image.im.mode, image.im.size, image.info.copy()
        if self.mode in ("P", "PA"):
            self.palette = image.palette.copy() if image.palette else ImagePalette.ImagePalette()


def _orientation(image: Image.Image) -> int:
    try:
        # Not the PNG plugin's `getexif`, which decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(orientation) if orientation is not None and orientation in range(1, 9) else 1
    except Exception:  # broken metadata never rejects good pixels
        return 1


def _as_deep_image_if_over_8_bits(image: Image.Image) -> Image.Image | DeepImage:
    if image.mode not in _DEEP_MODES:
        return image
    samples = np.empty((image.height, image.width, 1), ImageMode.getmode(image.mode).typestr)
    _copy(image, samples)
    return DeepImage(samples, image.info)


def _copy(image: Image.Image, into: NDArray[Any]) -> None:
    """Copy the pixels into an array, tile by tile. `np.asarray` would hold two more full copies."""
    for left, top, right, bottom in colour.tiles(image.size):
        into[top:bottom, left:right] = np.atleast_3d(np.asarray(colour.cut(image, (left, top, right, bottom))))


def _is_16_bit_colour(image: Any) -> bool:
    """Whether an undecoded PNG or PPM has 16-bit colour. Pillow would keep the top 8 bits: black, for 12-bit data."""
    if image.format not in ("PNG", "PPM") or not image.tile:
        return False
    codec, _, _, args = image.tile[0]
    return args in ("RGB;16B", "RGBA;16B", "LA;16B") or (codec, args) == ("ppm", ("RGB", 2**16 - 1))


def _16_bit_colour(image: Any, form: Format, file: IO[bytes]) -> DeepImage:
    (_, _, start, raw_mode), info, shape = image.tile[0], image.info, (image.height, image.width, -1)
    if image.format == "PPM":
        if len(data := read_at(file, start, 6 * image.width * image.height)) < 6 * image.width * image.height:
            raise UnreadableError(TRUNCATED)
        return DeepImage(np.frombuffer(data, ">u2").reshape(shape))
    # Gray and alpha are four bytes, which RGBA holds. Colour is decoded in each byte order, for each of its bytes.
    raw_modes = ["RGBA"] if raw_mode == "LA;16B" else [raw_mode, raw_mode[:-1] + "L"]
    both = np.empty((image.height, image.width, len(image.mode), len(raw_modes)), np.uint8)
    for index, each in enumerate(raw_modes):
        image = form.read_header(file)
        image.tile = [tile._replace(args=each) for tile in image.tile]
        _copy(_Loaded(image), both[..., index])
    return DeepImage(both.reshape(shape).view(">u2"), info)


def _deep_file_of(image: Any) -> bytes | None:
    """The file's bytes, for an undecoded PIL image whose samples or scale Pillow would lose. Otherwise None."""
    tags = getattr(image, "tag_v2", {})
    tiff.check_bands(tags)
    bits, planar = tags.get(ExifTags.Base.BitsPerSample, (1,)), tags.get(ExifTags.Base.PlanarConfiguration) == 2
    is_odd_tiff = max(bits) > 8 or (planar and len(bits) > 1) or tags.get(ExifTags.Base.ExtraSamples) == (0,)
    is_unread = getattr(image, "tile", None) and image.fp and not getattr(image.fp, "closed", 0) and not image.tell()
    is_deep = is_unread and image.format in ("PNG", "PPM") and (image.mode in _DEEP_MODES or _is_16_bit_colour(image))
    if is_unread and (is_odd_tiff or is_deep):
        return read_at(image.fp, 0)
    if planar and len(bits) > 1 and max(bits) > 8 and not image.use_load_libtiff:
        raise UnreadableError("Pillow garbles an uncompressed 16-bit TIFF in separate planes. Give its path instead")
    return None
