import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from resrun.jobs.sinks import appending, journal
from resrun.models.formats.model_file import save_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.runtime import predictor
from tests.commands import call, finish, start
from tests.interrupting import interrupted_after
from tests.models.tiny import tiny_network

ODD_NAMES = ["=sum.png", *(['a\n"x",\r.png', os.fsdecode(b"a\xe9.png")] if sys.platform == "linux" else [])]


def add(*names):
    for name in names:
        random = np.random.default_rng(list(os.fsencode(name)))
        Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8)).save(Path("pictures", name), "png")


def rows(path):
    """Each row, in order of path, with probabilities to four places."""
    with open(path, encoding="utf-8", newline="") as file:
        if str(path).endswith(".jsonl"):
            found = [json.loads(line, parse_float=lambda text: round(float(text), 4)) for line in file]
        else:
            found = [row | {"probability": round(float(row["probability"] or 0), 4)} for row in csv.DictReader(file)]
    return sorted(found, key=lambda row: row["path"])


@pytest.fixture(params=["out.csv", "out.jsonl"])
def out(request):
    return Path(request.param)


@pytest.fixture
def classify(tiny_file, pictures, out):
    def run(*options, model=tiny_file, images="pictures", output=out):
        with mock.patch.object(predictor, "load_pixels", wraps=predictor.load_pixels) as decode:
            ending = call("classify", images, "--model", model, "--output", output, *options)
        ending.read = sorted(os.path.basename(each.args[0]) for each in decode.call_args_list)
        return ending

    return run


def plain_rows(classify, out, *options, **how):
    classify(*options, "--overwrite", output=f"plain{out.suffix}", **how)
    return rows(f"plain{out.suffix}")


def assert_refused(ending, out, before, message):
    assert (ending.status, out.read_bytes()) == (2, before), ending.err
    assert message in " ".join(ending.err.split())


def test_only_new_images_are_read_however_their_folder_is_named(classify, out):
    options = "--topk=2", "--min-probability=0.5"
    add(*ODD_NAMES)
    assert classify("--append", *options).status == 0
    before = out.read_bytes()
    add("0.png", "sub/z.png")
    assert classify("--append", *options).read == ["0.png", "z.png"]
    assert out.read_bytes().startswith(before)
    assert rows(out) == plain_rows(classify, out, *options)
    os.symlink("pictures", "link")
    for images in "./pictures/", os.path.abspath("pictures"), "link":
        ending = classify("--append", *options, images=images)
        assert (ending.status, ending.read) == (0, [])


def test_a_half_copied_image_is_tried_until_it_is_whole(classify, out):
    whole = Path("pictures/a.png").read_bytes()
    Path("pictures/a.png").write_bytes(whole[:200])
    assert classify("--append").status == 1
    before, ending = out.read_bytes(), classify("--append")
    assert (ending.status, ending.read, out.read_bytes()) == (1, ["a.png"], before)
    Path("pictures/a.png").write_bytes(whole)
    assert classify("--append").status == 0
    assert rows(out) == plain_rows(classify, out)
    assert classify("--append").read == []


@pytest.mark.parametrize("first", [["--append"], []], ids=["recorded", "plain"])
def test_another_model_or_other_settings_are_refused(classify, out, first):
    network = tiny_network()
    save_network(
        replace(network, weights=network.weights | {"fc.bias": network.weights["fc.bias"] * 1.05}), "near.safetensors"
    )
    save_network(replace(network, classes=("x", "y", "z")), "renamed.safetensors")
    classify(*first)
    before = out.read_bytes()
    add("new.png")
    for model in "near.safetensors", "renamed.safetensors":
        assert_refused(classify("--append", model=model), out, before, "cannot append")
    for option in "--topk=2", "--min-probability=0.99", "--fit=squash":
        assert_refused(classify("--append", option), out, before, "cannot append")
    save_network(network, "moved.safetensors")
    assert classify("--append", model="moved.safetensors").status == 0
    assert rows(out) == plain_rows(classify, out)


def test_a_record_does_not_vouch_for_the_text_that_replaced_its_own(classify, out):
    save_network(tiny_network(seed=1), "other.safetensors")
    classify("--append")
    classify("--overwrite", model="other.safetensors")
    assert_refused(classify("--append"), out, out.read_bytes(), "another result")
    assert classify("--append", model="other.safetensors").status == 0


@pytest.mark.parametrize(("first", "status"), [(["--append"], 0), ([], 2)], ids=["recorded", "plain"])
def test_earlier_images_may_be_gone_only_with_a_record(classify, out, first, status):
    classify(*first)
    shutil.rmtree("pictures")
    os.mkdir("pictures")
    add("new.png")
    assert (classify("--append").status, len(rows(out))) == (status, 5 if status else 6)


@pytest.mark.parametrize("several_labels", [False, True])
def test_the_text_may_be_cut_anywhere(classify, out, tiny_file, several_labels):
    save_network(replace(tiny_network(), task=MULTI_LABEL, thresholds=(0.01,) * 3), "tags.safetensors")
    options, how = ([], {"model": "tags.safetensors"}) if several_labels else (["--topk=3"], {})
    with interrupted_after(1):
        assert classify("--append", *options, **how).status == 130
    record = appending.record_of(out).read_bytes()
    classify("--append", *options, **how)
    whole, expected = out.read_bytes(), rows(out)
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in 0, 4, ends[0], ends[1], ends[-2], ends[-2] + 9, len(whole) - 1:
        out.write_bytes(whole[:size])
        appending.record_of(out).write_bytes(record)
        assert classify("--append", *options, **how).status == 0
        assert rows(out) == expected


