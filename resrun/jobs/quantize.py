"""`resrun quantize`."""

import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resrun.data import files
from resrun.data.images.copies import HASH, originals, picture_hash
from resrun.errors import DataError, ImageError, UsageError
from resrun.graph.int8_ops import parameter_bytes
from resrun.jobs.export import check_model_output
from resrun.jobs.inputs import Images
from resrun.jobs.original import open_with_original
from resrun.jobs.requests import QuantizeModel
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from resrun.quantization import quantizing
from resrun.quantization.comparing import Comparison, compare
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for
from resrun.system.counting import ceil_div
from resrun.system.outputs import OutputFile
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

MOST_IMAGES = 384  # more change little, so a large folder is sampled
# A third calibrate, and the others check. Eight photos calibrate within 2 points of agreement of 32, and 16 show
# a model that agrees on only 80%, as one that a blank picture calibrated does, 97 times in 100.
FEWEST_IMAGES = 24


class Quantized(NamedTuple):
    comparison: Comparison
    failed: int
    float_bytes: int


def quantize(request: QuantizeModel, observer: Observer) -> Quantized:
    check_model_output(OutputFile(request.output, request.overwrite), [".safetensors"], [request.model.model])
    for path in request.inputs.paths or []:  # the model that a slip would give looks as good as any
        if path.lower().endswith((".safetensors", ".onnx", ".pth")):
            raise UsageError(f"the paths are images to calibrate on. For the model, give --model {printable(path)}")
        if path != "-" and not files.exists(path):
            raise DataError(f"no such file or folder: {printable(path)}")
    images = Images.given("choose from", request.inputs)
    sample = list(islice(images, 0, None, max(1, ceil_div(images.survey().images, MOST_IMAGES))))
    session, original = open_with_original(request.model, replace(request.resources, precision="float32"))
    session.network.require_scores()
    session.network = replace(session.network, preprocessing=preprocessing_for(session, images))
    white_level = original.preprocessing.white_level or session.network.preprocessing.white_level
    original = replace(original, preprocessing=replace(original.preprocessing, white_level=white_level))
    keep_float = [name for each in request.keep_float or [] for name in each.split(",")]
    with quantizing.room_for(session, keep_float):  # what more images would not mend is refused first
        distinct, failed = _distinct(session, sample, observer)
    calibrating, held_out = distinct[::3], [path for index, path in enumerate(distinct) if index % 3]
    _calibrate_and_save(session, calibrating, keep_float, request.output, observer)
    return Quantized(
        compare(session, original, open_network(request.output), held_out), failed, parameter_bytes(original.graph)
    )


def _distinct(session: Session, paths: list[str], observer: Observer) -> tuple[list[str], int]:
    """The paths of the readable images, without near-duplicates, and the number that cannot be read."""
    hashes, readable = bytearray(), []
    decoded = zip(paths, Predictor(session).pixels(paths), strict=True)
    for path, pixels in observer.over("looking for copies", decoded, len(paths)):
        if isinstance(pixels, ImageError):
            log.error("%s", printable(str(pixels)))
        else:
            hashes += picture_hash(pixels)
            readable.append(path)
    if not readable:
        raise DataError("none of the images can be read")
    distinct = [readable[row] for row in np.unique(originals(np.frombuffer(hashes, HASH)))]
    if copies := len(readable) - len(distinct):
        log.info("Copies or near-copies of other images, which are left out: %s.", f"{copies:,}")
    if len(distinct) < FEWEST_IMAGES:
        unchecked = ". If all your images look alike, Python's model.quantize(images) calibrates with no check"
        raise DataError(
            f"quantize needs {FEWEST_IMAGES} different images, to calibrate on some and check on the others, and found "
            f"{len(distinct)}. Give at least {FEWEST_IMAGES - len(distinct)} more{unchecked if copies else ''}"
        )
    return distinct, len(paths) - len(readable)


def _calibrate_and_save(
    session: Session, paths: list[str], keep_float: list[str], output: Path, observer: Observer
) -> None:
    log.info("Calibrating on %s.", counted(len(paths), "image"))
    with observer.working("", len(paths)) as advance:

        def on_image(error: ImageError | None) -> None:
            if error:
                raise error
            advance(1)

        network = quantizing.from_pictures(session, paths, keep_float, on_image)
    save_network(network, output)
