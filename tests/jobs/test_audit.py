import csv
import shutil
from dataclasses import astuple
from pathlib import Path

import pytest
from PIL import Image

import resrun
from tests.commands import call


@pytest.fixture
def flawed(stripes):
    folder = Path(shutil.copytree(stripes, "data"))
    (folder / "down/down3.png").rename(folder / "blank/=<b>wrong.png")
    shutil.copy(folder / "across/across1.png", folder / "across/copy.png")
    shutil.copy(folder / "across/across2.png", folder / "down/two labels.png")
    (folder / "down/broken.png").write_bytes(b"no picture")
    Image.new("RGB", (40, 40), "magenta").save(folder / "down/stray.png")
    Path("val/down").mkdir(parents=True)
    shutil.copy(folder / "down/down5.png", "val/down/leak.png")
    return folder


def test_each_kind_is_found(flawed, start_file):
    found = resrun.audit(flawed, start_file, val="val", precision="float32")  # random weights barely see the stray
    rows = {(Path(each.path).name, each.finding): (each.suggested, Path(each.other).name) for each in found}
    assert rows["=<b>wrong.png", "label"] == ("down", "")
    assert rows["copy.png", "duplicate"] == ("", "across1.png")
    assert rows["two labels.png", "duplicate"] == ("across", "across2.png")
    assert rows["down5.png", "leak"] == ("", "leak.png")
    assert rows["broken.png", "unreadable"] == rows["stray.png", "stray"] == ("", "")
    assert [each.finding for each in found].count("duplicate") == 2
    scores = [each.score for each in found if each.finding == "label"]
    assert scores == sorted(scores, reverse=True)


def test_the_command_writes_the_same_rows_and_a_page(flawed, start_file):
    before = {path: path.read_bytes() for path in flawed.glob("*/*")}
    job = "audit", flawed, "--model", start_file, "--val=val"
    assert call(*job, "--output=found.csv", "--report=found.html").status == 0
    header, *rows = csv.reader(Path("found.csv").read_text().splitlines())
    assert header == ["path", "label", "finding", "score", "suggested", "other"]
    assert rows == [list(map(str, astuple(each))) for each in resrun.audit(flawed, start_file, val="val")]
    page = Path("found.html").read_text()
    assert "=\\u003cb\\u003ewrong.png" in page
    pictured = {path for row in rows if row[2] != "unreadable" for path in (row[0], row[-1]) if path}
    assert page.count("data:image/jpeg") == len(pictured)
    assert "two labels.png" in call(*job).out
    assert call(*job, "--output=found.csv").status == 2
    assert before == {path: path.read_bytes() for path in flawed.glob("*/*")}


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_few_images_give_no_findings(stripes, start_file, count):
    paths = sorted(stripes.glob("*/*"))[:: 60 // count][:count]
    Path("list.txt").write_text("".join(f"{path},{number // 2}\n" for number, path in enumerate(paths)))
    assert resrun.audit("list.txt", start_file) == []


def test_a_small_class_is_not_doubted_for_its_size(stripes, start_file):
    paths = [*stripes.glob("across/*"), *stripes.glob("blank/*"), *sorted(stripes.glob("down/*"))[:3]]
    Path("list.txt").write_text("".join(f"{path},{path.parent.name}\n" for path in sorted(paths)))
    assert [each for each in resrun.audit("list.txt", start_file) if each.finding == "label"] == []


def test_a_class_too_small_to_judge_is_named_and_not_flagged_until_it_has_enough(flawed, start_file, caplog):
    def judged(count):
        paths = [*flawed.glob("across/a*"), *flawed.glob("blank/b*"), *sorted(flawed.glob("down/down*"))[: count - 2]]
        Path("list.txt").write_text("".join(f"{path},{path.parent.name}\n" for path in sorted(paths + planted)))
        found = resrun.audit("list.txt", start_file)
        return {(Path(each.path).name, each.finding) for each in found if each.label == "down"}

    planted = [(flawed / "across/across0.png").rename(flawed / "down/wrong.png"), flawed / "down/stray.png"]
    assert judged(8) == set()
    assert "too small to judge, so no wrong label or stray is reported in them: down (8). Each needs 9" in caplog.text
    assert "too small to judge" in call("audit", "list.txt", "--model", start_file, "--quiet").err
    caplog.clear()
    assert judged(9) >= {("wrong.png", "label"), ("stray.png", "stray")}
    assert "too small" not in caplog.text