@pytest.mark.parametrize("replaced", range(5))
def test_a_kill_before_any_file_is_replaced_loses_nothing(classify, out, replaced):
    Path("pictures/late.png").touch()
    classify("--append")
    add("late.png")
    expected, calls = plain_rows(classify, out), iter(range(99))

    def dying(draft, target):
        if next(calls) == replaced:
            raise KeyboardInterrupt
        return os.replace(draft, target)

    with mock.patch.object(Path, "replace", dying):
        assert classify("--append").status == (130 if replaced < 4 else 0)
    Path("pictures/a.png").write_bytes(Path("pictures/c.png").read_bytes())  # so that only the record can vouch
    assert classify("--append").status == 0
    assert rows(out) == expected


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
@pytest.mark.parametrize("out", [Path("out.csv")])
def test_a_second_run_is_refused_and_a_killed_one_is_carried_on(classify, out, tiny_file):
    add(*(f"{number}.png" for number in range(200)))
    arguments = "classify", "pictures", "-", "--model", tiny_file, "--output", out, "--append", "--topk=3"
    with start(*arguments, stdin=subprocess.PIPE) as run:
        print("pictures/a.png", file=run.stdin, flush=True)  # and no end, so that the run cannot finish
        while run.poll() is None and not (out.exists() and out.stat().st_size > 500):
            time.sleep(0.001)
        run.send_signal(signal.SIGSTOP)
        ending = classify("--append", "--topk=3")
        run.kill()
        assert finish(run).status == -signal.SIGKILL
    assert (ending.status, "another run" in ending.err) == (1, True)
    assert classify("--append", "--topk=3").status == 0
    assert [row["path"] for row in rows(out)] == [row["path"] for row in plain_rows(classify, out, "--topk=3")]


def test_an_interrupted_plain_run_is_taken_over(classify, out):
    with interrupted_after(2):
        classify()
    add("0.png")  # --resume refuses a folder that has changed
    assert classify("--append").status == 0
    assert not journal.journal_of(out).exists()
    assert rows(out) == plain_rows(classify, out)


@pytest.mark.parametrize("text", ["my notes", "path,label\na.png,cat\n", '{"path": "a.png"}\n', "[1]\n"])
def test_another_programs_file_is_left_alone(classify, out, text):
    out.write_text(text)
    assert_refused(classify("--append"), out, text.encode(), "cannot append")


def test_relative_paths_are_not_mixed_with_another_folders(classify, out, monkeypatch):
    classify("--append")
    shutil.copytree("pictures", "elsewhere/pictures")
    out = out.absolute()
    monkeypatch.chdir("elsewhere")
    assert_refused(classify("--append", output=out), out, out.read_bytes(), f"relative to {out.parent}")


def test_new_images_are_sorted_and_the_report_covers_all(classify):
    options = "--append", "--sort-into=sorted", "--report=page.html"
    classify(*options)
    next(Path("sorted").glob("*/a.png")).unlink()
    add("new.png")
    assert classify(*options).status == 0
    assert sorted(each.name for each in Path("sorted").glob("*/*")) == ["b.jpg", "c.png", "d.png", "e.bmp", "new.png"]
    page = Path("page.html").read_text(encoding="utf-8")
    assert all(name in page for name in ("a.png", "e.bmp", "new.png"))


@pytest.mark.parametrize("options", [[], ["--output=out.txt"], ["--output=out.csv", "--overwrite"]])
def test_a_wrong_call_is_refused(tiny_file, pictures, options):
    ending = call("classify", pictures, "--model", tiny_file, "--append", *options)
    assert (ending.status, "--append" in ending.err, os.listdir()) == (2, True, ["pictures"])


@pytest.mark.parametrize("options", [[], ["--topk=2", "--min-probability=0.99"], ["--min-probability=0.01"]])
def test_a_last_row_that_an_editor_saved_without_its_line_end_is_kept(classify, out, options):
    classify("--append", *options)
    before = out.read_bytes()
    out.write_bytes(before[:-1])
    add("new.png")
    assert classify("--append", *options, images="pictures/new.png").status == 0
    assert out.read_bytes().startswith(before)
    assert rows(out) == plain_rows(classify, out, *options)


def test_an_output_may_be_moved_away_from_its_images(classify, out):
    classify("--append")
    os.mkdir("results")
    for path in out, appending.record_of(out):
        shutil.move(path, "results")
    add("new.png")
    assert classify("--append", output="results" / out).status == 0
    assert rows("results" / out) == plain_rows(classify, out)


@pytest.mark.parametrize("out", [Path("out.csv")])
def test_windows_line_ends_are_named(classify, out):
    classify("--append")
    out.write_bytes(out.read_bytes().replace(b"\n", b"\r\n"))
    assert_refused(classify("--append"), out, out.read_bytes(), "Windows line ends")
