"""The page in headless Chromium."""

import io
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

import resrun
from resrun.report import tables, tally
from tests.commands import call
from tests.report.pages import HOSTILE, SHOWN, Page, write_blotches, write_list, write_model
from tests.training.stripes import write_images, write_start_model


def evaluated(folder, classes, images, labels):
    """A report, and each image's outcome as the Python interface has it."""
    model, paths = write_model(folder / "m.safetensors", classes), write_blotches(folder, images)
    best = [result.predictions[0] for result in resrun.load(model).classify(paths)]
    labels = [labels(number, guess.index) for number, guess in enumerate(best)]
    data = write_list(folder / "list.txt", paths, [classes[label] for label in labels])
    assert call("evaluate", data, "--model", model, "--report", folder / "r.html").status == 0
    rows = [
        SimpleNamespace(path=str(path), label=label, predicted=guess.index, confidence=guess.probability)
        for path, label, guess in zip(paths, labels, best, strict=True)
    ]
    return folder / "r.html", rows


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return evaluated(tmp_path_factory.mktemp("small"), "abcde", 70, lambda number, _: number % 5)


def test_filters(tab, small):
    page, rows = small
    tab.open(page)
    assert len(tab.texts("#pictures .card")) == 60

    def check(wanted):
        expected = [row.path for row in rows if wanted(row)]
        assert expected
        assert tab.paths("#pictures") == expected
        assert tab.find("#matching").text.startswith(f"{len(expected)} image")

    check(lambda row: True)
    common = Counter(row.predicted for row in rows).most_common()[0][0]
    tab.choose("predicted", common)
    check(lambda row: row.predicted == common)
    tab.choose("outcome", "flagged")
    check(lambda row: row.predicted == common != row.label)
    tab.click("[name=clear]")
    tab.choose("label", 2)
    check(lambda row: row.label == 2)
    tab.click("[name=clear]")
    tab.find("[name=least]").send_keys(Keys.RIGHT * 8)
    tab.find("[name=most]").send_keys(Keys.LEFT * 8)
    check(lambda row: 0.4 <= row.confidence < 0.6)
    tab.click("#histogram button:nth-child(10)")
    check(lambda row: 0.45 <= row.confidence < 0.5)
    tab.click("#classes [title^='Class 3']")
    check(lambda row: row.label == 3)
    tab.choose("order", 1)
    assert tab.paths("#pictures") == [r.path for r in sorted(rows, key=lambda r: r.confidence) if r.label == 3]


def test_every_cell_shows_its_images_and_the_surest_mistakes_come_first(tab, small):
    page, rows = small
    tab.open(page)
    rows = sorted(rows, key=lambda row: -row.confidence)
    cells = Counter((row.label, row.predicted) for row in rows)
    assert tab.matrix() == {("abcde"[label], "abcde"[guess]): str(count) for (label, guess), count in cells.items()}
    for cell in cells:
        tab.click("#matrix [value='{},{}']".format(*cell))
        assert tab.paths("#cell") == [row.path for row in rows if (row.label, row.predicted) == cell]
    assert tab.paths("#notable") == [row.path for row in rows if row.label != row.predicted]
    tab.click("#classes th:last-child button")
    recalls = sorted((cells[label, label] / 14 for label in range(5)), reverse=True)
    assert tab.texts("#classes td:last-child") == [f"{recall:.1%}" for recall in recalls]


