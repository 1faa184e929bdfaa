"""`resrun classify`. A predictor turns images into results, in input order, and a delivery hands those to its sinks."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from resrun.engine.trace import ChromeTrace, Trace
from resrun.errors import UsageError, checked_number, writing
from resrun.jobs.inputs import Images
from resrun.jobs.opening import memory_limit, open_session
from resrun.jobs.requests import Classify
from resrun.jobs.sinks import journal
from resrun.jobs.sinks.delivery import Delivery, Sink
from resrun.jobs.sinks.fingerprint import fingerprint
from resrun.jobs.sinks.formats import AFTER_PATH, JUDGED_COLUMNS, Formatter
from resrun.jobs.sinks.lines import check_text_output
from resrun.jobs.sinks.rows import ResumableRows, StreamedRows, continuing
from resrun.models.network import Network
from resrun.models.results import Result, reason_of
from resrun.runtime.answers import Ranking
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions
from resrun.system.outputs import OutputFile
from resrun.system.text import counted, terminal_width

log = logging.getLogger("resrun")

LIVE_COUNT, LIVE_PATH_WIDTH = 10**6, 48  # what is planned for, while standard input is still coming


def classify(request: Classify, observer: Observer) -> int:
    """Classify the images, and write the results to each requested output. Returns how many images failed."""
    to, glow, rejection, sort_into = request.destination, request.glow, request.rejection, request.sort_into
    resumable = _validate_request(request)
    may_be_live = request.append or not (resumable and to.resume and resumable.is_unfinished)
    images = replace(Images.given("classify", request.inputs, may_be_live), copies=sort_into)
    images = images if request.append else replace(images, most=glow.max_images)
    count, widest = images.survey()
    count, widest = (LIVE_COUNT, max(widest, LIVE_PATH_WIDTH)) if images.live else (count, widest)
    session = open_session(request.model, request.resources)
    network = session.network
    network.require_scores()
    topk = None if request.topk == 1 else request.topk
    ranking = Ranking(network, topk, rejection.reject_unknown, rejection.min_probability)
    least = (ranking.min_probability or 0) if ranking.judges else None
    formatter = _formatter(request, network, ranking, widest)
    with ExitStack() as stack:
        resuming = resumable and stack.enter_context(journal.claim(resumable))
        if resumable and (resuming or request.append) and resumable.path.exists():
            formatter = continuing(formatter, resumable.path)
        trace = stack.enter_context(_tracing(glow.trace_path, bool(glow.auto_instrument)))
        batch_size = request.decoding.batch_size or (1 if glow.num_devices else None)
        options = ImageOptions(network.preprocessing, request.decoding.exact_jpeg, batch_size, glow.num_devices, trace)
        options = replace(options, only=not (to.report or images.live or request.append))
        predictor, sinks = ranking.predictor(session, options), list[Sink[Result]]()
        if to.report:  # before the plan, which must leave room for it
            from resrun.jobs.sinks.report import Report, ReportSink

            report = Report(to.report, session, options, observer)
            predictor = report.watching(count, partial(ranking.predictor, session))
            sinks.append(ReportSink(report, request.inputs.named, least))
        if plan := predictor.memory_plan(count):
            observer.planned(plan)
        session.backend.prepare()

        def classifying(paths: Iterable[str]) -> Iterator[Result]:
            return (ranking(*each) for each in predictor.map(paths))

        rows: Sink[Result] = StreamedRows(formatter, to.output)
        earlier: Iterator[Result] = iter(())
        if resumable:
            settings = fingerprint(predictor) | {"--format": request.format, "--topk": request.topk}
            settings |= {"--min-probability": least, "--reject-unknown": rejection.reject_unknown}
        if resumable and request.append:
            from resrun.jobs.sinks.appending import appending_to

            rows = appended = stack.enter_context(
                appending_to(resumable.path, formatter, settings, ranking, classifying)
            )
            images = replace(images, is_wanted=appended.lacks, most=glow.max_images)
            if not images.live:
                count = sum(1 for _ in images)
                log.info("%s to add to %s.", counted(count, "image"), resumable.path)
            for report_sink in sinks:
                for number, result in enumerate(appended.earlier()):
                    report_sink.take(number, result)
        elif resumable:
            settings |= {"--sort-into": sort_into and os.path.realpath(sort_into)}
            rows = ResumableRows(formatter, resumable.path, settings)
            if resuming:
                recalled = rows.text.earlier(images, network.classes)
                earlier = (ranking.judged(each, bool(reason_of(each))) for each in recalled)
        sinks.insert(0, rows)
        if sort_into:
            from resrun.jobs.sinks.sorting import sorting_into

            sorting = sorting_into(sort_into, network.classes, images.paths, ranking.uses_thresholds)
            sinks.insert(0, stack.enter_context(sorting))
        carry_on = "Repeat the command" if request.append else "Give --resume"
        delivery = Delivery(sinks, 0 if images.live else count, observer, carry_on)
        delivery.recall(earlier)
        delivery.deliver(chain.from_iterable(map(classifying, images.bursts(delivery.done))), "Classified", to.output)
    return delivery.failed


def _validate_request(request: Classify) -> OutputFile | None:
    """Check the options and output paths up front. Returns the output file if it is resumable, else None."""
    to, trace_path = request.destination, request.glow.trace_path
    if request.glow.auto_instrument and not trace_path:
        log.warning("-auto-instrument does nothing without -trace-path")
    memory_limit(request.resources)
    if request.rejection.min_probability is not None:
        checked_number("--min-probability", request.rejection.min_probability, most=1)
    inputs = request.model.model, request.model.class_names, *request.inputs.named
    if request.append and to.overwrite:
        raise UsageError("--append keeps the output, and --overwrite replaces it: give one of them")
    if output := to.output and journal.journaled(
        to.output, to.overwrite or request.append, to.resume and not request.append
    ):
        check_text_output(output, inputs)
    resumable = output if output and journal.can_keep_journal(output.path) else None
    if request.append and not (resumable and request.format in ("csv", "jsonl")):
        raise UsageError("--append needs an --output that is a .csv or .jsonl file, in a folder that can be written")
    if to.resume and not resumable:
        raise UsageError("--resume needs the --output of the run to carry on: a file, in a folder that can be written")
    if trace_path:
        check_text_output(OutputFile(trace_path, overwrite=True), inputs)
    if to.report:
        from resrun.jobs.sinks.report import check_report

        check_report(
            to.report, replace(to, resume=to.resume or request.append), inputs, to.output, trace_path, request.sort_into
        )
    if request.sort_into:
        from resrun.jobs.sinks.sorting import check_destination

        check_destination(request.sort_into, request.inputs.paths or [])
    return resumable


def _formatter(request: Classify, network: Network, ranking: Ranking, widest: int) -> Formatter:
    width = None if request.destination.output else _path_width(widest, ranking.judges)
    numbers = network.classes if network.integer_labels else network.label_numbers
    columns = JUDGED_COLUMNS * ranking.judges
    return Formatter(request.format or "table", width, numbers, columns, ranking.uses_thresholds)


def _path_width(widest: int, judges: bool) -> int | None:
    """The width of the table's path column, cut to fit the terminal. None if the output is no terminal."""
    beside = AFTER_PATH + judges * len("  unsure: below-thresholds")
    return min(widest, width - beside) if (width := terminal_width()) else None


@contextmanager
def _tracing(path: Path | None, layers: bool) -> Iterator[Trace | None]:
    if path is None:
        yield None
        return
    with writing(path):
        file = path.open("w", encoding="utf-8")
    with file:
        trace = ChromeTrace(file, layers=layers)
        try:
            yield trace
        finally:
            trace.close()
