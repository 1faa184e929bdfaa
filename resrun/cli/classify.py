"""`resrun classify`, which is also `resnet-runtime`."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from resrun.cli import console, options, partitions
from resrun.cli.formats import AFTER_PATH, BY_SUFFIX, Formatter
from resrun.cli.output import check_writable, lines_to
from resrun.counting import counted
from resrun.data.discovery import Skipped, find_images
from resrun.engine.trace import ChromeTrace, Trace
from resrun.errors import DataError, OutputError, UsageError
from resrun.models.table import DEFAULT_MODEL

if TYPE_CHECKING:
    from resrun.models.results import Result


def classify(
    paths: Annotated[list[str] | None, Argument(metavar="PATH", help="Files, and folders to search.")] = None,
    list_file: Annotated[str | None, Option("--list", metavar="FILE", help="A list of images; - is stdin.")] = None,
    model: options.ModelName = DEFAULT_MODEL,
    topk: Annotated[int, Option(min=1, help="Classes for each image.")] = 1,
    format: Annotated[
        Literal["table", "glow", "csv", "jsonl"] | None,
        Option(help="Default: by the suffix of --output; else glow with any of Glow's flags; else table."),
    ] = None,
    output: options.Output = None,
    overwrite: options.Overwrite = False,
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
    limit = options.memory_limit(memory, cpu_memory)
    inputs = model, list_file, class_names, *(paths or [])
    check_writable(output, overwrite, inputs)
    check_writable(trace_path, True, inputs)
    images = _images(paths or [], list_file, root, path_column, max_images)
    count, widest = _survey(images)

    from resrun.models.pipeline import Options

    loaded = options.open_model(
        model,
        threads,
        limit,
        backend,
        quiet,
        class_names=class_names,
        mean=mean,
        std=std,
        resize=resize,
        image_size=image_size,
    )
    network = loaded._network
    aligned = output is None and sys.stdout.isatty()
    formatter = Formatter(
        chosen_format,
        min(widest, shutil.get_terminal_size().columns - AFTER_PATH) if aligned else None,
        network.integer_labels,
    )
    with _tracing(trace_path, bool(auto_instrument)) as trace:
        batch_size = batch_size or (1 if num_devices else None)
        settings = Options(network.preprocessing.adjusted(fit=fit), exact_jpeg, batch_size, num_devices, trace)
        if plan := loaded._pipeline(settings).memory_plan(count):
            partitions.report(plan, log_partition, dump_partition)
        loaded._backend.prepare()
        failed = _write(loaded._classify(images(None), topk, settings, keep_errors=True), count, formatter, output)
    if failed:
        raise typer.Exit(1)


Images = Callable[[Skipped | None], Iterable[str]]


def _images(paths: list[str], list_file: str | None, root: str | None, column: str | None, most: int | None) -> Images:
    """A way to go through the images more than once, without holding a folder's worth of names."""
    if "-" in paths:
        if list_file is not None:
            raise UsageError("give one list: either - or --list")
        paths, list_file = [path for path in paths if path != "-"], "-"
    if not paths and list_file is None:
        raise UsageError("give the images to classify: files, folders, or --list FILE. See --help")
    if len(paths) == 1 and os.path.isfile(paths[0]) and paths[0].lower().endswith((".txt", ".csv", ".tsv", ".lst")):
        raise UsageError(f"to classify the images that a list names, give --list {paths[0]}")
    listed: Sequence[str] = ()
    if list_file is not None:
        from resrun.data.lists import ListOptions, read_paths

        listed = read_paths(list_file, ListOptions(root=root, path_column=column))
    elif not any(map(os.path.lexists, paths)):
        raise DataError(f"no such file or folder: {', '.join(map(console.printable, paths[:5]))}")
    return lambda skipped: islice(find_images(chain(paths, listed), skipped), most)


def _survey(images: Images) -> tuple[int, int]:
    """How many images there are, and the length of the longest path."""
    skipped, count, widest = Skipped(), 0, 0
    for path in images(skipped):
        count, widest = count + 1, max(widest, len(path))
    note = skipped.summary()
    console.log.info("%s to classify%s.", counted(count, "image"), f"; {note}" if note else "")
    return count, widest


@contextmanager
def _tracing(path: Path | None, layers: bool) -> Iterator[Trace | None]:
    if path is None:
        yield None
        return
    try:
        file = path.open("w", encoding="utf-8")
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    with file:
        trace = ChromeTrace(file, layers=layers)
        try:
            yield trace
        finally:
            trace.close()


def _write(results: Iterator["Result"], count: int, formatter: Formatter, output: Path | None) -> int:
    """Print the results as they come. Returns how many images failed."""
    start, failed, done = time.perf_counter(), 0, 0
    first = list(islice(results, 1))  # a run that cannot start must leave an earlier output as it is
    try:
        with lines_to(output) as write, console.progress(count, "images") as bar:
            for line in formatter.header():
                write(line)
            for result in chain(first, results):
                if result.error is not None:
                    failed += 1
                    console.error(console.printable(f"{result.path}: {result.error}"))
                if lines := list(formatter.lines(done, result)):
                    write("\n".join(lines))
                done += 1
                bar.update()
    except KeyboardInterrupt:
        console.log.warning("Interrupted after %s of %s images.", f"{done:,}", f"{count:,}")
        raise
    summary = f"Classified {done - failed:,} of {done:,} in {time.perf_counter() - start:.1f} s"
    console.log.info("%s%s.", summary, f", into {output}" if output else "")
    return failed
