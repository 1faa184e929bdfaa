"""`resrun evaluate`."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from resrun.data.images.preprocessing import Preprocessing
from resrun.data.lists.layouts import read_dataset
from resrun.errors import BudgetError, UsageError
from resrun.evaluation.changes import Comparison, old_predictor
from resrun.evaluation.samples import for_model
from resrun.evaluation.scoring import Listener, reserve_scores, samples_for, score
from resrun.jobs.opening import open_session
from resrun.jobs.options import ModelChoice
from resrun.jobs.requests import Evaluate
from resrun.jobs.sinks.lines import check_text_output, lines_to
from resrun.jobs.sinks.scores import lines_of, predictions_to
from resrun.models.sources import unless_built_in
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for
from resrun.system.outputs import OutputFile
from resrun.system.text import printable, terminal_width

if TYPE_CHECKING:
    from resrun.jobs.sinks.report import Report

log = logging.getLogger("resrun")

LEFT_BY_A_RUN = 32 << 20  # loaded kernels and decoders, which the next session finds resident


def evaluate(request: Evaluate, observer: Observer) -> int:
    """Score the model on a labelled data set, and write the metrics. Returns how many images failed."""
    to, data = request.destination, request.inputs.data
    inputs = data, request.model.model, request.model.class_names, request.against
    if to.output:
        check_text_output(OutputFile(to.output, to.overwrite), inputs)
    if to.report:
        from resrun.jobs.sinks.report import check_report

        check_report(to.report, to, inputs, to.output)
    if request.predictions:
        check_text_output(OutputFile(request.predictions, to.overwrite), inputs)
        if os.path.realpath(request.predictions) in (os.path.realpath(each) for each in (to.output, to.report) if each):
            raise UsageError(f"{request.predictions} is another of this run's outputs; give it a name of its own")
    opened = cache(partial(open_session, request.model, request.resources))
    lists = for_model(request.inputs.lists, unless_built_in(request.model.model, lambda: opened().network))
    dataset, session = read_dataset(data, lists), opened()
    session.network.require_scores()
    samples, comparison = samples_for(session, dataset, request.include_trained, observer), None
    if request.against:
        old = open_session(ModelChoice(request.against), request.resources, is_logged=False)
        comparison = Comparison(session.network, old.network, request.against)
        _check_budget(request, session, old, len(samples), observer)
        samples = comparison.run_old(old, samples, request.include_trained, request.decoding.exact_jpeg, observer)
        del old
        session = open_session(request.model, request.resources, is_logged=False)  # on every rank, in the memory left
    predictor, report = _prepared(request, session, preprocessing_for(session, dataset.paths), len(samples), observer)
    with ExitStack() as stack:
        listeners: list[Listener] = [partial(report.scored, comparison=comparison)] if report else []
        listeners += [comparison] if comparison else []
        if request.predictions:
            listeners.append(stack.enter_context(predictions_to(request.predictions, session.network, comparison)))
        result = score(session, samples, predictor.options, observer, *listeners)
    result = replace(result, changes=comparison.changes() if comparison else None)
    for failed in result.errors:
        log.error("%s", printable(f"{failed.path}: {failed.error}"))
    format = request.format or (to.output.suffix.lower()[1:] if to.output else "")
    try:
        if report:
            report.write("Evaluated on", data, result)
    finally:  # last, so that the headline ends the output
        with lines_to(to.output) as write:
            for line in lines_of(result, format, None if to.output else terminal_width()):
                write(line)
    return len(result.errors)


def _prepared(
    request: Evaluate, session: Session, preprocessing: Preprocessing, images: int, observer: Observer
) -> tuple[Predictor, "Report | None"]:
    """Reserve memory for the scores and any report, and make the predictor that fits beside them."""
    options = ImageOptions(preprocessing, **vars(request.decoding))
    predictor_with = partial(Predictor, session, output=session.network.scoring_graph.outputs[0])
    reserve_scores(session, images)
    if not request.destination.report:
        return predictor_with(options), None
    from resrun.jobs.sinks.report import Report

    report = Report(request.destination.report, session, options, observer)
    return report.watching(images, predictor_with), report


def _check_budget(request: Evaluate, new: Session, old: Session, images: int, observer: Observer) -> None:
    """Refuse before either model runs, and name a budget that is enough for both."""
    refusals = []
    new.reserve("what the other model leaves in memory", LEFT_BY_A_RUN)
    predictors: list[Callable[[], Predictor]] = [
        lambda: _prepared(request, new, new.network.preprocessing, images, observer)[0],
        lambda: old_predictor(old, images),
    ]
    for predictor in predictors:
        try:
            predictor().schedule(images)
        except BudgetError as error:
            refusals.append(error)
        new.release()
    if refusals:
        raise max(refusals, key=lambda error: error.least)
