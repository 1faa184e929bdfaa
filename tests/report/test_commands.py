"""`--report`, as far as it can be checked without a browser."""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.report import pictures as second_look
from resrun.runtime import predictor
from resrun.training import run
from tests.commands import call, finish, measure, start
from tests.interrupting import interrupted_after
from tests.report.pages import Page, write_blotches, write_list, write_model
from tests.training.stripes import write_images, write_start_model

REPORT = Path("r.html")


@pytest.fixture
def classify(tmp_path):
    write_blotches(tmp_path / "photos", 12)
    model = write_model(tmp_path / "m.safetensors", "abcde")
    return lambda *flags: call("classify", "photos", "--model", model, "--format=jsonl", *flags)


def test_classify_shows_what_it_prints(classify):
    Path("photos/bad.png").write_text("no picture")
    flags = "--topk=2", "--min-probability=0.5"
    ending, plain = classify(*flags, "--report", REPORT), classify(*flags)
    assert (ending.status, ending.out) == (1, plain.out)
    *rows, bad = map(json.loads, ending.out.splitlines())
    page = Page(REPORT)
    assert {row["unsure"] for row in rows} == {False, True}
    for row, card in zip(rows, page.cards, strict=True):
        guesses = [text for p in row["predictions"] for text in (p["label"], f"{p['probability']:.1%}")]
        assert card.texts == [*guesses, *["unsure: below 50%"] * row["unsure"], row["path"]]
    assert [page.by_id[name] for name in ("images", "flagged", "failed")] == ["12", str(ending.out.count("true")), "1"]
    assert f"{bad['path']} {bad['error']}" in page.text


def test_the_same_job_gives_the_same_bytes(classify):
    classify("--report=a.html", "--threads=1")
    classify("--report=b.html", "--threads=2", "--batch-size=5")
    assert Path("a.html").read_bytes() == Path("b.html").read_bytes()


def test_a_resumed_job_has_the_whole_jobs_page_even_if_it_stopped_while_writing_it(classify):
    classify("--report=whole.html", "--min-probability=0.5")
    flags = "--output=out", "--report", REPORT, "--min-probability=0.5"
    with interrupted_after(5):
        assert classify(*flags).status == 130
    with mock.patch.object(second_look.Pictures, "__iter__", side_effect=KeyboardInterrupt):
        assert classify(*flags, "--resume").status == 130
    assert sorted(os.listdir()) == ["m.safetensors", "out", "out.resume", "photos", "whole.html"]
    assert classify(*flags, "--resume").status == 0
    resumed, whole = Page(REPORT), Page(Path("whole.html"))
    assert "resumed after 12 images" in resumed.text
    assert resumed.tables == whole.tables
    assert [card.texts for card in resumed.cards] == [card.texts for card in whole.cards]


