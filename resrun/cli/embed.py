"""`resrun embed`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from resrun.cli import console, options, partitions
from resrun.errors import ImageError, UsageError
from resrun.jobs.inputs import Images
from resrun.jobs.sinks import journal
from resrun.jobs.sinks.delivery import Delivery
from resrun.jobs.sinks.lines import check_writable
from resrun.models.table import DEFAULT_MODEL

DEFAULT_OUTPUT = Path("embeddings.npy")


def embed(
    paths: options.Paths = None,
    list_file: options.ListFile = None,
    model: options.ModelName = DEFAULT_MODEL,
    output: Annotated[Path, Option(metavar="FILE", help="NAME.npy; the paths go to NAME.paths.txt.")] = DEFAULT_OUTPUT,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    fit: options.Fit = None,
    image_size: options.ImageSize = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    exact_jpeg: options.ExactJpeg = False,
    batch_size: options.WorkerBatch = None,
    threads: options.Threads = None,
    memory: options.Memory = None,
    root: options.Root = None,
    path_column: options.PathColumn = None,
    quiet: options.Quiet = False,
) -> None:
    """Write each image's pooled features.

    They make a float32 array with a row for each image that can be read. A text file names the rows' images.
    """
    console.set_quiet(quiet)
    names = _checked_outputs(output, overwrite, resume, (model, list_file, *(paths or [])))
    images = Images.given("embed", paths or [], list_file, root, path_column)
    count = images.survey().images

    from resrun.jobs.sinks.fingerprint import fingerprint
    from resrun.jobs.sinks.vectors import Embedding, Vectors
    from resrun.runtime.embedding import Embedder
    from resrun.runtime.predictor import ImageOptions

    loaded = options.open_model(locals())
    settings = ImageOptions(loaded._network.preprocessing, exact_jpeg, batch_size)
    embedder = Embedder(loaded, settings)
    with journal.claim(output, overwrite, resume) as resuming:
        if plan := embedder.memory_plan(count):
            partitions.report(plan, None, None)
        loaded._backend.prepare()
        job = fingerprint(loaded._network, settings, loaded._runtime.backend) | {"the command": "embed"}
        vectors = Vectors(output, names, embedder.width, job)
        delivery = Delivery([vectors], count)
        delivery.recall(vectors.paths.earlier(images, ()) if resuming else ())
        results = (
            Embedding(str(path), error=row.cause)
            if isinstance(row, ImageError)
            else Embedding(str(path), features=row.astype("<f4").tobytes())
            for path, row in embedder.rows(images.after(delivery.done))
        )
        delivery.deliver(results, "Embedded", output)
    console.log.info("Each row has %s features, and its path is in %s.", f"{embedder.width:,}", names)
    if delivery.failed:
        raise typer.Exit(1)


def _checked_outputs(output: Path, overwrite: bool, resume: bool, inputs: tuple[str | None, ...]) -> Path:
    """Returns the file for the paths."""
    if output.suffix.lower() != ".npy":
        raise UsageError(f"the output's name must end in .npy, unlike {output}")
    names = output.with_suffix(".paths.txt")
    check_writable(output, True, inputs)
    journal.refuse_to_clobber(output, overwrite, resume)
    # A run that was killed as it began has its journal and its paths, and no array yet.
    check_writable(names, overwrite or (resume and os.path.exists(journal.journal_of(output))), inputs)
    for path in output, names:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe or a device; the output must be a file")
    if resume and journal.is_unfinished(output) and not names.exists():
        raise UsageError(
            f"cannot resume {output}: {names} is missing. To start anew, give --overwrite and not --resume"
        )
    return names
