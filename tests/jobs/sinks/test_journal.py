import os
import shutil
import signal
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from resrun.jobs.sinks.journal import journal_of
from resrun.models.formats.model_file import save_network
from tests.commands import call, finish, start
from tests.interrupting import interrupted_after
from tests.models.tiny import tiny_network

FORMATS = "table", "glow", "csv", "jsonl"


@pytest.fixture
def classify(tiny_file, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "0-bad.png", "b-bad.png", "sub/z-bad.png":
        (pictures / name).write_text("not a picture")
    if sys.platform == "linux":
        for name in 'a\n(1) "x",\r.png', os.fsdecode(b"a\xe9.png"):
            shutil.copy(pictures / "b.jpg", pictures / name)
    return lambda *arguments: call("classify", "pictures", "--model", tiny_file, "--topk=3", "--output=out", *arguments)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("format", FORMATS)
def test_either_file_may_be_cut_anywhere(classify, out, format):
    flags = "--format", format, "--min-probability=0.5"
    assert classify(*flags).status == 1
    whole = out.read_bytes()
    with interrupted_after(7):
        assert classify(*flags, "--overwrite").status == 130
    text, journal = out.read_bytes(), journal_of(out).read_bytes()
    assert 0 < len(text) < len(whole)
    entries, rng = journal.index(b"\n") + 1, np.random.default_rng(0)
    cuts = [(len(text), len(journal)), (0, len(journal)), (5, entries), (len(whole) - 1, len(journal) - 1)]
    cuts += [(rng.integers(len(whole)), rng.integers(entries, len(journal))) for _ in range(4)]
    for text_size, journal_size in cuts:
        out.write_bytes(whole[:text_size])
        journal_of(out).write_bytes(journal[:journal_size])
        ending = classify(*flags, "--resume")
        assert (ending.status, ending.err.count("bad.png: ")) == (1, 3)
        assert out.read_bytes() == whole
        assert sorted(os.listdir()) == ["out", "pictures"]


def test_a_csv_that_was_begun_without_reasons_is_finished_without(classify, out, monkeypatch):
    flags = "--format=csv", "--min-probability=0.5"
    with monkeypatch.context() as release:
        release.setattr("resrun.jobs.classify.JUDGED_COLUMNS", ("unsure",))
        classify(*flags)
        whole = out.read_bytes()
        with interrupted_after(4):
            classify(*flags, "--overwrite")
    assert "Resuming after 4" in classify(*flags, "--resume").err
    assert out.read_bytes() == whole


def test_only_the_rest_is_computed_and_earlier_failures_count(classify, pictures, tmp_path):
    (pictures / "sub" / "z-bad.png").unlink()
    with interrupted_after(3):
        assert "Give --resume" in classify().err
    with interrupted_after(3):
        assert "Resuming after 3 images" in classify("--resume", "--threads=1").err
    ending = classify("--resume", "--format=table", "--batch-size=2", "--trace-path=trace")
    total = sum(path.is_file() for path in pictures.rglob("*"))
    assert (ending.status, (tmp_path / "trace").read_text().count('"decode"')) == (1, total - 6)
    assert f"Classified {total - 2} of {total}" in ending.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--topk=2"], "--topk was 3 and is now 2"),
        (["--format=csv"], "--format was table and is now csv"),
        (["--min-probability=0.3"], "--min-probability was not given and is now 0.3"),
        (["--sort-into=sorted"], "--sort-into was not given"),
        (["--fit=crop"], "--fit was pad"),
        (["--image-size=40"], "--image-size was 32"),
        (["--mean=0.1"], "--mean was"),
        (["--precision=bfloat16"], "--precision bfloat16 was not given and is now given"),
        (["--exact-jpeg"], "--exact-jpeg was not given and is now given"),
        (["--model=other.safetensors"], "the model's checksum"),
        (["--model=renamed.safetensors"], "the class names' checksum"),
        (["--max-images=2", "--format=table"], "more images than the 2"),
        (lambda: os.remove("pictures/a.png"), "the inputs have changed"),
        (lambda: shutil.copy("pictures/a.png", "pictures/1.png"), "image 2 was not pictures/1.png"),
        (lambda: shutil.copy("pictures/b.jpg", "pictures/a.png"), "a.png has changed"),
        (lambda: shutil.copy("pictures/a.png", "pictures/0-bad.png"), "0-bad.png has changed"),
        (lambda: shutil.copy("pictures/a.png", "out"), "out has been edited"),
        (lambda: shutil.copy("pictures/a.png", "out.resume"), "out.resume is damaged"),
    ],
)
def test_another_job_is_refused_and_nothing_is_lost(classify, out, change, cause):
    save_network(tiny_network(seed=1), "other.safetensors")
    save_network(replace(tiny_network(), classes=("a", "b", "c")), "renamed.safetensors")
    with interrupted_after(4):
        classify()
    if callable(change):
        change()
    before = out.read_bytes(), journal_of(out).read_bytes()
    ending = classify("--resume", *([] if callable(change) else change))
    assert ending.status == 2
    assert cause in ending.err
    assert (out.read_bytes(), journal_of(out).read_bytes()) == before


def test_a_moved_model_and_changes_to_images_still_to_come_are_taken(classify, tiny_file, pictures, out):
    with interrupted_after(2):
        classify()
    (pictures / "c.png").rename(pictures / "z.png")
    classify("--resume", "--model", shutil.copy(tiny_file, "moved.safetensors"))
    resumed = out.read_bytes()
    classify("--overwrite")
    assert resumed == out.read_bytes()


def test_a_later_release_carries_on(classify, out, monkeypatch):
    with interrupted_after(2):
        classify()
    monkeypatch.setattr("resrun.jobs.sinks.journal.__version__", "9.0.0")
    classify("--resume")
    resumed = out.read_bytes()
    classify("--overwrite")
    assert resumed == out.read_bytes()


def test_resume_starts_a_run_but_replaces_no_finished_one(classify, tiny_file, out):
    with interrupted_after(2):
        assert classify("--resume").status == 130
    assert "is an unfinished run: give --resume" in classify().err
    classify("--resume")
    whole, ending = out.read_bytes(), classify("--resume")
    assert (ending.status, out.read_bytes()) == (2, whole)
    assert "its run finished" in ending.err
    assert "--resume needs the --output" in call("classify", "pictures", "--model", tiny_file, "--resume").err


def test_a_device_needs_no_journal(classify):
    assert "Classified" in classify("--output", os.devnull).err
    assert classify("--output", os.devnull, "--resume").status == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_kill_9_twice_while_sorting(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for number in range(900):
        os.makedirs(f"in/{number // 30}", exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).save(f"in/{number // 30}/{number % 30}.png")
    job = "classify", "in", "--model", tiny_file, "--topk=3"
    call(*job, "--output=whole.csv", "--sort-into=whole")
    whole, out = (tmp_path / "whole.csv").read_bytes(), tmp_path / "out.csv"
    job += "--output=out.csv", "--sort-into=sorted", "--resume"
    for share in 0.1, 0.4:
        process = start(*job)
        while process.poll() is None and not (out.exists() and out.stat().st_size > share * len(whole)):
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        rival = call(*job)
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        assert "another run is writing out.csv" in rival.err
        assert out.stat().st_size < len(whole)
    assert call(*job).status == 0
    assert out.read_bytes() == whole
    first, second = (
        {path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}
        for folder in (tmp_path / "whole", tmp_path / "sorted")
    )
    assert first == second
    assert sum(content is not True for content in first.values()) == 900 + 1  # and the manifest
