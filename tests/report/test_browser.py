"""The page in headless Chromium. After each test, it must have logged nothing and asked for nothing."""

import io
import json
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
from selenium.webdriver.support.select import Select

import resrun
from resrun.report import tables, tally
from tests.chromium import set_window
from tests.commands import call
from tests.report.pages import HOSTILE, SHOWN, Page, write_blotches, write_list, write_model
from tests.training.stripes import write_images, write_start_model


class Tab:
    def __init__(self, browser):
        self.browser, self.run, self.opened = browser, browser.execute_script, set()

    def open(self, path, width=1280):
        self.opened.add(url := Path(path).resolve().as_uri())
        set_window(self.browser, width, 900)
        self.browser.get(url)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, selector):
        self.run("arguments[0].scrollIntoView({block: 'center'})", self.find(selector))  # from under the fixed bar
        self.find(selector).click()

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def paths(self, section):
        """Of all of its cards, the later ones too."""
        while self.find(f"{section} .more").is_displayed():
            self.click(f"{section} .more")
        return self.texts(f"{section} .card .path")

    def choose(self, name, value):
        Select(self.find(f"select[name={name}], select#{name}")).select_by_value(str(value))

    def matrix(self):
        script = "return [...document.getElementById('matrix').rows].map(r => [...r.cells].map(c => c.textContent))"
        (_, *names), *rows = self.run(script)
        return {(row[0], name): text for row in rows for name, text in zip(names, row[1:], strict=False) if text != "·"}

    def requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance"))
        urls = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
        return {url for url in urls if not url.startswith("data:")}


@pytest.fixture
def tab(chromium):
    tab = Tab(chromium)
    chromium.get("about:blank")
    tab.requests(), chromium.get_log("browser")
    yield tab
    assert chromium.get_log("browser") == []
    assert tab.requests() == tab.opened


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
    tab.choose("flagged", 1)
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
