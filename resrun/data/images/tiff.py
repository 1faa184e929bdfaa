"""TIFFs whose samples Pillow garbles, truncates or refuses: those in separate planes, and those of over 8 bits.

Pillow still decompresses them. Each plane's strips or tiles are handed to it as an 8-bit gray TIFF of their bytes.
"""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from resrun.data.images.containers import file_size, read_at
from resrun.data.images.depth import DeepImage
from resrun.data.images.formats import CAMERA_RAW, TRUNCATED, UnreadableError, check_size
from resrun.system.counting import ceil_div

if TYPE_CHECKING:  # imported where it is used, to spare runs that meet no TIFF
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

Tags = Mapping[int, Any]
Tag = ExifTags.Base

# By PhotometricInterpretation: gray either way up, RGB, palette, CMYK, YCbCr and CIELab.
_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_PALETTE, _YCBCR = 3, 6
# These compress bytes, whatever they mean: none, LZW, Deflate (under two numbers), PackBits, LZMA and Zstandard.
_BYTE_CODECS = 1, 5, 8, 32946, 32773, 34925, 50000
_PREDICTED_CODECS = 5, 8, 32946, 34925, 50000
_JPEG = 7
_KINDS = {1: "u", 2: "i", 3: "f"}  # by SampleFormat
_UNSPECIFIED, _PREMULTIPLIED = 0, 1  # in ExtraSamples
_HORIZONTAL, _FLOATING_POINT = 2, 3  # predictors


