"""`resrun quantize`."""

import os
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from resrun.cli import console, options
from resrun.errors import DataError, ImageError, UsageError
from resrun.jobs.inputs import Images
from resrun.jobs.sinks.lines import check_model_writable
from resrun.models.table import DEFAULT_MODEL
from resrun.system.counting import ceil_div
from resrun.system.machine import format_bytes
from resrun.system.text import counted, printable

if TYPE_CHECKING:
    from resrun.api.model import Model
    from resrun.quantization.comparing import Agreement

MOST_IMAGES = 384  # more change little, so a large folder is sampled
FEWEST_TO_HOLD_OUT = 96  # then every third calibrates, and the others check
FEW_IMAGES = 16
LOW_AGREEMENT, LOW_SPEED_UP = 0.9, 1.1


def quantize(
    output: Annotated[Path, Option(metavar="FILE", help="The int8 model: NAME.safetensors.")],
    paths: options.Paths = None,
    list_file: options.ListFile = None,
    model: options.ModelName = DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    keep_float: Annotated[
        list[str] | None, Option(metavar="LAYERS", help="Layers or stages to leave in float32, as in layer1,layer2.0.")
    ] = None,
    fit: options.Fit = None,
    image_size: options.ImageSize = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    class_names: options.ClassNames = None,
    threads: options.Threads = None,
    memory: options.Memory = None,
    root: options.Root = None,
    path_column: options.PathColumn = None,
    quiet: options.Quiet = False,
) -> None:
    """Write an int8 model, which is smaller and usually faster.

    It is calibrated on a few dozen images like those that it will classify. They need no labels.
    """
    console.set_quiet(quiet)
    check_model_writable(output, (".safetensors",), overwrite, [model])
    for path in paths or []:  # the model that a slip would give looks as good as any
        if path.lower().endswith((".safetensors", ".onnx", ".pth")):
            raise UsageError(f"the paths are images to calibrate on. For the model, give --model {printable(path)}")
        if path != "-" and not os.path.lexists(path):
            raise DataError(f"no such file or folder: {printable(path)}")
    images = Images.given("choose from", paths or [], list_file, root, path_column)
    sample = list(islice(images, 0, None, max(1, ceil_div(images.survey().images, MOST_IMAGES))))
    held_out = [path for index, path in enumerate(sample) if index % 3] if len(sample) >= FEWEST_TO_HOLD_OUT else []

    from resrun.models.sources import open_network
    from resrun.quantization.comparing import compare

    loaded = options.open_model(locals())
    calibrating = sample[::3] if held_out else sample
    readable = _write(loaded, calibrating, [name for each in keep_float or [] for name in each.split(",")], output)
    result = compare(loaded, open_network(output), held_out or readable)
    for error in result.errors:
        console.error(printable(str(error)))
    print(printable(f"Saved {output}: {format_bytes(output.stat().st_size)}."))
    if result.images:
        _print(result, "other image" if held_out else "calibration image")
    if result.errors or len(readable) < len(calibrating):
        raise typer.Exit(1)


def _print(result: "Agreement", noun: str) -> None:
    share, (before, after) = result.agreed / result.images, result.rates
    print(f"Agreement with float32: {share:.1%}, or {result.agreed} of {counted(result.images, noun)}.")
    print(f"Speed-up on this machine: {after / before:.2f}x, from {before:.1f} to {after:.1f} decoded images a second.")
    if share < LOW_AGREEMENT:
        console.log.warning("That agreement is low. Give more images like the real ones, or try --keep-float.")
    if after < LOW_SPEED_UP * before:
        console.log.warning("On this CPU the int8 model saves memory, but little or no time.")


def _write(model: "Model", paths: list[str], keep_float: list[str], output: Path) -> list[str]:
    """Returns the images that could be read."""
    from resrun.models.formats.model_file import save_network
    from resrun.quantization.quantizing import from_pictures

    readable: list[str] = []
    remaining = paths[::-1]
    console.log.info("Calibrating on %s.", counted(len(paths), "image"))
    with console.progress(len(paths), "images") as bar:

        def tell(error: ImageError | None) -> None:
            path = remaining.pop()
            bar.update()
            if error:
                console.error(printable(str(error)))
            else:
                readable.append(path)
            if not (remaining or readable):
                raise DataError("none of the images can be read")

        network = from_pictures(model, paths, keep_float, tell)
    if len(readable) < FEW_IMAGES:
        console.log.warning("That is few images. A few dozen give a more accurate model.")
    save_network(network, output)
    return readable
