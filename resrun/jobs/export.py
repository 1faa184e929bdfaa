"""`resrun export`."""

import logging
from collections.abc import Collection, Iterable

from resrun.errors import UsageError
from resrun.jobs.original import open_with_original
from resrun.jobs.requests import Export
from resrun.models.formats.table import SAVERS, save_by_suffix
from resrun.system.outputs import OutputFile

log = logging.getLogger("resrun")


def export(request: Export) -> None:
    check_model_output(OutputFile(request.output, request.overwrite), SAVERS)
    save_by_suffix(open_with_original(request.model, request.resources)[0].network, request.output)
    log.info("Wrote %s.", request.output)


def check_model_output(file: OutputFile, suffixes: Collection[str], inputs: Iterable[str] = ()) -> None:
    if file.path.suffix.lower() not in suffixes:
        raise UsageError(f"the suffix of --output gives the format, so it must be {' or '.join(suffixes)}: {file.path}")
    file.check(inputs)
