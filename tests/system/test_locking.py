import errno
import os
from pathlib import Path

import pytest

from tests.commands import call

fcntl = pytest.importorskip("fcntl")


def failing_with(number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    return flock


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_outputs(number, start_file, stripes, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(number))
    sorting = call("classify", stripes, "--model", start_file, "--output=out.csv", "--sort-into=sorted")
    training = call("train", stripes, "--model", start_file, "--epochs=0")
    assert (sorting.status, training.status) == (0, 0), sorting.err + training.err
    assert number == errno.ENOSYS or "no file locks" in training.err  # for ENOSYS, filelock has another kind
    assert len(Path("out.csv").read_text().splitlines()) == 61
    assert sorted(os.listdir()) == ["model.history.csv", "model.safetensors", "out.csv", "sorted"]


def test_another_fault_in_locking_is_an_error(start_file, stripes, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.EIO))
    ending = call("classify", stripes, "--model", start_file, "--output=out.csv")
    assert (ending.status, Path("out.csv").exists()) == (1, False)
