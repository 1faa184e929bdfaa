"""The range and the channel order of the pixels that a file takes, so that they are normalised only once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from resrun.data.images.preprocessing import Preprocessing
from resrun.models.formats.onnx.prologue import ChannelMap, Prologue, Vector


class PixelRange(NamedTuple):
    """An input normalisation as --mean and --std give it: one number for all channels, or three in RGB order."""

    words: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False

    def __str__(self) -> str:
        mean, std = (",".join(map("{:g}".format, numbers)) for numbers in (self.mean, self.std))
        return f"{self.words}{', blue first' * self.bgr} ({'--bgr ' * self.bgr}--mean {mean} --std {std})"

    def applied_to(self, preprocessing: Preprocessing) -> Preprocessing:
        mean, std = (numbers * (len(preprocessing.mean) // len(numbers)) for numbers in (self.mean, self.std))
        return replace(preprocessing, mean=mean, std=std, bgr=self.bgr)

    def vectors(self, channels: int) -> tuple[Vector, Vector]:
        """The mean and the deviation, in the order of the input's channels."""
        order = slice(None, None, -1 if self.bgr else 1)
        return np.resize(self.mean[order], channels), np.resize(self.std[order], channels)


class AmbiguousPixelRange(Exception):
    """The input normalisation that the file expects is ambiguous."""

    def __init__(self, cause: str, choices: Sequence[PixelRange] = ()) -> None:
        listed = "; or ".join(map(str, choices))
        super().__init__(f"{cause}. Give the options for what it takes: {listed}" if choices else cause)


UNIT = PixelRange("pixels from 0 to 1", (0.0,), (1.0,))
BYTES = PixelRange("pixels from 0 to 255", (0.0,), (1 / 255,))
SIGNED = PixelRange("pixels from -1 to 1", (0.5,), (0.5,))
SIGNED_BYTES = PixelRange("pixels from -128 to 127", (128 / 255,), (1 / 255,))
IMAGENET = PixelRange("pixels normalised as for ImageNet", Preprocessing.mean, Preprocessing.std)
CAFFE = PixelRange("pixels from 0 to 255 less ImageNet's mean", (0.48502, 0.45796, 0.4076), (1 / 255,), bgr=True)

_GREY = Preprocessing.for_channels(1)
_GREY_IMAGENET = IMAGENET._replace(mean=_GREY.mean, std=_GREY.std)
# With its BatchNorm folded in, a stem for normalised images has filters of norm 0.6 or more. Bytes are 58 times larger.
_LEAST_STEM_NORM = 0.03
_WIDEST_NORMALISED = 20  # a bound beyond it is for pixels that reach 255
_MEAN_TOLERANCE, _STD_TOLERANCE = 0.012, 0.025  # constants are often rounded, as in (104, 117, 123) or 0.017


def usual_ranges(channels: int) -> list[PixelRange]:
    return [UNIT, BYTES, SIGNED, *([IMAGENET, CAFFE] if channels == 3 else [_GREY_IMAGENET])]


def implied_range(prologue: Prologue, channels: int, stated: PixelRange | None) -> PixelRange | None:
    """The input range that the graph's first ops imply, or None if they imply none. Prefers `stated` if it fits."""
    usual = usual_ranges(channels)
    if maps := [each for each in prologue.maps if not each.is_identity]:
        if stated and all(_is_plausible_input(stated, each) for each in maps):
            return stated
        fitting = [_plausible_inputs(each, usual) for each in maps]
        choices = [choice for choice in usual if all(choice in each for each in fitting)]
        gain, offset = (", ".join(map("{:.3g}".format, numbers)) for numbers in maps[0][:2])
        cause = f"it multiplies its input by ({gain}) and adds ({offset}), which does not show what that input is"
    elif prologue.reduces:
        choices, cause = [], "it rescales each image by that image's own statistics, which does not show what it takes"
    elif prologue.bounds:
        low, high = prologue.bounds
        choices = [choice for choice in usual if _spans_range(choice, low, high, channels)]
        if not choices and high < _WIDEST_NORMALISED:
            return None
        cause = f"it holds its input between {low:.3g} and {high:.3g}, which does not show what that input is"
    elif prologue.stem_norm and prologue.stem_norm < _LEAST_STEM_NORM:
        choices, cause = [], "its first convolution has weights as small as those for pixels that reach 255"
    else:
        return None
    if stated and (not choices or (len(choices) > 1 and any(is_same(stated, each, channels) for each in choices))):
        return stated
    if len(choices) != 1 or choices == [CAFFE]:  # Caffe's channel order is ambiguous
        raise AmbiguousPixelRange(cause, choices if len(choices) > 1 else usual)
    return choices[0]


def integer_range(prologue: Prologue, is_signed: bool, channels: int) -> PixelRange:
    """The normalisation for an integer input: raw pixels, unless it is ImageNet's normalisation, quantized."""
    plain, (mean, std) = SIGNED_BYTES if is_signed else BYTES, IMAGENET.vectors(3)
    for each in prologue.maps if channels == 3 else ():
        lowest = each.offset - 128 * is_signed * each.gain
        if np.allclose([lowest, lowest + 255 * each.gain], [[min(-mean / std)], [max((1 - mean) / std)]], atol=0.03):
            mean, std = mean + each.offset * std, each.gain * std
            return PixelRange(f"{IMAGENET.words}, then quantized", tuple(mean.tolist()), tuple(std.tolist()))
    return plain


