"""The commands' entry points, and how each kind of ending becomes an exit status."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

from resrun.cli import commands, console
from resrun.cli.flags import Version
from resrun.cli.glow import normalised
from resrun.errors import Error, UsageError
from resrun.jobs.launching import prepare_output
from resrun.system.machine import OUT_OF_MEMORY

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130
OBJECTS_BETWEEN_COLLECTIONS = 5000


def _app(*chosen: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for command in chosen:
        app.command(no_args_is_help=False)(command)
    return app


def _top_level(version: Version = False) -> None:
    """Classify images and train ResNet and ResNeXt models on ordinary CPUs."""


def resrun() -> NoReturn:
    app = _app(*commands.COMMANDS)
    app.callback()(_top_level)
    _run(app, "resrun")


def resnet_runtime() -> NoReturn:
    _run(_app(commands.classify), "resnet-runtime")


def resnet_training() -> NoReturn:
    _run(_app(commands.train), "resnet-training")


def _run(app: typer.Typer, name: str) -> NoReturn:
    # The kernels bring their own threads. OpenBLAS's would only spin beside them, and take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting garbage among modules, as they load and at exit, would take a fifth of one photo's time.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    prepare_output()
    console.start()
    try:
        sys.argv[1:] = normalised(sys.argv[1:])  # on Windows, typer expands *.jpg only in arguments that it finds there
        app(prog_name=name)  # typer itself exits quietly on a closed pipe
    except Error as error:
        console.log.error("%s", error)
        sys.exit(WRONG_CALL if isinstance(error, UsageError) else FAILED)
    except MemoryError:
        console.log.error("%s", OUT_OF_MEMORY)
        sys.exit(FAILED)
    except OSError as error:
        console.log.error("%s", error)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    sys.exit(0)
