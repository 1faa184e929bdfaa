"""`resrun profile`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import cycle, islice
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from resrun.cli import console, options
from resrun.errors import UsageError
from resrun.models.table import DEFAULT_MODEL
from resrun.system.text import table

if TYPE_CHECKING:
    from resrun.engine.profile import LayerProfile, Profile

TRAINING_BATCH = 16


def profile(
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Images, or folders of them. Default: seeded noise.")
    ] = None,
    model: options.ModelName = DEFAULT_MODEL,
    train: Annotated[bool, Option("--train", help="Time a training step, not classifying.")] = False,
    batch_size: Annotated[int | None, Option(min=1, max=4096, help="Default: 1, or 16 for training.")] = None,
    image_size: options.ImageSize = None,
    threads: options.Threads = None,
    freeze: options.Freeze = None,
    freeze_bn: options.FreezeBn = None,
    rounds: Annotated[int, Option(min=1, max=10_000, help="Each time is the median of this many runs.")] = 7,
    format: Annotated[Literal["table", "json"], Option(help="JSON gives seconds for the batch.")] = "table",
    quiet: options.Quiet = False,
) -> None:
    """Time each layer, and show the kernel chosen for it."""
    console.set_quiet(quiet)
    if not train and (freeze, freeze_bn) != (None, None):
        raise UsageError("those options are for training: add --train")
    import numpy as np

    from resrun.data.images.discovery import find_images
    from resrun.data.images.loader import load_pixels
    from resrun.training.profiling import profile_inference, profile_training

    loaded = options.open_model(locals())
    preprocessing, count = loaded._network.preprocessing, batch_size or (TRAINING_BATCH if train else 1)
    if paths:
        pixels = np.stack([load_pixels(path, preprocessing) for path in islice(cycle(find_images(paths)), count)])
    else:
        console.log.warning("Timing on noise. Real photos leave other zeros to skip, so give a few for true times.")
        pixels = np.random.default_rng(0).integers(0, 256, (count, preprocessing.size, preprocessing.size, 3), np.uint8)
    x = preprocessing.normalize(pixels)
    if train:
        result = profile_training(loaded, x, rounds, freeze, freeze_bn is not False)
    else:
        result = profile_inference(loaded, x, rounds)
    threads = loaded._runtime.threads
    print(
        json.dumps({"images": count, "threads": threads, **asdict(result)})
        if format == "json"
        else _tables(result, count, threads)
    )


def _tables(result: "Profile", images: int, threads: int) -> str:
    total = sum(layer.seconds for layer in result.layers)

    def measures(layers: Sequence["LayerProfile"]) -> tuple[str, str, str]:
        seconds, flops = sum(layer.seconds for layer in layers), sum(layer.flops for layer in layers)
        return (
            f"{1e3 * seconds / images:.2f}",
            f"{seconds / total:.1%}",
            f"{flops / seconds / 1e9:.0f}" if flops else "",
        )

    rows, by_kernel = [], defaultdict(list)
    for layer in result.layers:
        zeros, output = "" if layer.zeros is None else f"{layer.zeros:.0%}", "x".join(map(str, layer.output[1:]))
        rows.append((layer.layer, layer.work, output, layer.kernel, *measures([layer]), zeros))
        by_kernel[layer.work, layer.kernel].append(layer)
    columns = "ms/image", "share", "GFLOP/s"
    slowest = sorted(by_kernel.items(), key=lambda entry: -sum(layer.seconds for layer in entry[1]))
    summary = [(*key, str(len(layers)), *measures(layers)) for key, layers in slowest]
    return "\n\n".join(
        [
            table([("layer", "work", "output", "kernel", *columns, "zeros"), *rows], right=(4, 5, 6, 7)),
            table([("work", "kernel", "layers", *columns), *summary], right=(2, 3, 4, 5)),
            f"Batch {images}, threads {threads}: {1e3 * result.seconds / images:.1f} ms/image as a whole, "
            f"and {1e3 * total / images:.1f} layer by layer.",
        ]
    )