def takes_blue_first(prologue: Prologue, pixels: PixelRange, channels: int) -> bool | None:
    """Whether the input is BGR, going by ImageNet's mean, which is highest for red. None if that is ambiguous."""
    if channels != 3:
        return False
    is_open = False
    for each in prologue.maps:
        mean, std = _combined_mean_std(pixels._replace(bgr=False), each)
        for bgr in (False, True) if pixels.mean != IMAGENET.mean and not each.is_identity else ():
            if np.allclose(mean, IMAGENET._replace(bgr=bgr).vectors(3)[0], atol=2 * _MEAN_TOLERANCE):
                return bgr
        # Networks that only subtract a mean from bytes are mostly Caffe's, and photos are seldom bluer than red.
        is_open |= each.swaps or bool(_is_near(std, 1 / 255) and mean[0] < mean[2] - _MEAN_TOLERANCE)
    return None if is_open else False


def is_same(one: PixelRange, other: PixelRange, channels: int) -> bool:
    """Whether two normalisations have nearly the same mean and std, in either channel order."""
    return _matches(*one._replace(bgr=False).vectors(channels), other)


def _combined_mean_std(pixels: PixelRange, affine: ChannelMap) -> tuple[Vector, Vector]:
    """The one mean and std, for pixels from 0 to 1, that equal `pixels` followed by the graph's `affine`."""
    mean, std = pixels.vectors(len(affine.gain))
    with np.errstate(all="ignore"):
        std = std / affine.gain
        mean = mean - affine.offset * std
    return np.where(std < 0, 1 - mean, mean), np.abs(std)  # an inverted image counts as the image


def _is_near(std: Vector, other: Vector | float) -> bool:
    return bool(np.allclose(std, other, _STD_TOLERANCE, 0))


def _matches(mean: Vector, std: Vector, pixels: PixelRange) -> bool:
    """Whether this mean and std are those of `pixels`, in RGB or BGR order."""
    orders = (pixels._replace(bgr=bgr).vectors(len(mean)) for bgr in (False, True))
    return any(np.allclose(mean, own, 0, _MEAN_TOLERANCE) and _is_near(std, spread) for own, spread in orders)


def _becomes_usual(pixels: PixelRange, affine: ChannelMap) -> bool:
    """Whether `affine` turns `pixels` into a different one of the usual ranges."""
    channels, statistics = len(affine.gain), _combined_mean_std(pixels, affine)
    return any(_matches(*statistics, each) and not is_same(pixels, each, channels) for each in usual_ranges(channels))


def _becomes_typical(pixels: PixelRange, affine: ChannelMap) -> bool:
    """Whether `affine` standardises `pixels` with a mean and std that are typical of photos."""
    mean, std = _combined_mean_std(pixels, affine)
    return bool(0.3 < mean.mean() < 0.65 and 0.17 < std.mean() < 0.34)


def _becomes_possible(pixels: PixelRange, affine: ChannelMap) -> bool:
    """Whether `affine` only centres `pixels`, or uses statistics that images can have: var <= mean * (1 - mean)."""
    mean, std = _combined_mean_std(pixels, affine)
    is_centred = any(_is_near(std, each) for each in (1, 0.5, 1 / 255)) and (np.abs(mean - 0.5) < 0.3).all()
    return bool((is_centred and pixels in (UNIT, BYTES)) or ((std > 0.02) & (std**2 < 1.05 * mean * (1 - mean))).all())


def _is_plausible_input(pixels: PixelRange, affine: ChannelMap) -> bool:
    """Whether the graph's own normalisation, `affine`, makes sense on inputs normalised as `pixels`."""
    return _becomes_usual(pixels, affine) or (affine.is_measured and _becomes_possible(pixels, affine))


def _plausible_inputs(affine: ChannelMap, usual: list[PixelRange]) -> list[PixelRange]:
    """The input ranges that suit `affine`, by the strictest test that any of them passes.

    A data set's own mean and std imply raw pixels. A BatchNorm's statistics may be of any input range.
    """
    tests = [(_becomes_usual, usual), (_becomes_possible, [UNIT, BYTES])]
    if affine.is_measured:  # dull pictures with ImageNet's normalisation look like photos from -1 to 1
        tests[1:] = [(_becomes_typical, [each for each in usual if each != SIGNED]), (_becomes_possible, usual)]
    passing = ([each for each in choices if test(each, affine)] for test, choices in tests)
    return next(filter(None, passing), [])


def _spans_range(pixels: PixelRange, low: float, high: float, channels: int) -> bool:
    """Whether calibrating on such pixels gives these bounds, which a symmetric quantizer widens to -high."""
    mean, std = pixels.vectors(channels)
    least, most = min(-mean / std), max((1 - mean) / std)
    return bool(0.8 < high / most < 1.1 and min(abs(low - least), abs(low + high)) < 0.2 * most)
