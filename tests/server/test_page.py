"""The page at /, in headless Chromium."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys

import resrun
from resrun.models.formats.model_file import save_network
from tests.chromium import set_window
from tests.models.tiny import tiny_network
from tests.server.serving import served, until

CLASSES = "<img src=x onerror=alert(1)>", "a&amp;b", "long" * 40
GIVE = """
const [kind, name, data] = arguments, transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.from(atob(data), letter => letter.charCodeAt(0))], name));
document.body.dispatchEvent(kind === "drop"
  ? new DragEvent(kind, {dataTransfer: transfer, bubbles: true, cancelable: true})
  : new ClipboardEvent(kind, {clipboardData: transfer, bubbles: true}));
"""


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    save_network(replace(tiny_network(), classes=CLASSES), path := tmp_path_factory.mktemp("page") / "m.safetensors")
    return path


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def give(browser, kind, name, data):
    browser.execute_script(GIVE, kind, name, base64.b64encode(data).decode())


def test_photos_chosen_dropped_and_pasted_on_a_phone(chromium, model_file, photo):
    expected = resrun.load(model_file).classify(photo)[0].predictions
    Path("chosen.jpg").write_bytes(photo)
    with served("--model", model_file) as server:
        set_window(chromium, 320, 600)
        chromium.get("about:blank")
        for earlier in "performance", "browser":
            chromium.get_log(earlier)
        chromium.get(f"{server.url}/?topk=3&from=mail")
        chromium.find_element("id", "files").send_keys(str(Path("chosen.jpg").resolve()))
        give(chromium, "drop", "<b>dropped</b>" * 9, photo)
        give(chromium, "paste", "notes.txt", b"not a picture")
        until(lambda: len(texts(chromium, "h2")) == 3 and texts(chromium, "#status") == ["Done"])
        cause = server.call("/classify", b"not a picture").json["error"]
    assert sorted(texts(chromium, "h2")) == ["<b>dropped</b>" * 9, "chosen.jpg", "notes.txt"]
    assert texts(chromium, "ol bdi") == [each.label for each in expected] * 2
    assert texts(chromium, "ol span") == [f"{each.probability:.1%}" for each in expected] * 2
    assert sorted(texts(chromium, ".note")) == ["", "", cause]
    until(lambda: chromium.execute_script("return [...document.images].map(e => e.naturalWidth)") == [50, 50])
    assert chromium.execute_script("return document.documentElement.scrollWidth") <= 320
    events = (json.loads(entry["message"])["message"] for entry in chromium.get_log("performance"))
    asked = {each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"}
    assert f"{server.url}/classify?topk=3" in asked
    assert [url for url in asked if url.startswith("http") and not url.startswith(server.url)] == []
    assert [entry for entry in chromium.get_log("browser") if entry["source"] != "network"] == []


def test_the_key_by_keyboard(chromium, model_file, photo, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    with served("--model", model_file) as server:
        chromium.get(server.url)
        ActionChains(chromium).send_keys(Keys.TAB).perform()
        assert chromium.switch_to.active_element.text == "Choose photos"
        give(chromium, "paste", "a.jpg", photo)
        until(chromium.find_element("id", "key").is_displayed)
        ActionChains(chromium).send_keys("sesam", Keys.ENTER).perform()
        until(lambda: texts(chromium, "#status") == ["That key was refused."])
        ActionChains(chromium).send_keys(Keys.END, "e", Keys.ENTER).perform()
        until(lambda: len(texts(chromium, "ol bdi")) == 3)