def test_the_switch_lays_each_map_over_its_picture(tab):
    """This network's evidence is redness, so the map must light up the red corner and darken the rest."""
    nn = resrun.nn
    model = resrun.create(
        nn.Sequential(nn.AvgPool2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), image_size=32
    )
    model.load_state_dict({"3.weight": np.float32([[1, -1, 0], [0, 0, 0]]), "3.bias": np.float32([9, 0])})
    model.save("m.safetensors")
    pixels = np.full((32, 96, 3), 128, np.uint8)
    pixels[:8, 56:64, 0] = 140  # the top right of the central crop, and too faint to pass for the map
    Image.fromarray(pixels).save("wide.png")
    assert call("classify", "wide.png", "--model=m.safetensors", "--resize=32", "--report=r.html").status == 0
    tab.open("r.html")

    def brightness(selector):
        shot = Image.open(io.BytesIO(tab.find(selector).screenshot_as_png))
        return np.asarray(shot.convert("L").resize((4, 4), Image.Resampling.BOX), float)

    assert np.ptp(brightness(".card .square")) < 15
    tab.click("#maps")
    lit = brightness(".card .square")
    assert lit[0, 3] > 140
    assert max(lit[2:].max(), lit[:, :2].max()) < 60
    tab.click("#maps")
    assert np.ptp(brightness(".card .square")) < 15
    tab.find(".card").send_keys(Keys.ENTER)
    assert brightness("dialog figure:nth-child(2) .square").argmax() == 3
    tab.click("dialog .close")
    assert not tab.find("dialog").is_displayed()


@pytest.mark.parametrize("most_cells", [20_000, 100])
def test_a_thousand_classes_with_few_of_the_pictures(tab, tmp_path, most_cells):
    classes = [f"kind {number}" for number in range(1000)]
    with mock.patch.object(tally, "MOST_PICTURES", 220), mock.patch.object(tables, "MOST_CELLS", most_cells):
        page, rows = evaluated(tmp_path, classes, 1100, lambda n, guess: n if n < 1000 else guess if n % 2 else 7)
    tab.open(page)
    assert "holds 220 of the 1,100 images" in tab.find("#choice").text
    assert tab.find("#matching").text == "1,100 images in the job, of which this page holds 220."
    cells = Counter((classes[row.label], classes[row.predicted]) for row in rows)
    (label, guess), count = next(each for each in cells.most_common() if each[0][0] != each[0][1])
    assert tab.find("#cell h3").text == f"Labelled {label}, predicted {guess}"
    assert tab.find("#cell p").text.startswith(f"{count} images")
    assert tab.paths("#cell")
    for focus in "", rows[999].predicted, 999:
        tab.choose("focus", focus)
        shown = {cell: int(text) for cell, text in tab.matrix().items() if text != "?"}
        names = tab.texts("#matrix [scope=row]")
        assert len(names) <= 13
        assert focus == "" or names[0] == classes[focus]
        assert all(cells[cell] == count for cell, count in shown.items() if "other" not in cell)
        for side in 0, 1:
            for name in names[:-1]:
                assert len({sum(n for cell, n in each.items() if cell[side] == name) for each in (shown, cells)}) == 1
    tab.choose("label", 7)
    assert tab.find("#matching").text.startswith("51 images in the job")
    tab.find("[name=most]").send_keys(Keys.LEFT)
    assert tab.find("#matching").text.endswith("of those in this page.")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_hostile_names_stay_text(tab, tmp_path):
    model, (image,) = write_model(tmp_path / "m.safetensors", HOSTILE), write_blotches(tmp_path, 1)
    names = [os.fsdecode(b"\xff\n.png"), "<!--<script>.png", f"{HOSTILE[1]}.png"]
    for label, name in enumerate(names):
        (folder := Path("<", "title><", "script>", str(label))).mkdir(parents=True)
        shutil.copy(image, folder / name)
    (folder / "<b>bad.png").touch()
    assert call("evaluate", folder.parent, "--model", model, "--report=r.html").status == 1
    tab.open("r.html")
    assert tab.browser.title == "Evaluated on: </title></script>"
    paths = ["0/\\xff\\n.png", "1/<!--<script>.png", f"2/{HOSTILE[1]}.png"]
    assert tab.paths("#pictures") == [f"</title></script>/{path}" for path in paths]
    assert tab.texts("#unreadable .path") == ["</title></script>/2/<b>bad.png"]
    tab.click(".card")
    for place in "#matrix [scope=row]", "#classes .link", "[name=label] option + option", "dialog li bdi":
        assert sorted(tab.texts(place)) == sorted(SHOWN)
    assert Counter(Page(Path("r.html")).tags)["script"] == len(tab.texts("script")) == 2


def test_the_policy_stops_any_other_script(tab, small):
    tab.open(small[0])
    tab.run("document.body.append(Object.assign(document.createElement('script'), {text: 'document.title = 1'}))")
    assert tab.browser.title != "1"
    assert "Content Security Policy" in tab.browser.get_log("browser")[0]["message"]


