"""`resrun classify`, which is also `resnet-runtime`.

It has two halves: the model turns images into results, in input order, and a `Delivery` hands those to its consumers.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from resrun.cli import console, options, partitions
from resrun.cli.report import ReportOption, check_report
from resrun.engine.trace import ChromeTrace, Trace
from resrun.errors import UsageError, checked_number, writing
from resrun.jobs.inputs import Images
from resrun.jobs.sinks import journal
from resrun.jobs.sinks.delivery import Delivery, Sink
from resrun.jobs.sinks.formats import AFTER_PATH, BY_SUFFIX, UNSURE, Formatter
from resrun.jobs.sinks.lines import check_writable
from resrun.jobs.sinks.rows import ResumableRows, StreamedRows
from resrun.models.table import DEFAULT_MODEL

if TYPE_CHECKING:
    from resrun.models.results import Result


def classify(
    paths: options.Paths = None,
    list_file: options.ListFile = None,
    model: options.ModelName = DEFAULT_MODEL,
    topk: Annotated[int, Option(min=1, help="Classes for each image.")] = 1,
    min_probability: Annotated[
        float | None, Option(metavar="P", help="An image whose best class is less likely than this is unsure.")
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each image into a folder here, named for its class.")
    ] = None,
    format: Annotated[
        Literal["table", "glow", "csv", "jsonl"] | None,
        Option(help="Default: by the suffix of --output; else glow with any of Glow's flags; else table."),
    ] = None,
    output: options.Output = None,
    report: ReportOption = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    fit: options.Fit = None,
    image_size: options.ImageSize = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    class_names: options.ClassNames = None,
    exact_jpeg: options.ExactJpeg = False,
    batch_size: options.WorkerBatch = None,
    threads: options.Threads = None,
    memory: options.Memory = None,
    root: options.Root = None,
    path_column: options.PathColumn = None,
    quiet: options.Quiet = False,
    backend: options.GlowBackend = None,
    max_images: Annotated[int | None, Option(min=1, help="Glow: stop after this many. Default: all.")] = None,
    num_devices: Annotated[int | None, Option(min=1, help="Glow: the most images in flight on workers.")] = None,
    cpu_memory: options.GlowMemory = None,
    log_partition: options.LogPartition = None,
    dump_partition: options.DumpPartition = None,
    trace_path: Annotated[Path | None, Option(metavar="FILE", help="Glow: write a Chrome trace.")] = None,
    auto_instrument: Annotated[
        bool | None, Option("--auto-instrument/--no-auto-instrument", help="Glow: trace each layer too.")
    ] = None,
    version: Annotated[bool, options.Version] = False,
) -> None:
    """Classify images.

    Folders are searched to any depth, in sorted order. Glow's flags also work with one dash, as in -backend=CPU.
    """
    console.set_quiet(quiet)
    glow = backend, max_images, num_devices, cpu_memory, log_partition, dump_partition, trace_path, auto_instrument
    by_suffix = BY_SUFFIX.get(output.suffix.lower()) if output else None
    chosen_format = format or by_suffix or ("glow" if any(flag is not None for flag in glow) else "table")
    if auto_instrument and not trace_path:
        console.log.warning("-auto-instrument does nothing without -trace-path")
    options.memory_limit(memory, cpu_memory)  # a wrong call fails before the search
    if min_probability is not None:
        checked_number("--min-probability", min_probability, most=1)
    inputs = model, list_file, class_names, *(paths or [])
    resumable = _check_output(output, overwrite, resume, inputs)
    check_writable(trace_path, True, inputs)
    check_report(report, overwrite, inputs, outputs=[output, trace_path, sort_into], resume=resume)
    if sort_into:
        from resrun.jobs.sinks import sorting

        sorting.check_destination(sort_into, paths or [])
    images = Images.given("classify", paths or [], list_file, root, path_column)
    images = replace(images, most=max_images, copies=sort_into)
    count, widest = images.survey()

    from resrun.jobs.sinks.fingerprint import fingerprint
    from resrun.runtime.predictor import ImageOptions

    loaded = options.open_model(locals())
    network = loaded._network
    path_width = None if output else _path_width(widest, min_probability)
    formatter = Formatter(chosen_format, path_width, network.integer_labels, min_probability)
    with ExitStack() as stack:
        resuming = resumable and stack.enter_context(journal.claim(resumable, overwrite, resume))
        trace = stack.enter_context(_tracing(trace_path, bool(auto_instrument)))
        batch_size = batch_size or (1 if num_devices else None)
        settings = ImageOptions(network.preprocessing, exact_jpeg, batch_size, num_devices, trace)
        reporters: list[Sink[Result]] = []
        if report:  # before the plan, which must leave room for it
            from resrun.jobs.sinks.reporters import ClassifyReporter

            named = [name for name in (*(paths or []), list_file) if name is not None]
            reporters.append(ClassifyReporter(report, loaded, settings, named, min_probability))
        if plan := loaded._pipeline(settings).memory_plan(count):
            partitions.report(plan, log_partition, dump_partition)
        loaded._backend.prepare()

        rows: Sink[Result] = StreamedRows(formatter, output)
        earlier: Iterator[Result] = iter(())
        if resumable:
            job = fingerprint(network, settings, loaded._runtime.backend)
            job |= {"--format": chosen_format, "--topk": topk, "--min-probability": min_probability}
            job |= {"--sort-into": sort_into and os.path.realpath(sort_into)}
            rows = ResumableRows(formatter, resumable, job)
            earlier = rows.text.earlier(images, network.classes) if resuming else earlier
        consumers: list[Sink[Result]] = []
        if sort_into:
            sorter = sorting.sorting_into(sort_into, network.classes, min_probability, images.paths)
            consumers.append(stack.enter_context(sorter))
        delivery = Delivery([*consumers, rows, *reporters], count)
        delivery.recall(earlier)

        results = loaded._classify(images.after(delivery.done), topk, settings, keep_errors=True)
        delivery.deliver(results, "Classified", output)
    if delivery.failed:
        raise typer.Exit(1)


def _check_output(output: Path | None, overwrite: bool, resume: bool, inputs: tuple[str | None, ...]) -> Path | None:
    """The output, if it is one that a later run could carry on."""
    check_writable(output, True, inputs)
    if output:
        journal.refuse_to_clobber(output, overwrite, resume)
        if journal.can_keep_journal(output):
            return output
    if resume:
        raise UsageError("--resume needs the --output of the run to carry on: a file, in a folder that can be written")
    return None


def _path_width(widest: int, min_probability: float | None) -> int | None:
    """For the table on a terminal."""
    beside = AFTER_PATH + (0 if min_probability is None else len(UNSURE) + 2)
    return min(widest, shutil.get_terminal_size().columns - beside) if sys.stdout.isatty() else None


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
