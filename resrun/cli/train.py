"""`resrun train`, which is also `resnet-training`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from resrun.cli import console, options
from resrun.cli.report import ReportOption, check_report
from resrun.errors import UsageError
from resrun.system.ranks import JOINED
from resrun.system.text import printable

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def train(
    data: options.Data,
    model: Annotated[
        str | None, Option("--model", "--resnet50", metavar="MODEL", help="The model to start from. Default: resnet50.")
    ] = None,
    val: Annotated[str | None, Option(metavar="DATA", help="Images to score on. Default: a held-out share.")] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Default: model.safetensors, or model-2.safetensors and so on.")
    ] = None,
    report: ReportOption = None,
    overwrite: options.Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Carry on the interrupted run that has this output.")] = False,
    epochs: Annotated[int | None, Option(help="Passes of fine-tuning; 0 fits only the head. Default: 5 to 20.")] = None,
    batch_size: Annotated[int | None, Option("--batch-size", "--mini-batch", help="The most images in a step.")] = None,
    accumulate: options.Accumulate = None,
    lr: Annotated[
        float | None,
        Option("--lr", "--learning-rate", help="The last stage's peak rate. Default: to suit the weights."),
    ] = None,
    layer_decay: Annotated[
        float | None, Option(help="A stage's rate, as a share of the next's. Default: 0.35.")
    ] = None,
    momentum: Annotated[float | None, Option(help="Default: 0.9.")] = None,
    weight_decay: Annotated[float | None, Option("--weight-decay", "--l2-decay", help="As in PyTorch's SGD.")] = None,
    nesterov: Annotated[bool | None, Option("--nesterov/--no-nesterov", help="Default: on.")] = None,
    label_smoothing: Annotated[float | None, Option(help="Default: 0.15.")] = None,
    class_weights: Annotated[str | None, Option(metavar="WEIGHTS", help="balanced, or as in cat=2,dog=0.5.")] = None,
    augment: Annotated[
        Literal["full", "crop", "none"] | None, Option(help="Random crops and flips (the default), crops, or neither.")
    ] = None,
    freeze: options.Freeze = None,
    freeze_bn: options.FreezeBn = None,
    from_scratch: options.FromScratch = None,
    keep_head: Annotated[bool | None, Option("--keep-head", help="Keep the model's classes and classifier.")] = None,
    image_size: options.ImageSize = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    class_names: options.ClassNames = None,
    fit: options.Fit = None,
    val_split: Annotated[float | None, Option(help="The share held out without --val. Default: 0.1.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many epochs with no better accuracy.")] = None,
    time_limit: Annotated[
        str | None, Option(metavar="TIME", help="Stop after this long, as in 90s, 20m or 2h.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    threads: options.Threads = None,
    memory: options.Memory = None,
    root: options.Root = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    quiet: options.Quiet = False,
    verbose: Annotated[bool, Option("--verbose/--no-verbose", help="Log the settings and every step.")] = False,
    backend: options.GlowBackend = None,
    cpu_memory: options.GlowMemory = None,
    log_partition: options.LogPartition = None,
    dump_partition: options.DumpPartition = None,
    version: Annotated[bool, options.Version] = False,
) -> None:
    """Train a classifier on labelled images.

    Glow's flags also work with one dash, as in -mini-batch=16.
    """
    arguments = locals() | {"class_weights": _class_weights(class_weights), "time_limit": _seconds(time_limit)}
    console.set_quiet(quiet, verbose)
    ranks = JOINED.get()
    ranks.lead(lambda: check_report(report, overwrite, (data, val, class_names), resume=resume))
    from resrun.cli.watching import Watcher
    from resrun.jobs.sinks.reporters import TrainingReporter
    from resrun.runtime.observer import Observer
    from resrun.training.request import Request
    from resrun.training.start import run

    runtime = options.runtime(arguments)
    if not ranks.leads:
        run(Request.of(arguments), runtime, Observer(), ranks)
        return
    reporter = TrainingReporter(report, log_partition, dump_partition) if report else None
    result = run(Request.of(arguments), runtime, reporter or Watcher(log_partition, dump_partition), ranks)
    if result.unreadable:
        console.log.warning("Images left out because they could not be read: %s.", f"{result.unreadable:,}")
    console.announce(printable(f"Saved {result.path}. Its accuracy below is of {result.scored_on}."))
    console.announce(f"Total accuracy: {100 * result.accuracy:.2f}")
    if reporter:
        reporter.write(result, data)  # scores the saved model once more, in this process alone


def _class_weights(text: str | None) -> str | dict[str, float] | None:
    if text in (None, "balanced"):
        return text
    pair = r"\s*(.+?)\s*=\s*([0-9]*\.?[0-9]+)\s*(?:,|$)"
    if not text or not re.fullmatch(f"(?>{pair})+", text):
        raise UsageError(f"--class-weights takes balanced, or names and numbers as in cat=2,dog=0.5; not {text!r}")
    return {name: float(weight) for name, weight in re.findall(pair, text)}


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(s|m|min|h|d)", text.strip().lower())
    if not match:
        raise UsageError(f"--time-limit takes a number and a unit, as in 90s, 20m or 2h; not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]
