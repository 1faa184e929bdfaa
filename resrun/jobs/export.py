"""`resrun export`."""

import logging
from collections.abc import Collection, Iterable

from resrun.errors import UsageError, checked_number
from resrun.jobs.original import open_with_original
from resrun.jobs.requests import Export
from resrun.models.formats.table import SAVERS, save_by_suffix
from resrun.system.outputs import OutputFile

log = logging.getLogger("resrun")


def export(request: Export) -> None:
    check_model_output(OutputFile(request.output, request.overwrite), SAVERS)
    if request.min_probability is not None:
        checked_number("--min-probability", request.min_probability, most=1)
    written = [request.output]
    if request.output.suffix.lower() == ".onnx":
        from resrun.models.formats.onnx.export import unrelated_json  # deferred, as onnx is slow to import

        written.append(request.output.with_suffix(".json"))
        if other := unrelated_json(request.output):
            if not request.overwrite:
                raise UsageError(
                    f"the export's classes and preprocessing go into {other}, which is another file. "
                    "Choose another --output, or give --overwrite to replace it"
                )
            OutputFile(other, overwrite=True).check([request.model.class_names])
    save_by_suffix(
        open_with_original(request.model, request.resources)[0].network,
        request.output,
        standalone=request.standalone,
        min_probability=request.min_probability,
        overwrite=request.overwrite,
    )
    log.info("Wrote %s.", " and ".join(map(str, written)))


def check_model_output(file: OutputFile, suffixes: Collection[str], inputs: Iterable[str] = ()) -> None:
    if file.path.suffix.lower() not in suffixes:
        raise UsageError(f"the suffix of --output gives the format, so it must be {' or '.join(suffixes)}: {file.path}")
    file.check(inputs)
