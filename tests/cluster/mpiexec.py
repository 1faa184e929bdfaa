"""Starting ranks with the real mpiexec."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.commands import command, finish
from tests.conftest import skip_or_fail


def launch(*ranks, flags=(), env=None):
    """Each of `ranks` is a whole command line, after any flags for mpiexec that are that rank's own."""
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        skip_or_fail("needs mpiexec, which the mpich package brings")
    line = [str(word) for rank in ranks for word in (":", "-n", 1, *rank)][1:]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"MPIEXEC_TIMEOUT": "200"} | (env or {})  # so that a hang leaves no ranks behind
    return subprocess.Popen([mpiexec, *flags, *line], env=env, text=True, **pipes)


def start(count, *arguments, **settings):
    return launch(*[command(*arguments)] * count, **settings)


def run(count, *arguments, stdin=None):
    return finish(start(count, *arguments), stdin)


def process_of(mpiexec, rank):
    children = psutil.Process(mpiexec.pid).children(recursive=True)
    return next(child for child in children if child.environ().get("PMI_RANK") == str(rank))
