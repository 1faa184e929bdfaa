"""The commands' entry points, and how each kind of ending becomes an exit status."""

import atexit
import gc
import os
import sys
from typing import NoReturn

import click

from resrun.cli import commands, console
from resrun.cli.declaring import FAILED, INTERRUPTED, SETTINGS, WRONG_CALL, with_version
from resrun.cli.glow import normalised
from resrun.errors import Error, UsageError
from resrun.jobs.launching import prepare_output
from resrun.system.machine import OUT_OF_MEMORY

OBJECTS_BETWEEN_COLLECTIONS = 5000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of their use, where click sorts them


def resrun() -> NoReturn:
    purpose = "Classify images and train ResNet and ResNeXt models on ordinary CPUs."
    _run(with_version(_Commands(commands=commands.COMMANDS, help=purpose, context_settings=SETTINGS)), "resrun")


def resnet_runtime() -> NoReturn:
    _run(commands.classify, "resnet-runtime")


def resnet_training() -> NoReturn:
    _run(commands.train, "resnet-training")


def _run(command: click.Command, name: str) -> NoReturn:
    # The kernels bring their own threads. OpenBLAS's would only spin beside them, and take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting garbage among modules, as they load and at exit, would take a fifth of one photo's time.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    console.replace_closed_streams()
    prepare_output()
    console.start()
    try:
        sys.argv[1:] = normalised(sys.argv[1:])  # on Windows, click expands *.jpg only in arguments that it finds there
        try:
            command.main(prog_name=name)  # click itself exits
        finally:
            console.flush_results()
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
