"""A run can be killed at any moment, and loses nothing."""

import gc
import os
import shutil
import sys
from itertools import count
from pathlib import Path
from unittest import mock

import psutil
import pytest

import resrun
from tests.commands import call
from tests.training.stripes import write_images

OUTPUT = Path("out/m.safetensors")
KILLED = 137
CHANGES = "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate"


def command(stripes, *more):
    """Every phase has work to do, and the output is the run's own input."""
    settings = "--epochs=2", "--blend=0.25", "--no-freeze-bn", "--val-split=0.4", "--threads=1", "--report=out/r.html"
    return "train", stripes, "--model", OUTPUT, "--output", OUTPUT, *settings, *more


def run_until(operation, arguments):
    """In a child that dies, with no clean-up, just before this many changes to the output's folder."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    operations = count(1)

    def dying(event, details):
        is_change = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(operations) == operation:
            os._exit(KILLED)

    sys.addaudithook(dying)
    try:
        os._exit(call(*arguments).status)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_that_is_killed_at_any_file_operation_resumes_to_the_same_bytes(start_file, tmp_path):
    stripes = write_images(tmp_path / "stripes", 8, seed=0)  # few, since the run is repeated for each operation

    def begin():
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        shutil.copy(start_file, OUTPUT)

    begin()
    assert call(*command(stripes, "--overwrite")).status == 0
    old, finished, states = start_file.read_bytes(), OUTPUT.read_bytes(), set()
    for operation in count(1):
        begin()
        if (status := run_until(operation, command(stripes, "--overwrite"))) != KILLED:
            break
        assert OUTPUT.read_bytes() in (old, finished), operation
        states.add((OUTPUT.read_bytes() == old, Path("out/m.checkpoint.safetensors").exists()))
        has_ended = OUTPUT.read_bytes() == finished and not Path("out/m.checkpoint.safetensors").exists()
        ending = call(*command(stripes, "--resume", *["--overwrite"] * (not has_ended)))
        assert ending.status == 2 * has_ended, (operation, ending.err)
        assert OUTPUT.read_bytes() == finished, operation
        assert Path("out/r.html").exists()
        assert has_ended or sorted(os.listdir("out")) == ["m.history.csv", "m.safetensors", "r.html"], operation
    assert (status, len(states)) == (0, 4)


def test_a_failed_run_keeps_the_old_model_and_its_history(stripes, start_file):
    path = resrun.train(stripes, start_file, epochs=0).path
    before = path.read_bytes(), Path("model.history.csv").read_bytes()
    with pytest.raises(resrun.TrainingError):
        resrun.train(stripes, start_file, lr=1e12, output=path, overwrite=True)
    assert (path.read_bytes(), Path("model.history.csv").read_bytes()) == before


def test_a_time_limit_keeps_the_old_model_too(stripes, start_file):
    job = {"data": stripes, "output": shutil.copy(start_file, "m.safetensors"), "epochs": 1}
    stopped = resrun.train(model="m.safetensors", overwrite=True, time_limit=0, **job)
    assert Path("m.safetensors").read_bytes() == start_file.read_bytes()
    assert resrun.load(stopped.path).classes == stopped.model.classes != tuple("abcd")
    with pytest.raises(resrun.UsageError, match="Rename that file"):
        resrun.train(model=stopped.path, overwrite=True, **job)
    assert resrun.train(resume=True, **job).path == Path("m.safetensors")


def test_no_file_is_open_when_it_is_replaced_or_removed(stripes, start_file, request):
    """Windows refuses either. The garbage collector is off, so that a reference cycle cannot pass by luck."""
    gc.disable()
    request.addfinalizer(gc.enable)

    def checked(change):
        def changing(*paths, **options):
            held = {file.path for file in psutil.Process().open_files() if file.path.endswith(".safetensors")}
            assert os.path.realpath(paths[-1]) not in held
            return change(*paths, **options)

        return changing

    os.mkdir("out")
    shutil.copy(start_file, OUTPUT)
    with mock.patch.multiple(os, replace=checked(os.replace), unlink=checked(os.unlink)):
        assert call(*command(stripes, "--overwrite", "--time-limit=0s")).status == 0
        assert call(*command(stripes, "--resume")).status == 0


def test_a_run_that_stops_at_its_statistics_keeps_those_of_all_the_heads_images(stripes, start_file):
    with mock.patch("resrun.training.head.MOST_OOD_IMAGES", 20):
        unbroken = resrun.train(stripes, start_file, epochs=1, freeze_bn=False, output="unbroken.safetensors")
        stop = mock.patch("resrun.training.finishing.with_statistics", side_effect=KeyboardInterrupt)
        with stop, pytest.raises(KeyboardInterrupt):
            resrun.train(stripes, start_file, epochs=1, freeze_bn=False)
        assert resrun.train(stripes, resume=True).path.read_bytes() == unbroken.path.read_bytes()
