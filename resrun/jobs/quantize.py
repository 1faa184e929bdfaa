"""`resrun quantize`."""

import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from resrun.data import files
from resrun.errors import DataError, ImageError, UsageError
from resrun.jobs.export import check_model_output
from resrun.jobs.inputs import Images
from resrun.jobs.opening import open_session
from resrun.jobs.requests import QuantizeModel
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from resrun.quantization import quantizing
from resrun.quantization.comparing import Agreement, compare
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for
from resrun.system.counting import ceil_div
from resrun.system.outputs import OutputFile
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

MOST_IMAGES = 384  # more change little, so a large folder is sampled
FEWEST_TO_HOLD_OUT = 96  # then every third calibrates, and the others check
FEW_IMAGES = 16


class Quantized(NamedTuple):
    agreement: Agreement
    held_out: bool  # whether that is of other images than those that calibrated
    failed: int


def quantize(request: QuantizeModel, observer: Observer) -> Quantized:
    check_model_output(OutputFile(request.output, request.overwrite), [".safetensors"], [request.model.model])
    for path in request.inputs.paths or []:  # the model that a slip would give looks as good as any
        if path.lower().endswith((".safetensors", ".onnx", ".pth")):
            raise UsageError(f"the paths are images to calibrate on. For the model, give --model {printable(path)}")
        if path != "-" and not files.exists(path):
            raise DataError(f"no such file or folder: {printable(path)}")
    images = Images.given("choose from", request.inputs)
    sample = list(islice(images, 0, None, max(1, ceil_div(images.survey().images, MOST_IMAGES))))
    held_out = [path for index, path in enumerate(sample) if index % 3] if len(sample) >= FEWEST_TO_HOLD_OUT else []
    session = open_session(request.model, replace(request.resources, precision="float32"))
    session.network.require_scores()
    session.network = replace(session.network, preprocessing=preprocessing_for(session, images))
    calibrating = sample[::3] if held_out else sample
    keep_float = [name for each in request.keep_float or [] for name in each.split(",")]
    readable = _write(session, calibrating, keep_float, request.output, observer)
    agreement = compare(session, open_network(request.output), held_out or readable)
    for error in agreement.errors:
        log.error("%s", printable(str(error)))
    return Quantized(agreement, bool(held_out), len(agreement.errors) + len(calibrating) - len(readable))


def _write(session: Session, paths: list[str], keep_float: list[str], output: Path, observer: Observer) -> list[str]:
    """Returns the images that could be read."""
    readable: list[str] = []
    remaining = paths[::-1]
    log.info("Calibrating on %s.", counted(len(paths), "image"))
    with observer.working("", len(paths)) as advance:

        def tell(error: ImageError | None) -> None:
            path = remaining.pop()
            advance(1)
            if error:
                log.error("%s", printable(str(error)))
            else:
                readable.append(path)
            if not (remaining or readable):
                raise DataError("none of the images can be read")

        network = quantizing.from_pictures(session, paths, keep_float, tell)
    if len(readable) < FEW_IMAGES:
        log.warning("That is few images. A few dozen give a more accurate model.")
    save_network(network, output)
    return readable
