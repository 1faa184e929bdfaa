"""The audit's page in headless Chromium: from its findings to a file of corrections, and on to training."""

import csv
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from selenium.webdriver import Keys

import resrun
from resrun.report import findings
from tests.commands import call
from tests.training.stripes import CLASSES, write_images, write_start_model

PLANTED = {"data/blank/down0.png": "down", "data/down/across0.png": "across", "data/across/blank0.png": "blank"}


@pytest.fixture
def audit(tmp_path, tab):
    """Audits the stripes, of which three are in the wrong folder. It opens the page, and returns the CSV's rows."""
    write_images(Path("data"), 20, 0), write_start_model(tmp_path / "start.safetensors")
    for path, label in PLANTED.items():
        Path("data", label, Path(path).name).rename(path)

    def run(*flags, data="data", page="audit.html"):
        job = data, "--model=start.safetensors", "--precision=float32", "--output=found.csv", "--overwrite"
        run.ending = call("audit", *job, "--report", page, *flags)
        assert run.ending.status == 0
        tab.open(page)
        return rows_of("found.csv")[1:]

    return run


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def saved(tab, folder):
    """The rows that the Save button downloads."""
    tab.browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": os.path.abspath(folder)}
    )
    tab.click("dialog .save" if tab.find("dialog").is_displayed() else "nav .save")
    path = Path(folder, "corrections.csv")
    tab.until(lambda: path.exists() and os.listdir(folder) == [path.name] and path.stat().st_size)
    header, *rows = rows_of(path)
    assert (header, len(dict(rows))) == (["path", "label"], len(rows))
    return dict(rows)


def review(tab, rows, path, kind):
    """Open a finding by its card."""
    number = next(number for number, row in enumerate(rows) if (row[0], row[2]) == (path, kind))
    if tab.find("dialog").is_displayed():
        tab.click("dialog .close")
        tab.until(lambda: "finding" not in tab.browser.current_url)
    tab.click(f"[data-finding='{number}']")


def test_planted_labels_are_corrected_by_keyboard_and_training_uses_them(tab, audit):
    rows = audit()
    before = {path: path.read_bytes() for path in Path("data").glob("*/*")}
    assert tab.find("#leak-count").text == "not checked"
    assert "Leaks: not checked" in audit.ending.err
    tab.find("#start").send_keys(Keys.ENTER)
    for path, label, kind, score, *_ in rows:
        assert tab.texts("dialog .path")[0] == path
        assert tab.find("#review-title").text.endswith(f"score {float(score):.4f}")
        assert tab.find("dialog .label bdi").text == label
        assert tab.find("dialog img").size["width"] >= 500
        tab.press("s" if kind == "label" and path in PLANTED else "k")
    assert tab.find("dialog .progress").text == f"{len(rows)} of {len(rows)} findings decided; 3 corrections."
    assert saved(tab, "downloads") == PLANTED

    job = "--model=start.safetensors", "--epochs=0", "--val-split=0", "--precision=float32"
    fixed = write_list_of_true_labels()
    models = {}
    for name, data in {
        "corrected": ["data", "--corrections=downloads/corrections.csv"],
        "true": [fixed],
        "planted": ["data"],
    }.items():
        assert call("train", *data, *job, f"--output={name}.safetensors").status == 0
        models[name] = resrun.load(f"{name}.safetensors").state_dict()["fc.weight"].tolist()
    assert models["corrected"] == models["true"] != models["planted"]
    assert before == {path: path.read_bytes() for path in Path("data").glob("*/*")}


def write_list_of_true_labels():
    """Each file is named for its true class."""
    paths = sorted(Path("data").glob("*/*"))
    Path("true.txt").write_text("".join(f"{path},{Path(path).stem.rstrip('0123456789')}\n" for path in paths))
    return "true.txt"


def test_decisions_by_mouse_are_one_for_each_image_and_can_be_undone_after_a_reload(tab, audit):
    wrong, copy, leaked = "data/blank/down0.png", "data/down/z.png", "data/across/across5.png"
    shutil.copy(wrong, copy), write_images(Path("val"), 2, 1), shutil.copy(leaked, "val/down/leak.png")
    Path("data/down/broken.png").touch()
    rows = audit("--val=val")
    assert tab.find("#leak-count").text == "1"
    assert "not checked" not in audit.ending.err
    review(tab, rows, wrong, "label")
    tab.click("dialog .drop")
    review(tab, rows, copy, "duplicate")
    assert tab.texts("dialog .path") == [copy, wrong]
    assert tab.texts("dialog .label") == ["labelled down", "labelled blank → dropped"]
    tab.click("dialog figure + figure .suggest")
    tab.press("k", held=Keys.SHIFT)  # the image stays, with its new label
    tab.click("dialog .drop")
    review(tab, rows, leaked, "leak")
    tab.click("dialog figure + figure option[value='1']")
    review(tab, rows, "data/down/broken.png", "unreadable")
    tab.click("dialog .drop")
    expected = {wrong: "down", copy: "", "val/down/leak.png": "blank", "data/down/broken.png": ""}
    tab.browser.refresh()
    assert tab.texts("dialog .label")[0] == "labelled down → dropped"
    assert saved(tab, "first") == expected
    for _ in range(4):
        tab.click("dialog .undo")
    assert tab.texts("dialog .path") == [copy, wrong]
    assert saved(tab, "second") == {wrong: ""}

    audit(page="other.html")  # local files share one store
    assert tab.find("main .progress").text.startswith("0 of")
    audit()  # another audit, under the first one's name
    assert tab.find("main .progress").text.startswith("0 of")
    audit("--val=val")
    assert tab.find("main .progress").text.endswith("; 1 correction.")


