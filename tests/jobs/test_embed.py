import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import resrun
from tests.commands import call, finish, start
from tests.interrupting import interrupted_after

ARRAY, PATHS = Path("embeddings.npy"), Path("embeddings.paths.txt")


@pytest.fixture
def embed(tiny_file, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: call("embed", "--model", tiny_file, *arguments)


def written():
    return np.load(ARRAY), PATHS.read_text(encoding="utf-8").splitlines()


def test_rows_and_paths_stay_aligned_past_a_bad_image(embed, tiny_file, pictures):
    (pictures / "b-bad.png").write_text("not a picture")
    ending = embed("pictures", "--fit=crop", "--image-size=40")
    rows, paths = written()
    assert (ending.status, ending.out, len(paths)) == (1, "", 5)
    assert "b-bad.png" in ending.err
    np.testing.assert_array_equal(rows, resrun.load(tiny_file).embed(paths, fit="crop", image_size=40), strict=True)
    np.save("numpy.npy", rows)
    assert ARRAY.read_bytes() == Path("numpy.npy").read_bytes()
    assert sorted(os.listdir()) == [ARRAY.name, PATHS.name, "numpy.npy", "pictures"]


def test_a_list_and_a_run_with_no_good_image(embed):
    Path("list.txt").write_text("pictures/c.png,1\npictures/a.png,0\n")
    assert embed("--list=list.txt").status == 0
    rows, paths = written()
    assert paths == ["pictures/c.png", "pictures/a.png"]
    Path("bad.png").touch()
    assert embed("bad.png", "--overwrite").status == 1
    assert (written()[0].shape, written()[1]) == ((0, rows.shape[1]), [])


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse these names")
def test_an_awkward_name_takes_one_line(embed):
    names = ["a\nb\u2028.png", os.fsdecode(b"caf\xe9.png")]
    embed(*(shutil.copy("pictures/c.png", name) for name in names))
    assert written()[1] == ["a\\nb\\u2028.png", "caf\\xe9.png"]


@pytest.mark.parametrize("mine", [ARRAY, PATHS])
def test_neither_file_is_replaced_unasked(embed, mine):
    mine.write_text("mine")
    assert [embed("pictures", *flags).status for flags in ([], ["--resume"])] == [2, 2]
    assert embed("pictures", "--overwrite", "--model=no.safetensors").status == 1
    assert mine.read_text() == "mine"
    assert embed("pictures", "--overwrite").status == 0
    assert list(map(len, written())) == [5, 5]


def test_an_interrupted_run_loads_and_resumes(embed, pictures):
    (pictures / "b-bad.png").touch()
    embed("pictures")
    whole, (rows, paths) = (ARRAY.read_bytes(), PATHS.read_bytes()), written()
    with interrupted_after(3):
        assert embed("pictures", "--overwrite").status == 130
    np.testing.assert_array_equal(written()[0], rows[:2])
    assert written()[1] == paths[:2]
    assert "--fit was pad" in embed("pictures", "--resume", "--fit=crop").err
    part = ARRAY.read_bytes()
    for damaged in part[:-1], b"", b"x" * len(part):
        ARRAY.write_bytes(damaged)
        assert "no longer holds the 2 rows" in embed("pictures", "--resume").err
    ARRAY.write_bytes(part + b"torn")
    PATHS.rename("away")
    assert "paths.txt is missing" in embed("pictures", "--resume").err
    PATHS.write_bytes(Path("away").read_bytes() + b"torn")
    assert embed("pictures", "--resume").status == 1
    assert (ARRAY.read_bytes(), PATHS.read_bytes()) == whole


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_then_kill_9(embed, tiny_file):
    Path("list.txt").write_text("pictures/b.jpg\npictures/c.png\npictures/sub/e.bmp\n" * 200)
    embed("--list=list.txt", "--output=whole.npy")
    whole = np.load("whole.npy")
    for number, share in (signal.SIGINT, 0.1), (signal.SIGKILL, 0.4):
        process = start("embed", "--list=list.txt", "--model", tiny_file, "--resume")
        while process.poll() is None and not (ARRAY.exists() and ARRAY.stat().st_size > share * whole.nbytes):
            time.sleep(0.001)
        process.send_signal(number)
        finish(process)
        rows, paths = written()
        assert 0 < len(rows) < len(whole)
        assert len(paths) - len(rows) in ((0,) if number == signal.SIGINT else (0, 1))
        np.testing.assert_array_equal(rows, whole[: len(rows)])
    assert embed("--list=list.txt", "--resume").status == 0
    assert ARRAY.read_bytes() == Path("whole.npy").read_bytes()
    assert PATHS.read_bytes() == Path("whole.paths.txt").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give the images to embed"),
        (["pictures", "--output=out.csv"], 2, "must end in .npy"),
        (["pictures", "--output=no/out.npy"], 1, "no folder"),
        (["--list=embeddings.paths.txt", "--overwrite"], 2, "one of this run's inputs"),
        (["pictures", "--output=e.npy", "--memory=10MB"], 1, "needs at least"),
    ],
)
def test_mistakes_are_explained(embed, arguments, status, message):
    if arguments:
        PATHS.write_text("pictures/a.png\n")
    ending = embed(*arguments)
    assert ending.status == status
    assert message in ending.err
