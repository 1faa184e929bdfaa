"""`resrun embed`."""

import logging
import os
from pathlib import Path

from resrun.errors import ImageError, UsageError
from resrun.jobs.inputs import Images
from resrun.jobs.opening import open_session
from resrun.jobs.requests import Embed
from resrun.jobs.sinks import journal
from resrun.jobs.sinks.delivery import Delivery
from resrun.jobs.sinks.fingerprint import fingerprint
from resrun.jobs.sinks.vectors import Embedding, Vectors
from resrun.runtime.answers import embedder
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.system.outputs import OutputFile

log = logging.getLogger("resrun")


def embed(request: Embed, observer: Observer) -> int:
    """Write each image's feature vector to a .npy file, and its path beside it. Returns how many images failed."""
    output = journal.journaled(request.output, request.overwrite, request.resume)
    names = _checked_outputs(output, (request.model.model, *request.inputs.named))
    images = Images.given("embed", request.inputs)
    count = images.survey().images
    session = open_session(request.model, request.resources)
    options = ImageOptions(session.network.preprocessing, **vars(request.decoding), only=True)
    predictor, width = embedder(session, options)
    with journal.claim(output) as resuming:
        if plan := predictor.memory_plan(count):
            observer.planned(plan)
        session.backend.prepare()
        vectors = Vectors(output.path, names, width, fingerprint(predictor) | {"the command": "embed"})
        delivery = Delivery([vectors], count, observer)
        delivery.recall(vectors.paths.earlier(images, ()) if resuming else ())
        results = (
            Embedding(str(path), error=row.cause)
            if isinstance(row, ImageError)
            else Embedding(str(path), features=row.astype("<f4").tobytes())
            for path, row in predictor.map(images.after(delivery.done))
        )
        delivery.deliver(results, "Embedded", output.path)
    log.info("Each row has %s features, and its path is in %s.", f"{width:,}", names)
    return delivery.failed


def _checked_outputs(output: OutputFile, inputs: tuple[str, ...]) -> Path:
    """Check that the .npy output and its .paths.txt file can be written or resumed. Returns the latter's path."""
    if output.path.suffix.lower() != ".npy":
        raise UsageError(f"the output's name must end in .npy, unlike {output.path}")
    names = output.path.with_suffix(".paths.txt")
    output.check(inputs)
    # A run that was killed as it began has its journal and its paths, and no array yet.
    is_resumed = output.resume and os.path.exists(journal.journal_of(output.path))
    OutputFile(names, output.overwrite or is_resumed).check(inputs)
    for path in output.path, names:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe or a device; the output must be a file")
    if output.resume and output.is_unfinished and not names.exists():
        raise UsageError(
            f"cannot resume {output.path}: {names} is missing. To start anew, give --overwrite and not --resume"
        )
    return names
