"""Calling the kernels that resize and normalise. They give the bytes of Pillow and NumPy, only faster.

Until the process has loaded them, and for what they do not cover, callers use Pillow and NumPy.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from resrun.kernels import layouts
from resrun.kernels.arguments import NormalizeArgs, ResizeArgs, ResizeAxis

Pixels = NDArray[np.uint8]

_RADII = {"bilinear": 1, "bicubic": 2}
_MOST_LANES = 16
# Each of a resize's two passes rounds, so their order matters. Before version 13 Pillow takes the horizontal one first,
# except that some releases do not for a picture over 100 times as tall as it is wide.
_PILLOW_CHOOSES_ORDER, _TALLEST = int(PIL.__version__.partition(".")[0]) >= 13, 100

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)  # which releases the GIL
_RESIZE_WORDS, _NORMALIZE_WORDS = struct.Struct("2q" + "q2d5q" * 2 + "3q"), struct.Struct("4q" + "q2d" * 3)
_allocator: Any = Image.core  # type: ignore[attr-defined]
_kernels: dict[type, Callable[[bytes, int, int], None]] = {}


class _ArrowArray(ctypes.Structure):
    """The start of the struct in Arrow's C data interface."""


_ArrowArray._fields_ = (
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
)
_in_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def use(addresses: Mapping[Any, int]) -> None:
    """From now on, call the kernels at these addresses."""
    _kernels.update({arguments: _Kernel(address) for arguments, address in addresses.items()})


def are_loaded() -> bool:
    return bool(_kernels)


def band_bytes(width: int) -> int:
    """What `resize` needs beyond Pillow's own filters and half-scaled picture, for a picture this wide."""
    return 4 * _MOST_LANES * (width + 3 * _MOST_LANES)


def can_resize(picture: Image.Image, interpolation: str) -> bool:
    """Pillow exports only pixels that it allocated itself, as one block, and does not say if it padded the rows."""
    width, height = picture.size
    return (
        are_loaded()
        and interpolation in _RADII
        and picture.mode == "RGB"
        and height <= _TALLEST * width
        and 0 < 4 * width * height <= _allocator.get_block_size()
        and _allocator.get_alignment() == 1
        and not picture.im.readonly
    )


def resize(
    picture: Image.Image,
    size: tuple[int, int],
    interpolation: str,
    box: Sequence[float],
    kept: Sequence[int],
    mirrored: bool,
) -> Pixels:
    """The part `kept` of `picture.resize(size, interpolation, box)`, for a picture that `can_resize` accepts."""
    (width, height), radius = picture.size, _RADII[interpolation]
    across = _axis(width, box[0], box[2], size[0], kept[0], kept[2], radius)
    down = _axis(height, box[1], box[3], size[1], kept[1], kept[3], radius)
    down_first = _PILLOW_CHOOSES_ORDER and height - size[1] > max(0, 2 * (width - size[0]))
    _, capsule = picture.__arrow_c_array__()  # it keeps the pixels alive
    samples = _in_capsule(capsule, b"arrow_array")[0].children[0][0]
    if (samples.length, samples.offset) != (4 * width * height, 0):
        raise AssertionError(f"Pillow exported {samples.length} bytes for {width}x{height} pixels")
    pixels = np.empty((down.kept, across.kept, 3), np.uint8)
    a = ResizeArgs(samples.buffers[1], _address(pixels), across, down, radius, down_first, mirrored)
    words = sum(part if isinstance(part, int) else 2 * part.length for part in layouts.resize(a, _MOST_LANES))
    scratch = np.empty(words, np.float32)
    _kernels[ResizeArgs](_RESIZE_WORDS.pack(*a[:2], *across, *down, *a[4:]), 0, _address(scratch))
    return pixels


def _axis(side: int, begin: float, end: float, scaled: int, first: int, last: int, radius: int) -> ResizeAxis:
    if not (0 <= begin < end <= side and 0 <= first < last <= scaled):  # the kernel checks no bounds
        raise ValueError(f"cannot resize {begin} to {end} of {side} pixels, and keep {first} to {last} of {scaled}")
    step = (end - begin) / scaled
    taps = math.ceil(2 * radius * max(step, 1)) + 3  # with room for the kernel's rounding of the box to float32
    read = min(side, math.ceil((last - first) * step) + taps)
    return ResizeAxis(side, begin, end, scaled, first, last - first, taps, read)


def can_normalize(pixels: NDArray[Any], image: NDArray[Any]) -> bool:
    return (
        are_loaded()
        and pixels.dtype == np.uint8
        and image.dtype == np.float32
        and image.shape == (3, *pixels.shape[:2])
        and pixels.shape[2:] == (3,)
        and pixels.flags.c_contiguous
        and (image.flags.c_contiguous or image.transpose(1, 2, 0).flags.c_contiguous)
    )


def normalize(pixels: Pixels, image: NDArray[np.float32], scalings: Sequence[tuple[int, float, float]]) -> None:
    """For arrays that `can_normalize` accepts. `scalings` holds the fields of a `Scaling` for each channel."""
    fields = _address(pixels), _address(image), pixels.size // 3, not image.flags.c_contiguous
    _kernels[NormalizeArgs](_NORMALIZE_WORDS.pack(*fields, *scalings[0], *scalings[1], *scalings[2]), 0, 0)


def _address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)