def test_any_class_by_keyboard_is_one_step_and_the_images_own_class_is_no_correction(tab, audit):
    rows = audit()
    review(tab, rows, path := "data/across/blank0.png", "label")
    tab.press("r", Keys.DOWN, Keys.DOWN, Keys.ENTER)
    assert tab.texts("dialog .path")[0] != path
    assert saved(tab, "first") == {path: "down"}
    tab.press("z", held=Keys.CONTROL)
    assert (tab.texts("dialog .path")[0], tab.find("dialog .undo").is_enabled()) == (path, False)
    tab.press("r", Keys.DOWN, Keys.UP)
    assert tab.texts("dialog .label")[0] == "labelled across → kept"
    assert saved(tab, "second") == {}
    assert audit("--corrections=second/corrections.csv") == rows


def test_integer_labels_are_shown_by_name_and_saved_as_integers(tab, audit):
    Path("classes.txt").write_text("\n".join(CLASSES))
    Path("list.txt").write_text(
        "".join(f"{path},{CLASSES.index(path.parent.name)}\n" for path in Path("data").glob("*/*"))
    )
    review(tab, audit(data="list.txt"), "data/blank/down0.png", "label")
    assert "labelled blank" in tab.find("dialog").text.lower()
    tab.press("s")
    assert saved(tab, "first") == {"data/blank/down0.png": str(CLASSES.index("down"))}


def test_a_second_round_keeps_the_first_rounds_corrections(tab, audit):
    write_images(Path("val"), 2, 1)
    earlier = "path,label\ndown0.png,\nblank/blank7.png,down\ndown/across0.png,across\nval/down/down1.png,\n"
    Path("val/down/down0.png").unlink()
    Path("earlier.csv").write_text(earlier)
    rows = audit("--val=val", "--corrections=earlier.csv")
    expected = {"data/blank/down0.png": "", "data/down/across0.png": "across", "val/down/down1.png": ""}
    assert saved(tab, "first") == expected | {"data/blank/blank7.png": "down"}
    for path in "data/blank/blank7.png", "data/across/blank0.png":  # the first was a mistake of the first round
        review(tab, rows, path, "label")
        tab.press("s")
        expected[path] = "blank"
    assert saved(tab, "second") == expected
    assert not set(expected) & {row[0] for row in audit("--val=val", "--corrections=second/corrections.csv")}
    assert saved(tab, "third") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_awkward_names_are_spelled_as_in_the_audits_csv_and_are_read_back(tab, audit):
    names = dict(zip(CLASSES, ['=a, "b"', "<script>é", "nan"], strict=True))
    os.rename("data", "=data")
    for path, name in zip(PLANTED, ['a,"b\n.png', os.fsdecode(b"\xff\x07.png"), "<!--<script>.png"], strict=True):
        Path(f"={path}").rename(Path(f"={path}").with_name(name))
    for old, new in names.items():
        Path("=data", old).rename(Path("=data", new))
    rows = audit(data="=data")
    tab.click("#start")
    tab.press("sss")
    assert saved(tab, "out") == {row[0]: row[4] for row in rows[:3]}
    assert {row[4] for row in rows[:3]} == {'\'=a, "b"', "<script>é", "nan"}
    audit("--corrections=out/corrections.csv", data="=data")
    assert "relabels 3 images of =data, and drops 0." in audit.ending.err
    assert saved(tab, "again") == {row[0]: row[4] for row in rows[:3]}


def test_findings_past_the_limit_of_pictures_are_shown_from_their_files(tab, audit):
    for number in range(70):
        shutil.copy("data/down/down3.png", f"data/down/z #{number}%.png")
    with mock.patch.object(findings, "MOST_PICTURES", 6):
        rows = audit()
    assert Path("audit.html").read_text().count("data:image/jpeg") == 6
    assert "holds 6 of the findings'" in tab.find("#limit").text
    copies = [row[0] for row in rows if row[2] == "duplicate"]
    assert (tab.paths("#duplicate")[::2], len(copies)) == (copies, 70)
    review(tab, rows, copies[-1], "duplicate")
    tab.until(lambda: tab.find("dialog img").get_property("naturalWidth"))
    assert tab.find("dialog img").get_attribute("src") == Path(copies[-1]).absolute().as_uri()
    tab.press("d")
    assert saved(tab, "out") == {copies[-1]: ""}
    assert tab.requests() - tab.opened <= {path.absolute().as_uri() for path in Path("data").glob("*/*")}
    tab.opened.clear()
