"""The commands' entry points, and how each kind of ending becomes an exit status."""

import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from resrun.cli import console
from resrun.cli.classify import classify
from resrun.cli.embed import embed
from resrun.cli.evaluate import evaluate
from resrun.cli.export import export
from resrun.cli.glow import normalised
from resrun.cli.info import info
from resrun.cli.launching import on_every_rank, on_one_rank, prepare_output, sharing_images
from resrun.cli.options import Version
from resrun.cli.plan import plan
from resrun.cli.profile import profile
from resrun.cli.quantize import quantize
from resrun.cli.train import train
from resrun.cli.verify import verify
from resrun.errors import Error, UsageError
from resrun.system.machine import OUT_OF_MEMORY

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130
_UNDER_MPI = {train: on_every_rank, classify: sharing_images, evaluate: sharing_images, embed: sharing_images}


def _app(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for command in commands:
        app.command(no_args_is_help=False)(_UNDER_MPI.get(command, on_one_rank)(command))
    return app


def _top_level(version: Annotated[bool, Version] = False) -> None:
    """Classify images and train ResNet and ResNeXt models on ordinary CPUs."""


def resrun() -> NoReturn:
    app = _app(classify, train, evaluate, embed, plan, export, quantize, profile, verify, info)
    app.callback()(_top_level)
    _run(app, "resrun")


def resnet_runtime() -> NoReturn:
    _run(_app(classify), "resnet-runtime")


def resnet_training() -> NoReturn:
    _run(_app(train), "resnet-training")


def _run(app: typer.Typer, name: str) -> NoReturn:
    # The kernels bring their own threads. OpenBLAS's would only spin beside them, and take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    prepare_output()
    console.start()
    try:
        app(normalised(sys.argv[1:]), prog_name=name)  # typer itself exits quietly on a closed pipe
    except Error as error:
        console.error(str(error))
        sys.exit(WRONG_CALL if isinstance(error, UsageError) else FAILED)
    except MemoryError:
        console.error(OUT_OF_MEMORY)
        sys.exit(FAILED)
    except OSError as error:
        console.error(str(error))
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    sys.exit(0)
