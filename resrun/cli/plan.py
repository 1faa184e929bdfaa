"""`resrun plan`."""

import json
from dataclasses import asdict
from importlib import import_module
from typing import Annotated, Literal

from typer import Option

from resrun.cli import console, options, partitions
from resrun.errors import UsageError
from resrun.models.table import DEFAULT_MODEL, MODELS


def plan(
    train: Annotated[bool, Option("--train", help="Plan training, not classifying.")] = False,
    model: options.ModelName = DEFAULT_MODEL,
    memory: options.Memory = None,
    batch_size: Annotated[int | None, Option(min=1, help="As the run's.")] = None,
    image_size: options.ImageSize = None,
    threads: options.Threads = None,
    images: Annotated[int, Option(min=1, help="How many images the run has.")] = 1000,
    classes: Annotated[int | None, Option(min=1, max=10**6, help="Of the new head. Default: the model's.")] = None,
    accumulate: options.Accumulate = None,
    freeze: options.Freeze = None,
    freeze_bn: options.FreezeBn = None,
    from_scratch: options.FromScratch = None,
    format: Annotated[Literal["table", "json"], Option(help="JSON gives sizes in bytes.")] = "table",
    cpu_memory: options.GlowMemory = None,
    dump_partition: options.DumpPartition = None,
    quiet: options.Quiet = False,
) -> None:
    """Show a run's partitions and peak memory, without running it."""
    console.set_quiet(quiet)
    choices = {"accumulate": accumulate, "freeze": freeze, "freeze_bn": freeze_bn, "from_scratch": from_scratch}
    if not train and any(value is not None for value in (classes, *choices.values())):
        raise UsageError("those options are for training: add --train")
    from resrun.api.model import Model
    from resrun.models.overrides import Overrides
    from resrun.models.sources import unread_network
    from resrun.runtime.predictor import ImageOptions

    runtime = options.runtime(locals())
    if model in MODELS and not from_scratch:
        import_module("huggingface_hub.file_download")  # a run would, and the plan measures this process
    overrides = Overrides.of(image_size=image_size)
    network = unread_network(model, progress=not quiet, overrides=overrides, budget=runtime.budget)
    if train:
        from resrun.training.head import with_classes
        from resrun.training.memory import plan_run
        from resrun.training.recipe import Recipe

        given = {name: value for name, value in (choices | {"batch_size": batch_size}).items() if value is not None}
        recipe = Recipe.from_choices({"model": model, **given}, images)
        network = with_classes(network, tuple(map(str, range(classes or len(network.classes)))))
        result = plan_run(Model(network, runtime), recipe, min(images, recipe.batch_size), images).memory
    else:
        result = (
            Model(network, runtime)
            ._pipeline(ImageOptions(network.preprocessing, batch_size=batch_size))
            .memory_plan(images)
        )
    assert result
    print(json.dumps(asdict(result)) if format == "json" else partitions.as_table(result))
    partitions.report(result, log_each=False, dump=dump_partition)
