"""The commands' entry points, and how each outcome becomes an exit status."""

import atexit
import gc
import os
import sys
from typing import NoReturn

import typer

from resrun.cli import console, glow
from resrun.cli.commands import COMMANDS
from resrun.cli.declaring import FAILED, INTERRUPTED, WRONG_CALL, Version
from resrun.errors import Error, UsageError
from resrun.jobs.launching import prepare_output
from resrun.system.machine import OUT_OF_MEMORY

# What other tools call our commands.
SYNONYMS = {"predict": "classify", "infer": "classify", "fit": "train"} | dict.fromkeys(
    ("val", "validate", "eval", "test"), "evaluate"
)
OBJECTS_BETWEEN_COLLECTIONS = 5000


def resrun() -> NoReturn:
    _run("resrun")


def resnet_runtime() -> NoReturn:
    _run("resnet-runtime", "classify")


def resnet_training() -> NoReturn:
    _run("resnet-training", "train")


def _overview(version: Version = False) -> None:
    """Classify images, and train ResNet, ResNeXt and their descendants, on ordinary CPUs."""


def build_app(only: str | None, first_word: str = "") -> typer.Typer:
    """With `only`, that command is the whole program. If the `first_word` is a command, the others are not built."""
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings=settings, pretty_exceptions_enable=False
    )
    if not only:
        app.callback()(_overview)
    for name in [only] if only else [first_word] if first_word in COMMANDS else COMMANDS:
        COMMANDS[name].add_to(app)
    return app


def _run(program: str, only: str | None = None) -> NoReturn:
    # The kernels bring their own threads. OpenBLAS's would only spin beside them, and take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting garbage among modules, as they load and at exit, would take a fifth of one photo's time.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    console.replace_closed_streams()
    prepare_output()
    console.start()
    try:
        first_word, has_one_dash = "".join(sys.argv[1:2]), glow.has_one_dash(sys.argv[1:])
        if not only and first_word in SYNONYMS:
            raise UsageError(f"there is no command {first_word!r}. Did you mean {SYNONYMS[first_word]!r}?")
        # On Windows, typer expands *.jpg only in arguments that it finds in sys.argv.
        sys.argv[1:] = glow.normalised(sys.argv[1:] or ["--help"] * (not only))
        try:
            status = build_app(only, first_word)(prog_name=program, standalone_mode=False, obj=has_one_dash)
        finally:
            console.flush_results()
        sys.exit(status or 0)
    except typer.TyperException as error:
        command = f"{program} {first_word}" if not only and first_word in COMMANDS else program
        console.log.error("%s\nSee %s --help.", error.format_message(), command)
        sys.exit(WRONG_CALL)
    except BrokenPipeError:
        sys.exit(FAILED)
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
