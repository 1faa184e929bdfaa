"""The commands. Each imports its job only when it runs, so that `--help` does not wait for NumPy."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import typer

from resrun.cli import tables
from resrun.cli.console import Console, PlanningConsole, log
from resrun.cli.declaring import FAILED, Command
from resrun.cli.glow import Aliases
from resrun.cli.training import TrainingConsole
from resrun.errors import Error
from resrun.jobs import requests
from resrun.jobs.launching import on_every_rank, sharing_images
from resrun.jobs.options import given
from resrun.system.machine import format_bytes
from resrun.system.text import printable, table

FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
LOW_AGREEMENT, LOW_SPEED_UP = 0.9, 1.1
SERVER_PACKAGES = "starlette", "uvicorn", "prometheus_client", "python_multipart"
_PREPROCESSING = "fit resize mean std bgr class_names multi_label interpolation white_level scores"
_GLOW = "backend cpu_memory"


COMMANDS: dict[str, Command] = {}  # in the order of their use


def _command(*examples: str, **settings: Any) -> Callable[[Callable[..., None]], None]:
    return lambda function: COMMANDS.update({function.__name__: Command(function, examples, **settings)})


def _end(failures: int) -> None:
    if failures:
        raise typer.Exit(FAILED)


@_command("classify photos/", "classify photos/ --model model.safetensors --output results.csv", launch=sharing_images)
def classify(request: requests.Classify, console: PlanningConsole) -> None:
    """Classify images.

    Folders are searched to any depth, in sorted order. Glow's flags also work with one dash, as in -backend=CPU.
    """
    from resrun.jobs.classify import classify

    output, resources = request.destination.output, request.resources
    glow = resources.backend, resources.cpu_memory, console.log_partition, console.dump_partition
    otherwise = "glow" if given(request.glow) or any(flag is not None for flag in glow) else "table"
    chosen: Any = request.format or FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", otherwise)
    _end(classify(replace(request, format=chosen), console))


@_command("train flowers/ --model resnet18", "train train.csv --val val.csv --epochs 0", launch=on_every_rank)
def train(request: requests.Train, console: TrainingConsole) -> None:
    """Train a classifier on labelled images.

    It chooses its own settings, so most runs need no option but --model.
    Glow's flags also work with one dash, as in -mini-batch=16.
    """
    from resrun.jobs.train import train
    from resrun.runtime.observer import Observer

    console = replace(console, has_one_dash=console.has_one_dash or request.resources.backend is not None)
    train(request, console if request.resources.ranks.leads else Observer(), console.trained)


@_command("evaluate test/ --model model.safetensors", without="resume cpu_memory group_column", launch=sharing_images)
def evaluate(request: requests.Evaluate, console: Console) -> None:
    """Score a model on labelled images.

    It prints top-1, top-5, each class's precision, recall and F1, and the confusions."""
    from resrun.jobs.evaluate import evaluate

    _end(evaluate(request, console))


@_command(
    "audit flowers/ --report audit.html",
    without=f"class_names multi_label scores label_order group_column resume {_GLOW}",
)
def audit(request: requests.Audit, console: Console) -> None:
    """Find wrong labels and duplicates.

    It also finds images that are in --val too, and images unlike any class. It changes nothing.
    """
    from resrun.jobs.audit import audit

    audit(request, console)


@_command(
    "embed photos/ --output vectors.npy", without=f"class_names multi_label scores {_GLOW}", launch=sharing_images
)
def embed(request: requests.Embed, console: Console) -> None:
    """Write each image's pooled features.

    They make a float32 array with a row for each image that can be read. A text file names the rows' images.
    """
    from resrun.jobs.embed import embed

    _end(embed(request, console))


@_command("serve --model model.safetensors", without=_GLOW)
def serve(request: requests.Serve, console: Console) -> None:
    """Classify over HTTP.

    It takes uploads, speaks the Open Inference Protocol, and has a page to drop photos on.
    With RESRUN_API_KEY set, requests need that as a bearer token. SIGHUP reloads the model.
    """
    if not all(map(find_spec, SERVER_PACKAGES)):
        raise Error(
            "serve needs the extra resrun[serve]. In resrun's clone, run pip install '.[serve]'; "
            f"or from anywhere, pip install {' '.join(SERVER_PACKAGES)}"
        )
    from resrun.server.running import serve

    serve(request, console)