@pytest.mark.parametrize("width", [360, 1280])
def test_training_fits_the_window_whatever_the_names(tab, tmp_path, width):
    data = write_images(tmp_path / ("folder" * 30), 3, 0)
    (data / "down").rename(data / ("W" * 200))
    (data / "blank" / f"{'bad' * 60}.png").touch()
    start = write_start_model(tmp_path / "start.safetensors")
    assert call("train", data, "--model", start, "--epochs=2", "--report=r.html").status == 0
    tab.open("r.html", width)
    assert tab.run("return document.documentElement.scrollWidth") == width
    assert tab.find("#curves svg .scored polyline").size["width"] > 200


def test_back_and_a_reload_keep_to_the_view(tab, small):
    tab.open(small[0])

    def view():
        fields = [tab.find(f"[name={name}]").get_property("value") for name in ("label", "least")]
        marks = tab.find("#maps").is_selected(), tab.find("dialog").is_displayed()
        return *fields, *marks, tab.texts("#cell h3, #matching, .card .path")

    views = [view()]
    for act in (
        lambda: tab.click("#matrix .plain"),
        lambda: tab.click("#classes [title^='Class 3']"),
        lambda: tab.find("[name=least]").send_keys(Keys.RIGHT * 7),
        lambda: tab.click("#maps"),
        lambda: tab.click("#pictures .card"),
    ):
        act()
        assert view() not in views
        views.append(view())
    tab.browser.refresh()
    for expected in reversed(views[1:]):
        assert view() == expected
        tab.browser.back()
    assert view() == views[0]
    tab.choose("label", 1)
    tab.click("nav [href='#classes']")
    tab.browser.refresh()
    assert view()[0] == "1"
    tab.browser.get(f"{small[0].as_uri()}#label=99&cell=7,x&image=999&least=no&order=3&outcome=x")  # of another job
    tab.find("[name=least]").send_keys(Keys.HOME)
    assert view() == views[0]


def test_the_keyboards_focus_follows_to_the_pictures_and_comes_back(tab, small):
    tab.open(small[0])
    for control, section in ("#matrix .plain", "#cell"), ("#classes .link", "#pictures"):
        tab.find(control).send_keys(Keys.ENTER)
        assert tab.is_focused(f"{section} .card")
        address = tab.browser.current_url
        tab.press(Keys.ENTER)
        assert tab.texts("dialog .path") == tab.texts(f"{section} .card .path")[:1]
        tab.press(Keys.ESCAPE)
        tab.until(lambda address=address: tab.browser.current_url == address)
        assert tab.is_focused(f"{section} .card")
        tab.browser.back()
        assert tab.is_focused(control)
    tab.find("#pictures .more").send_keys(Keys.ENTER)
    assert tab.is_focused("#pictures .card:nth-child(61)")
    names = [tab.find(f"[name={name}]").accessible_name for name in ("least", "most")]
    assert names == ["Confidence from 0%", "Confidence up to 100%"]


def test_on_a_phone_what_was_tapped_for_is_in_view_and_long_names_are_whole(tab, tmp_path):
    names = [f"Organic whole milk {size} litres in a carton with a screw cap" for size in range(10)]
    names += [f"{'long ' * 20}{word}{' name' * 20}" for word in ("first", "other")]
    page, _ = evaluated(tmp_path, names, 24, lambda number, _: number % 12)
    tab.open(page, 360, 640)
    assert len(set(tab.texts("#matrix [scope=row]"))) == len(names)
    is_cut = "e => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1"
    script = f"return [...document.querySelectorAll(arguments[0])].filter({is_cut}).length"
    assert tab.run(script, "#matrix th span, .card li bdi, .card .verdict span") == 0
    assert tab.run("return document.documentElement.scrollWidth") == 360
    tab.click("#matrix .flagged")
    assert tab.is_in_view("#cell .card .square")
    tab.click("#cell .card")
    assert tab.run("const d = document.querySelector('dialog'); d.scrollTop = 1e4; return d.scrollTop") > 100
    assert tab.is_in_view("dialog .close")