def read_tags(file: IO[bytes]) -> "ImageFileDirectory_v2":
    """The TIFF tags of the first page."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    head = read_at(file, 0, 16)
    # Pillow knows BigTIFF by its little-endian signature alone.
    tags = ImageFileDirectory_v2(b"II+\0" + head[4:] if b"+" in head[2:4] else head[:8], prefix=head[:2])
    if tags.next >= file_size(file):
        raise UnreadableError(TRUNCATED)  # the directory of tags usually comes last
    file.seek(tags.next)
    tags.load(file)
    if Tag.DNGVersion in tags:
        raise UnreadableError(CAMERA_RAW)
    return tags


def check_bands(tags: Tags) -> None:
    """Refuse more bands than gray or colour plus alpha. One more after RGB or CMYK passes, as it may be padding."""
    bands, colours = tags.get(Tag.SamplesPerPixel, 1), _COLOURS.get(tags.get(Tag.PhotometricInterpretation, 1))
    is_alpha = tags.get(Tag.ExtraSamples, (_UNSPECIFIED,))[:1] != (_UNSPECIFIED,)
    if colours and bands > colours + (is_alpha or colours > 1):
        raise _too_many_bands(bands)


def _too_many_bands(bands: int) -> UnreadableError:
    return UnreadableError(
        f"it has {bands} bands, and they are not just gray or colour with an optional alpha. "
        "Save one band as a gray image, or three as an RGB one"
    )


@dataclass(frozen=True)
class Layout:
    """How the first page's samples lie in its file. A strip counts as a tile of the full width."""

    tags: Tags
    dtype: np.dtype[Any]
    size: tuple[int, int]
    tile: tuple[int, int]
    planes: int
    per_plane: int  # samples in each of its pixels
    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, tags: "ImageFileDirectory_v2", file: IO[bytes]) -> "Layout | None":
        """The layout of a TIFF that this module must decode, or None for one that Pillow reads correctly."""
        check_bands(tags)
        bands, (bits, *others) = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))
        planes = bands if tags.get(Tag.PlanarConfiguration) == 2 else 1
        kind, compression = _KINDS.get(tags.get(Tag.SampleFormat, (1,))[0]), tags.get(Tag.Compression, 1)
        has_unspecified = bands > 3 and tags.get(Tag.ExtraSamples) == (_UNSPECIFIED,)
        if not (
            (bits > 8 or planes > 1 or has_unspecified)
            and bits in (8, 16, 32, 64)
            and set(others[: bands - 1]) <= {bits}
            and kind
            and tags.get(Tag.PhotometricInterpretation, 1) in _COLOURS.keys() - {_PALETTE, _YCBCR}
            and (compression in _BYTE_CODECS or (compression == _JPEG and bits == 8 and planes > 1))
        ):
            if has_unspecified:
                raise _too_many_bands(bands)
            return None
        check_size(*(size := (tags[Tag.ImageWidth], tags[Tag.ImageLength])))
        if Tag.TileWidth in tags:
            check_size(*(tile := (tags[Tag.TileWidth], tags[Tag.TileLength])))
        else:
            tile = size[0], min(tags.get(Tag.RowsPerStrip) or size[1], size[1])
        starts = tags.get(Tag.TileOffsets) or tags[Tag.StripOffsets]
        lengths = tags.get(Tag.TileByteCounts) or tags.get(Tag.StripByteCounts)
        dtype = np.dtype(f"{'<' if tags.prefix == b'II' else '>'}{kind}{bits // 8}")
        if compression == 1:  # whose lengths some writers leave out, or get wrong
            across, down = ceil_div(size[0], tile[0]), ceil_div(size[1], tile[1])
            row = tile[0] * dtype.itemsize * bands // planes
            last = tile[1] if Tag.TileWidth in tags else size[1] - (down - 1) * tile[1]
            lengths = [row * (last if (k + 1) % (across * down) == 0 else tile[1]) for k in range(len(starts))]
        layout = cls(tags, dtype, size, tile, planes, bands // planes, tuple(starts), tuple(lengths or ()))
        if not len(starts) == len(layout.lengths) == planes * layout.tiles_in_plane:
            raise ValueError("its strips or tiles do not cover it")
        if max(map(sum, zip(starts, layout.lengths, strict=True))) > file_size(file):
            raise UnreadableError(TRUNCATED)
        return layout

    @property
    def tiles_in_plane(self) -> int:
        return ceil_div(self.size[0], self.tile[0]) * ceil_div(self.size[1], self.tile[1])

    @property
    def _row_bytes(self) -> int:
        """The bytes in one row of one tile."""
        return self.tile[0] * self.per_plane * self.dtype.itemsize

    @property
    def _shape(self) -> tuple[int, int, int]:
        """The shape of the decompressed bytes: (planes, rows, bytes in a row padded to whole tiles)."""
        return self.planes, self.size[1], ceil_div(self.size[0], self.tile[0]) * self._row_bytes

    @property
    def sample_bytes(self) -> int:
        return self._shape[0] * self._shape[1] * self._shape[2]

    @property
    def decoder_bytes(self) -> int:
        """Working memory: one plane's compressed bytes, and the current tile, compressed or decompressed."""
        plane = max(sum(self.lengths[self._tiles_of(plane)]) for plane in range(self.planes))
        return plane + max(*self.lengths, self.tile[1] * self._row_bytes) + 4 * self._shape[2] + 8 * self.size[1]

    def _tiles_of(self, plane: int) -> slice:
        return slice(plane * self.tiles_in_plane, (plane + 1) * self.tiles_in_plane)

    def decode(self, file: IO[bytes]) -> Image.Image | DeepImage:
        from PIL.TiffImagePlugin import OPEN_INFO

        tags, samples = self.tags, self._samples(file)
        photometric, extra = tags.get(Tag.PhotometricInterpretation, 1), tags.get(Tag.ExtraSamples, ())
        if extra == (_UNSPECIFIED,) and samples.shape[2] > _COLOURS[photometric]:
            if samples[..., -1].min() != samples[..., -1].max():
                raise _too_many_bands(samples.shape[2])
            samples, extra = samples[..., :-1], ()
        if samples.shape[2] < _COLOURS[photometric]:
            raise ValueError("it has too few samples for its colours")
        if samples.itemsize > 1 and photometric <= 2:
            said = {"white_is_zero": photometric == 0, "premultiplied": extra == (_PREMULTIPLIED,)}
            said |= {"max_sample": _max_sample(tags), "icc_profile": tags.get(Tag.InterColorProfile)}
            return DeepImage(samples, said)
        # Inks and CIELab fill their type's range, so they need no white level.
        key = b"II", photometric, tags.get(Tag.SampleFormat, (1,))[:1], 1, (8,) * samples.shape[2], extra
        if key not in OPEN_INFO:
            raise ValueError("unknown pixel mode")
        mode, raw_mode = OPEN_INFO[key]
        image = Image.new(mode, self.size)
        for y, row in enumerate(samples):
            high_bytes = (row >> 8 * (samples.itemsize - 1)).astype(np.uint8).tobytes()
            image.paste(Image.frombytes(mode, (self.size[0], 1), high_bytes, "raw", raw_mode), (0, y))
        image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
        return image

    def _samples(self, file: IO[bytes]) -> NDArray[Any]:
        """The decompressed samples, as (H, W, bands)."""
        from PIL.TiffImagePlugin import TiffImageFile

        data, dtype = np.zeros(self._shape, np.uint8), self.dtype
        predictor = self.tags.get(Tag.Predictor, 1) if self.tags.get(Tag.Compression) in _PREDICTED_CODECS else 1
        for index, plane in enumerate(data):
            image: Any = TiffImageFile(self._plane_as_gray_tiff(file, index))
            # Pillow then decodes into the array, and does not count its bytes as pixels against its limit.
            image.im = Image.frombuffer("L", image.size, plane, "raw", "L", 0, 1).im
            image.load()
            del image
            for row in plane.reshape(len(plane), -1, self._row_bytes) if predictor != 1 else ():
                self._undo(predictor, row)
        samples = data.view(dtype).reshape(self.planes, self.size[1], -1, self.per_plane)[:, :, : self.size[0]]
        return samples[0] if self.planes == 1 else np.moveaxis(samples[..., 0], 0, 2)

    def _undo(self, predictor: int, row: NDArray[np.uint8]) -> None:
        """Undo a TIFF predictor in place, for one image row. A predictor stores differences from the left pixel."""
        size, order = self.dtype.itemsize, self.dtype.str[0]
        if predictor not in (_HORIZONTAL, _FLOATING_POINT):
            raise ValueError(f"unknown predictor {predictor}")
        units = row.view(f"{order}u{size if predictor == _HORIZONTAL else 1}").reshape(len(row), -1, self.per_plane)
        units[...] = units.cumsum(1, units.dtype.newbyteorder("="))
        if predictor == _FLOATING_POINT:  # which puts all the samples' first bytes first, most significant first
            significant = row.reshape(len(row), size, -1)[:, :: -1 if order == "<" else 1]
            row[...] = significant.transpose(0, 2, 1).reshape(row.shape)

    def _plane_as_gray_tiff(self, file: IO[bytes], plane: int) -> io.BytesIO:
        tags, starts, lengths = self.tags, self.starts[self._tiles_of(plane)], self.lengths[self._tiles_of(plane)]
        offsets = tuple(accumulate(lengths[:-1], initial=8))
        entries: dict[int, Any] = {Tag.ImageWidth: (self._shape[2],), Tag.ImageLength: (self.size[1],)}
        entries |= {Tag.BitsPerSample: (8,), Tag.PhotometricInterpretation: (1,)}
        entries |= {tag: (tags[tag],) for tag in (Tag.Compression, Tag.FillOrder) if tag in tags}
        if Tag.TileWidth in tags:
            entries |= {Tag.TileWidth: (self._row_bytes,), Tag.TileLength: (self.tile[1],)}
            entries |= {Tag.TileOffsets: offsets, Tag.TileByteCounts: lengths}
        else:
            entries |= {Tag.RowsPerStrip: (self.tile[1],), Tag.StripOffsets: offsets, Tag.StripByteCounts: lengths}
        if Tag.JPEGTables in tags:
            entries[Tag.JPEGTables] = tags[Tag.JPEGTables]
        gray, directory = io.BytesIO(), struct.pack("<H", len(entries))
        gray.write(bytes(8))
        for start, length in zip(starts, lengths, strict=True):
            gray.write(read_at(file, start, length))
        for tag, values in sorted(entries.items()):
            kind, data = (7, values) if isinstance(values, bytes) else (4, struct.pack(f"<{len(values)}I", *values))
            directory += struct.pack("<HHI", tag, kind, len(values))  # 7 is UNDEFINED, and 4 is LONG
            directory += data.ljust(4, b"\0") if len(data) <= 4 else struct.pack("<I", gray.tell())
            gray.write(data)
        head = b"II*\0" + struct.pack("<I", gray.tell())
        gray.write(directory + bytes(4))
        gray.seek(0)
        gray.write(head)
        gray.seek(0)
        return gray


def _max_sample(tags: Tags) -> float | None:
    values = tags.get(Tag.MaxSampleValue) or tags.get(Tag.SMaxSampleValue)
    return float(np.max(values)) if isinstance(values, tuple | int | float) else None
