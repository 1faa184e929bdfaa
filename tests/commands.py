"""Running the commands as a user does: in this process, or in one of their own."""

import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from unittest import mock

from resrun.cli import main

# A child that is forked from pytest would report pytest's peak as its own, so a small process starts the command.
_MEASURE = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


@dataclass
class Ending:
    status: int
    out: str
    err: str
    peak: int = 0


def call(*arguments, entry=main.resrun):
    out, err, log = StringIO(), StringIO(), logging.getLogger("resrun")
    with (
        mock.patch.object(sys, "argv", ["resrun", *map(str, arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=True),
        mock.patch.dict(os.environ),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            entry()
        except SystemExit as ending:
            return Ending(ending.code, out.getvalue(), err.getvalue())
        finally:
            log.setLevel(logging.NOTSET)


def command(*arguments):
    return [sys.executable, "-m", "resrun", *map(str, arguments)]


def start(*arguments, env=None, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command(*arguments), env=os.environ | (env or {}), **(pipes | settings))


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=300)
    assert "Traceback" not in err, err
    return Ending(process.returncode, out, err)


def measure(*arguments, env=None):
    """Run a command, and take its peak resident memory from outside."""
    launcher = [sys.executable, "-c", _MEASURE, *command(*arguments)]
    done = subprocess.run(launcher, capture_output=True, text=True, env=os.environ | (env or {}))
    out, _, peak = done.stdout.rstrip().rpartition("\n")
    return Ending(done.returncode, out, done.stderr, int(peak))