@pytest.mark.parametrize("command", ["classify", "evaluate"])
@pytest.mark.parametrize("neck", [False, True])
def test_kept_pictures_spare_the_second_pass_and_give_its_page(tmp_path, monkeypatch, command, neck):
    nn, images = resrun.nn, write_blotches(tmp_path / "photos", 12)
    head = [nn.Linear(6, 6), nn.ReLU()] * neck + [nn.Linear(6, 3)]
    net = nn.Sequential(nn.Conv2d(3, 6, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)
    resrun.create(net, image_size=32, seed=0).save("m.safetensors")
    data = write_list(Path("list.txt"), images, [0, 1, 2] * 4) if command == "evaluate" else "photos"
    pages, decodes = [], []
    for kept in 12, 5, 0:
        monkeypatch.setattr(second_look, "MOST_KEPT", kept)
        with mock.patch.object(predictor, "load_pixels", wraps=predictor.load_pixels) as load:
            assert call(command, data, "--model=m.safetensors", "--threads=1", f"--report={kept}.html").status == 0
        pages.append(Path(f"{kept}.html").read_bytes())
        decodes.append(load.call_count - 12)
    assert pages[0] == pages[1] == pages[2]
    mistakes = [len(card.maps) == 2 for card in Page(Path("0.html")).cards]  # whose label needs a map too
    assert decodes == [sum(mistakes), sum(mistakes[:5]) + 7, 12]


def test_an_image_that_has_gone_since_keeps_its_card(classify, monkeypatch):
    monkeypatch.setattr(second_look, "MOST_KEPT", 0)
    look = second_look.Pictures.__iter__
    with mock.patch.object(second_look.Pictures, "__iter__", lambda self: os.remove("photos/1.png") or look(self)):
        assert classify("--report", REPORT).status == 0
    (card,) = (card for card in Page(REPORT).cards if not card.picture)
    assert (card.path, card.texts[0][:11]) == (os.path.join("photos", "1.png"), "No picture:")


def test_a_job_with_nothing_readable(tiny_file):
    for number in range(205):
        Path(f"{number}.png").touch()
    assert call("classify", ".", "--model", tiny_file, "--report", REPORT).status == 1
    page = Page(REPORT)
    assert (page.by_id["images"], page.by_id["failed"], page.tags.count("tr")) == ("0", "205", 201)
    assert "These are the first 200" in page.text


@pytest.mark.parametrize("command", ["classify", "evaluate", "train"])
def test_the_file_is_checked_before_anything_else(command):
    REPORT.write_text("mine")
    Path("folder.html").mkdir()
    refusals = {
        REPORT: (2, "exists; give --overwrite"),
        "folder.html": (2, "is a folder"),
        "r.csv": (2, "must end in .html"),
        "missing/r.html": (1, "there is no folder"),
    }
    for path, (status, words) in refusals.items():
        ending = call(command, "no-such-data", "--report", path)
        assert (ending.status, words in ending.err) == (status, True)
    assert "is one of this run's inputs" in call(command, REPORT, "--report", REPORT, "--overwrite").err
    if command != "train":
        assert "another of this run's outputs" in call(command, ".", "--report=x.html", "--output=./x.html").err
    if command != "evaluate":
        assert "r.html exists" in call(command, ".", "--report", REPORT, "--resume", "--output=out").err
    assert (REPORT.read_text(), sorted(os.listdir())) == ("mine", ["folder.html", "r.html"])


def test_a_failure_leaves_the_old_page(classify):
    REPORT.write_text("mine")
    with mock.patch.object(second_look.Pictures, "_second_pass", side_effect=OSError(28, "No space left on device")):
        ending = classify("--report", REPORT, "--overwrite")
    assert (ending.status, len(ending.out.splitlines()), REPORT.read_text()) == (1, 12, "mine")
    assert "cannot write r.html: No space left" in ending.err
    assert classify("--report", REPORT, "--overwrite").status == 0
    assert len(Page(REPORT).cards) == 12


def cells_of(page):
    return Counter((int(card["label"]), int(card["predicted"])) for card in page.cards)


def test_training_shows_the_saved_model_across_a_resume(tmp_path):
    data, val = write_images(tmp_path / "data", 12, 0), write_images(tmp_path / "val", 8, 1)
    (data / "down" / "bad.png").write_text("no picture")
    job = "train", data, "--val", val, "--model", write_start_model(tmp_path / "start.safetensors"), "--epochs=3"
    assert call(*job, "--time-limit=0s", "--report", REPORT).status == 0
    assert "stopped at its time limit" in Page(REPORT).text
    ending = call(*job, "--resume", "--report", REPORT)
    page, expected = Page(REPORT), resrun.evaluate(val, "model.safetensors")
    assert ending.out.splitlines()[-1] == f"Total accuracy: {100 * expected.top1:.2f}"
    assert (page.by_id["top1"], cells_of(page)) == (f"{expected.top1:.1%}", expected.confusions)
    assert (page.tags.count("svg"), page.tags.count("circle")) == (2, 2 * (4 + 3))
    assert "bad.png" in page.text
    assert "time limit" not in page.text


@pytest.mark.parametrize(("scores", "is_best"), [((0.8, 0.92, 0.9), False), ((0.8, 0.9, 0.9), True)])
def test_training_names_its_file_and_says_why_an_epoch_that_is_not_the_best_was_saved(tmp_path, scores, is_best):
    data, val = write_images(tmp_path / "data", 4, 0), write_images(tmp_path / "val", 8, 1)
    job = "train", data, "--val", val, "--model", write_start_model(tmp_path / "start.safetensors"), "--epochs=2"
    real, shares = run.score, iter(scores)
    with mock.patch.object(run, "score", lambda *a, **k: replace(real(*a, **k), top1=next(shares))):
        ending = call(*job, "--output=mine.safetensors", "--report", REPORT)
    why = "Epoch 2 is saved, though epoch 1 scored higher (top-1 92.0% against 90.0%): on 24 images that gap is within"
    assert "Model mine.safetensors (tiny)" in Page(REPORT).text
    for text in ending.err, Page(REPORT).text:
        assert "is saved, though" not in text if is_best else why in text


def test_the_worst_job_stays_under_20_megabytes(tmp_path):
    """Noise, the longest names, the characters that escaping lengthens most, and more of everything than is shown."""
    rng, folder = np.random.default_rng(0), tmp_path / ("'" * 200)
    folder.mkdir()
    Image.fromarray(rng.integers(0, 2, (160, 160, 3), np.uint8) * 255).save(folder / "noise.bmp")
    model = resrun.create(
        resrun.nn.Sequential(
            resrun.nn.Conv2d(3, 4, 10, 10),
            resrun.nn.AdaptiveAvgPool2d(1),
            resrun.nn.Flatten(),
            resrun.nn.Linear(4, 3000),
        ),
        ["'" * 150 + str(number) + "'" * 150 for number in range(3000)],
        image_size=160,
    )
    model.save("m.safetensors")
    (folder / "bad.bmp").touch()
    for number in range(3000):
        (folder / f"{number}.bmp").hardlink_to(folder / "noise.bmp")
    paths = [folder / f"{number}.bmp" for number in range(3000)] + [folder / "bad.bmp"] * 250
    data = write_list(Path("list.txt"), paths, [*range(3000), *[0] * 250])
    assert call("evaluate", data, "--model=m.safetensors", "--fit=squash", "--report", REPORT).status == 1
    page = Page(REPORT)
    assert 12e6 < REPORT.stat().st_size < 20e6
    assert (page.by_id["images"], len(page.cards), len(page.tables["classes"])) == ("3,000", 1000, 2500)
    assert "holds 1,000 of the 3,000 images" in page.text
    assert "Of the job's 3,000 classes, 2,500 are listed" in page.text
    assert sum(count for *_, count in page.tables["mistakes"]) + page.tables["mistakesLeftOut"] == 2999


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are measured on Linux")
def test_the_smallest_budget_holds_for_the_page_too(tmp_path):
    """The feature maps, which the job itself never copies out, are 17 MB each."""
    nn = resrun.nn
    net = nn.Sequential(nn.Conv2d(3, 64, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))
    resrun.create(net, image_size=256).save("m.safetensors")
    write_blotches(tmp_path / "photos", 12)
    job = "classify", "photos", "--model=m.safetensors", "--threads=2", "--report", REPORT, "--overwrite"
    least = int(re.search(r"needs at least (\d+)MB", finish(start(*job, "--memory=20MB")).err)[1])
    for megabytes, maps in (least, 0), (least + 100, 1):
        ending = measure(*job, f"--memory={megabytes}MB")
        assert (ending.status, ending.peak <= megabytes * 1e6) == (0, True)
        page = Page(REPORT)
        assert [(card.picture.size, len(card.maps)) for card in page.cards] == [((224, 224), maps)] * 12
        assert ("the memory budget has no room for them" in page.text) == (not maps)
