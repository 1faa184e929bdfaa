"""`resrun evaluate`."""

import logging

from resrun.data.lists.downloads import read_dataset
from resrun.evaluation.samples import Samples
from resrun.evaluation.scoring import score
from resrun.jobs.opening import open_session
from resrun.jobs.requests import Evaluate
from resrun.jobs.sinks.lines import check_text_output, lines_to
from resrun.jobs.sinks.scores import WRITERS
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.system.outputs import OutputFile
from resrun.system.text import printable

log = logging.getLogger("resrun")


def evaluate(request: Evaluate, observer: Observer) -> int:
    """Returns how many images failed."""
    to, data = request.destination, request.inputs.data
    inputs = data, request.model.model, request.model.class_names
    if to.output:
        check_text_output(OutputFile(to.output, to.overwrite), inputs)
    if to.report:
        from resrun.jobs.sinks.report import Report, check_report

        check_report(to.report, to, inputs, to.output)
    dataset = read_dataset(data, request.inputs.lists)
    session = open_session(request.model, request.resources)
    session.network.require_scores()
    options = ImageOptions(session.network.preprocessing, **vars(request.decoding))
    report = Report(to.report, session, options, observer) if to.report else None
    result = score(
        session, Samples.of(dataset, session.network.classes), options, observer, report.scored if report else None
    )
    for failed in result.errors:
        log.error("%s", printable(f"{failed.path}: {failed.error}"))
    writer = WRITERS.get(request.format or (to.output.suffix.lower()[1:] if to.output else ""), WRITERS["table"])
    try:
        with lines_to(to.output) as write:
            for line in writer(result):
                write(line)
    finally:
        if report:  # even if the reader of those lines has gone, as `head` does
            report.write("Evaluated on", data, result)
    return len(result.errors)
