"""`resrun verify`."""

from typing import Annotated

import typer
from typer import Argument, Option

from resrun.cli import console, options
from resrun.models.table import DEFAULT_MODEL
from resrun.system.text import table


def verify(
    image: Annotated[str | None, Argument(help="The picture to run. Default: seeded noise.")] = None,
    model: options.ModelName = DEFAULT_MODEL,
    fresh: Annotated[bool, Option("--fresh", help="Use seeded random weights, and download nothing.")] = False,
    image_size: options.ImageSize = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Compare the fast kernels with the NumPy reference."""
    console.set_quiet(quiet)
    from resrun.api.model import create
    from resrun.engine.verify import TOLERANCE

    loaded = create(model, threads=threads) if fresh else options.open_model(locals())
    comparisons = loaded._verify(image, image_size)
    rows = [
        (c.layer, c.op, "x".join(map(str, c.shape)), f"{c.error:.1e}", "ok" if c.passed else "FAILED")
        for c in comparisons
    ]
    print(table([("layer", "op", "output", "error", ""), *rows]))
    failed = sum(not c.passed for c in comparisons)
    print(f"{len(comparisons) - failed} of {len(comparisons)} are within {TOLERANCE:.0e} of the largest value.")
    if failed:
        raise typer.Exit(1)
