"""A classifier's preprocessing, from its graph, its metadata and its configs together."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT, INT8
from resrun.graph.ops import Conv
from resrun.models.formats.onnx.file import OnnxFile
from resrun.models.formats.onnx.pixel_range import (
    BYTES,
    IMAGENET,
    AmbiguousPixelRange,
    PixelRange,
    implied_range,
    integer_range,
    is_same,
    takes_blue_first,
    usual_ranges,
)
from resrun.models.formats.onnx.prologue import Prologue
from resrun.models.formats.onnx.stated import Stated
from resrun.models.input_statistics import InputStatistics, implied_normalisation, input_statistics
from resrun.models.overrides import Overrides

log = logging.getLogger("resrun")


def preprocessing_of(
    file: OnnxFile,
    shape: tuple[int, int],
    stated: Stated,
    prologue: Callable[[], Prologue],
    stem: Callable[[], InputStatistics | None],
    overrides: Overrides,
) -> Preprocessing:
    """The preprocessing for (channels, size), before the user's options. May raise AmbiguousPixelRange."""
    channels, size = shape
    usual = Preprocessing.for_channels(channels)
    own = replace(stated.geometry or usual, mean=usual.mean, std=usual.std, bgr=False).adjusted(size)
    pixels = None
    if overrides.mean and overrides.std:
        own = replace(own, bgr=channels == 3 and bool(stated.bgr or (stated.pixels and stated.pixels.bgr)))
    elif pixels := _pixels(file, channels, stated, prologue(), overrides.bgr):
        own = pixels.applied_to(own)
        log.info("%s takes %s, going by its graph%s.", file.path, pixels, stated.source and f" and {stated.source}")
    elif (seen := stem()) and (shown := _implied_by_norm(seen, own, overrides.bgr and channels == 3)):
        own, pixels = shown[1], PixelRange(shown[0], shown[1].mean, shown[1].std, shown[1].bgr)
        log.info("%s takes %s, going by its first BatchNorm.", file.path, pixels)
    if stated.geometry:
        how = own.interpolation, own.resize, own.fit, own.size
        log.info("%s follows %s, where no option is given: %s to %d, %s %d.", file.path, stated.source, *how)
    elif pixels:
        sizes = overrides.resize or own.resize, own.size
        log.info("%s states no resizing, so it gets torchvision's: bilinear to %d, crop %d.", file.path, *sizes)
    else:
        overrides.log_assumed(str(file.path), own)
    return own


def stem_statistics(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> InputStatistics | None:
    """The input statistics that the first BatchNorm implies, if the exporter kept it after a plain convolution."""
    conv, *rest = graph.nodes
    is_plain = isinstance(conv.op, Conv) and conv.op.groups == 1 and rest and rest[0].inputs.get("x") == conv.output
    return input_statistics(graph, weights) if is_plain else None


def _implied_by_norm(seen: InputStatistics, usual: Preprocessing, bgr: bool) -> tuple[str, Preprocessing] | None:
    try:
        return implied_normalisation(seen, usual, bgr)
    except ModelError as error:
        raise AmbiguousPixelRange(str(error)) from None


def _pixels(file: OnnxFile, channels: int, stated: Stated, prologue: Prologue, says_bgr: bool) -> PixelRange | None:
    """The input normalisation that the graph and the metadata imply, or None if neither does."""
    usual, given = usual_ranges(channels), stated.pixels
    if stated.fault:
        raise AmbiguousPixelRange(stated.fault, usual)
    if given and channels == 1:
        if len(set(given.mean)) > 1 or len(set(given.std)) > 1:
            raise AmbiguousPixelRange(
                f"it takes one channel, but {stated.source} has a mean and a deviation for three", usual
            )
        given = given._replace(mean=given.mean[:1], std=given.std[:1], bgr=False)
    pixels: PixelRange | None
    ((_, entry),) = file.inputs.items()
    if entry.dtype != FLOAT:
        pixels = integer_range(prologue, entry.dtype == INT8, channels)
    else:
        # Dynamic quantization takes each image's extremes only to round it.
        is_dynamic = any(layer.op == "DynamicQuantizeLinear" for layer in file.body.layers)
        prologue = prologue._replace(reduces=prologue.reduces and not is_dynamic)
        if stated.bgr is not None:  # ONNX's pixel formats are of bytes, so small weights are no surprise
            prologue = prologue._replace(stem_norm=None)
        pixels = implied_range(prologue, channels, given)
        if pixels and given and stated.is_of_input and not is_same(pixels, given, channels):
            raise AmbiguousPixelRange(
                f"its metadata says {given.words}, but its graph is made for others", [given, pixels]
            )
        pixels = pixels or given or (None if stated.bgr is None else BYTES)
    if says_bgr or stated.bgr is not None:
        bgr: bool | None = channels == 3 and (says_bgr or bool(stated.bgr))
    elif pixels and pixels == given:
        bgr = pixels.bgr
    else:
        bgr = takes_blue_first(prologue, pixels or IMAGENET, channels)
    if bgr is None:
        choices = [(pixels or IMAGENET)._replace(bgr=each) for each in (False, True)]
        raise AmbiguousPixelRange("its first ops do not show whether it takes red or blue first", choices)
    return pixels._replace(bgr=bgr) if pixels else None
