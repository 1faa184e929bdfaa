"""How a picture becomes a network's input. These settings travel with the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from resrun.data.images import pixel_kernels
from resrun.data.images.pixel_kernels import Pixels
from resrun.errors import UsageError
from resrun.system.pool import in_parts

FITS = ("crop", "squash", "pad", "squash-crop", "border")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
MAX_SIZE = 4096
LUMA = 0.299, 0.587, 0.114  # ITU-R 601, as in Pillow


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are torchvision's.

    `crop` scales the shorter side to `resize` and keeps the central `size` x `size`. `squash` scales
    each side to `size`. `pad` scales the longer side to `size` and fills the rest with the mean colour.
    `squash-crop` and `border`, as in timm, squash or pad to `resize`, and keep the central `size` x `size`.
    `mean` and `std` have a value for each of the network's input channels. With one, pictures are made grey.
    """

    size: int = 224
    resize: int = 256
    fit: str = "crop"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False  # the order that the network takes. `mean` and `std` are always red first
    white_level: float | None = None  # the sample that is white, in 16-bit and float images that state none

    def __post_init__(self) -> None:
        if type(self.size) is not int or not 1 <= self.size <= MAX_SIZE:
            raise UsageError(f"the image size must be an integer from 1 to {MAX_SIZE}, not {self.size!r}")
        if type(self.resize) is not int or not self.size <= self.resize <= 4 * self.size:
            raise UsageError(f"resize must be 1 to 4 times the image size ({self.size}), not {self.resize!r}")
        if self.fit not in FITS:
            raise UsageError(f"fit must be one of {', '.join(FITS)}, not {self.fit!r}")
        if self.interpolation not in INTERPOLATIONS:
            raise UsageError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}")
        numbers = (*self.mean, *self.std)
        if not (len(self.mean) == len(self.std) > 0 and all(map(math.isfinite, numbers)) and min(self.std) > 0):
            raise UsageError(
                f"mean and std must be a finite number per channel, with std above 0: {self.mean}, {self.std}"
            )
        if self.white_level is not None and not 0 < self.white_level < math.inf:
            raise UsageError(f"the white level must be a number above 0, not {self.white_level!r}")
        if type(self.bgr) is not bool or (self.bgr and len(self.mean) != 3):
            raise UsageError(f"bgr is true or false, and only for networks of 3 channels; this has {len(self.mean)}")

    @classmethod
    def for_channels(cls, channels: int) -> "Preprocessing":
        return cls() if channels == 3 else cls(mean=(0.449,) * channels, std=(0.226,) * channels)  # ImageNet's grey

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one input image: (C, H, W)."""
        return len(self.mean), self.size, self.size

    @property
    def scaled_side(self) -> int:
        """The length that `fit` resizes a side of the image to, before any crop."""
        return self.size if self.fit in ("squash", "pad") else self.resize

    @property
    def mean_colour(self) -> tuple[int, ...]:
        return tuple(round(255 * channel) for channel in (self.mean * 3)[:3])

    def adjusted(self, size: int | None = None, fit: str | None = None) -> "Preprocessing":
        """These settings with a user's size and fit applied. A new size keeps the crop ratio."""
        size = self.size if size is None else size
        resize = size * self.resize // self.size if isinstance(size, int) else 0
        return replace(self, size=size, resize=resize, fit=self.fit if fit is None else fit)

    @property
    def widest(self) -> float:
        """The largest absolute value that a normalised pixel can have."""
        return max(max(mean, 1 - mean) / std for mean, std in zip(self.mean, self.std, strict=True))

    def normalize(self, pixels: Sequence[Pixels] | Pixels, threads: int = 1) -> NDArray[np.float32]:
        """N images of (H, W, 3) bytes -> normalised (N, C, H, W), as a view of channels-last memory."""
        self.require_pictures()
        height, width = pixels[0].shape[:2] if len(pixels) else (self.size, self.size)
        x = np.empty((len(pixels), height, width, len(self.mean)), np.float32).transpose(0, 3, 1, 2)
        in_parts(lambda images: self.normalize_into(x[images], pixels[images]), len(pixels), threads)
        return x

    def normalize_into(self, x: NDArray[np.float32], pixels: Sequence[Pixels] | Pixels) -> None:
        """As `normalize`, into `x`. It is fastest if each image's memory is dense, with channels first or last."""
        self.require_pictures()
        scalings = self._scalings
        for image, given in zip(x, pixels, strict=True):
            if pixel_kernels.can_normalize(given, image):
                pixel_kernels.normalize(given, image, scalings)
                continue
            for plane, (channel, scale, shift) in zip(image, scalings, strict=True):
                values = given[..., channel] if len(scalings) == 3 else given @ np.array(LUMA, np.float32)
                plane[...] = values * np.float32(scale) - np.float32(shift)

    def require_pictures(self) -> None:
        if (channels := len(self.mean)) not in (1, 3):
            raise UsageError(f"this network takes {channels} channels, and pictures give 3, or 1 as grey")

    @property
    def _scalings(self) -> list[tuple[int, float, float]]:
        """For each of the network's channels: the picture's channel, what multiplies it, and what is then taken off."""
        scalings = [(k, 1 / (255 * std), self.mean[k] / std) for k, std in enumerate(self.std)]
        return scalings[::-1] if self.bgr else scalings