@_command("plan --train --memory 1GB", without=f"{_PREPROCESSING} backend log_partition mini_batch l2_decay resnet50")
def plan(request: requests.PlanMemory, aliases: Aliases, console: PlanningConsole) -> None:
    """Show a run's partitions and peak memory, without running it."""
    from resrun.jobs.plan import plan

    result = plan(request)
    print(json.dumps(asdict(result)) if request.format == "json" else tables.plan_table(result))
    replace(console, log_partition=False).planned(result)


@_command("export --model model.safetensors --output model.onnx", without=f"threads memory precision {_GLOW}")
def export(request: requests.Export, console: Console) -> None:
    """Write a model as ONNX or safetensors.

    The file has the model's class names and preprocessing.
    """
    from resrun.jobs.export import export

    export(request)


@_command("quantize photos/ --model model.safetensors --output int8.safetensors", without=f"precision {_GLOW}")
def quantize(request: requests.QuantizeModel, console: Console) -> None:
    """Write an int8 model, which is smaller and usually faster.

    It is calibrated and checked on 24 or more images like those that it will classify. They need no labels.
    """
    from resrun.jobs.quantize import quantize

    result, failed, float_bytes = quantize(request, console)
    images, agreed, same, (before, after) = (
        result.images,
        result.agreed,
        result.agreed_at_same_preprocessing,
        result.rates,
    )
    sizes = f"{format_bytes(request.output.stat().st_size)}, from {format_bytes(float_bytes)} in float32"
    print(printable(f"Saved {request.output}: {sizes}."))
    print(f"Agreement with the original model: {agreed / images:.1%}, or {agreed} of {images} held-out images.")
    if same is not None:
        print(f"With float32 at the new preprocessing: {same / images:.1%}, or {same} of {images}.")
    if (unknown := result.agreed_on_unknown) is not None:
        print(f"--reject-unknown decides as in the original on {unknown} of {images}.")
    print(f"Speed-up on this machine: {after / before:.2f}x, from {before:.1f} to {after:.1f} decoded images a second.")
    if (
        min(count for count in (agreed if same is None else same, unknown) if count is not None)
        < LOW_AGREEMENT * images
    ):
        log.warning("That agreement is low. Give more images like the real ones, or try --keep-float.")
    elif agreed < LOW_AGREEMENT * images:
        log.warning("That agreement is low because the options change the model's preprocessing, not because of int8.")
    if after < LOW_SPEED_UP * before:
        log.warning("On this CPU the int8 model saves memory, but little or no time.")
    _end(failed)


@_command("optimize flowers/ --model model.safetensors --unlabelled photos/", without=_GLOW)
def optimize(request: requests.Optimize, console: Console) -> None:
    """Write the fastest model that is about as accurate.

    It tries int8, smaller images, and smaller networks that learn from a teacher, and times each on this CPU.
    DATA is what the model was trained on. If no candidate is within --max-loss, it writes nothing, and exits with 1.
    """
    from resrun.jobs.optimize import optimize

    _end(not optimize(request, console, lambda findings: print(tables.candidates_table(findings))).path)


@_command("profile photos/ --model resnet18", without=f"{_PREPROCESSING} accumulate from_scratch lr memory {_GLOW}")
def profile(request: requests.ProfileLayers, console: Console) -> None:
    """Time each layer, and show the kernel chosen for it."""
    from resrun.jobs.profile import profile

    result, images, threads = profile(request)
    if request.format == "json":
        print(json.dumps({"images": images, "threads": threads, **asdict(result)}))
    else:
        print(tables.profile_tables(result, images, threads))


@_command("verify --model resnet18", without=f"{_PREPROCESSING} memory {_GLOW}")
def verify(request: requests.Verify, console: Console) -> None:
    """Compare the fast kernels with the NumPy reference."""
    from resrun.jobs.verify import verify

    checks = verify(request)
    rows = [
        (c.layer, c.op, "x".join(map(str, c.shape)), f"{c.error:.1e}", "ok" if c.passed else "FAILED") for c in checks
    ]
    print(table([("layer", "op", "output", "error", ""), *rows]))
    failed = sum(not check.passed for check in checks)
    limits = " or ".join(sorted({f"{check.tolerance:.0e}" for check in checks}))
    print(f"{len(checks) - failed} of {len(checks)} are within {limits} of the largest value.")
    _end(failed)


@_command()
def info() -> None:
    """Show the machine, the caches, the families and the known models."""
    from resrun.jobs.info import info

    print(*map(table, info()), sep="\n\n")
