"""The page at /, in headless Chromium."""

import base64
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pillow_heif import from_pillow
from selenium.webdriver import ActionChains, Keys

import resrun
from resrun.models.formats.model_file import save_network
from tests.chromium import set_window
from tests.models.tiny import tiny_network
from tests.server.serving import held, served, spawned, until

CLASSES = "<img src=x onerror=alert(1)>", "a&amp;b", "long" * 40
GIVE = """
const [kind, name, data] = arguments, transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.from(atob(data), letter => letter.charCodeAt(0))], name));
document.body.dispatchEvent(kind === "drop"
  ? new DragEvent(kind, {dataTransfer: transfer, bubbles: true, cancelable: true})
  : new ClipboardEvent(kind, {clipboardData: transfer, bubbles: true}));
"""
# From now on, the page gets each upload's answer only when the test calls its entry in `late`.
DELAY_ANSWERS = """
const real = fetch;
window.late = [];
window.fetch = (url, settings) => real(url, settings).then(answer =>
  settings.method && answer.status === 401 ? new Promise(give => late.push(() => give(answer))) : answer);
"""


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    save_network(replace(tiny_network(), classes=CLASSES), path := tmp_path_factory.mktemp("page") / "m.safetensors")
    return path


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def status(browser):
    return texts(browser, "#status")[0]


def ending(browser, cards):
    """The status, once that many photos are done."""
    until(lambda: len(texts(browser, "h2")) == cards and status(browser).startswith("Done"))
    return status(browser)


def give(browser, kind, name, data):
    browser.execute_script(GIVE, kind, name, base64.b64encode(data).decode())


def choose(browser, files):
    for name, data in files.items():
        Path(name).write_bytes(data)
    browser.find_element("id", "files").send_keys("\n".join(str(Path(name).resolve()) for name in files))


def drop(browser, *paths):
    """As from a file manager."""
    data = {"items": [], "files": [str(Path(path).resolve()) for path in paths], "dragOperationsMask": 1}
    for kind in "dragEnter", "dragOver", "drop":
        browser.execute_cdp_cmd("Input.dispatchDragEvent", {"type": kind, "x": 50, "y": 100, "data": data})


def enter_key(browser, key):
    until(browser.find_element("id", "key").is_displayed)
    ActionChains(browser).send_keys(key, Keys.ENTER).perform()


def test_photos_chosen_dropped_and_pasted_on_a_phone(chromium, model_file, photo):
    expected = resrun.load(model_file).classify(photo)[0].predictions
    with served("--model", model_file) as server:
        set_window(chromium, 320, 600)
        chromium.get("about:blank")
        for earlier in "performance", "browser":
            chromium.get_log(earlier)
        chromium.get(f"{server.url}/?topk=3&from=mail")
        choose(chromium, {"chosen.jpg": photo})
        give(chromium, "drop", "<b>dropped</b>" * 9, photo)
        give(chromium, "paste", "notes.txt", b"not a picture")
        assert ending(chromium, 3) == "Done: 2 classified, 0 unsure, 1 failed"
        cause = server.call("/classify", b"not a picture").json["error"]
    assert sorted(texts(chromium, "h2")) == ["<b>dropped</b>" * 9, "chosen.jpg", "notes.txt"]
    assert texts(chromium, "ol bdi") == [each.label for each in expected] * 2
    assert texts(chromium, "ol span") == [f"{each.probability:.1%}" for each in expected] * 2
    assert sorted(texts(chromium, ".note")) == ["", "", f"Failed: {cause}"]
    assert shown_widths(chromium) == [50, 50]
    assert chromium.execute_script("return document.documentElement.scrollWidth") <= 320
    events = (json.loads(entry["message"])["message"] for entry in chromium.get_log("performance"))
    asked = {each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"}
    assert f"{server.url}/classify?topk=3" in asked
    assert [url for url in asked if url.startswith("http") and not url.startswith(server.url)] == []
    assert [entry for entry in chromium.get_log("browser") if entry["source"] != "network"] == []


def shown_widths(browser):
    return browser.execute_script("return [...document.images].filter(e => !e.hidden).map(e => e.naturalWidth)")


def test_a_refused_key_leaves_the_box_and_a_late_401_blames_no_later_key(chromium, model_file, photo, monkeypatch):
    with served("--model", model_file) as server:
        chromium.get(server.url)
        ActionChains(chromium).send_keys(Keys.TAB).perform()
        assert chromium.switch_to.active_element.text == "Choose photos"
        give(chromium, "paste", "a.jpg", photo)
        ending(chromium, 1)
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    with served("--model", model_file, f"--port={server.port}") as server:
        chromium.execute_script(DELAY_ANSWERS)
        choose(chromium, {"b.jpg": photo, "c.jpg": photo})
        until(lambda: chromium.execute_script("return late.length") == 2)
        chromium.execute_script("late[0]()")
        enter_key(chromium, "sesam")
        until(lambda: status(chromium) == "That key was refused.")
        enter_key(chromium, "sesame")
        until(lambda: len(texts(chromium, ".classified")) == 2)
        chromium.execute_script("late[1]()")
        assert ending(chromium, 3) == "Done: 3 classified, 0 unsure, 0 failed"
        assert not chromium.find_element("id", "key").is_displayed()


def test_a_slow_link_with_a_key_carries_each_photo_once(chromium, model_file, photo, monkeypatch):
    """Together, these uploads would all pass the server's deadline. One alone takes 1.5 s."""
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    link = {"offline": False, "latency": 0, "downloadThroughput": -1}
    with served("--model", model_file, "--body-timeout=4") as server:
        chromium.get(server.url)
        chromium.execute_cdp_cmd("Network.emulateNetworkConditions", link | {"uploadThroughput": 2_500_000})
        try:
            choose(chromium, {f"{number}.jpg": photo.ljust(3_700_000, b"\0") for number in range(3)})
            enter_key(chromium, "sesame")
            at_once = set()
            until(lambda: at_once.add(texts(chromium, ".note").count("Sending")) or status(chromium)[:4] == "Done")
        finally:
            chromium.execute_cdp_cmd("Network.emulateNetworkConditions", link | {"uploadThroughput": -1})
        assert (status(chromium), max(at_once)) == ("Done: 3 classified, 0 unsure, 0 failed", 1)
        server.headers = {"Authorization": "Bearer sesame"}
        assert server.metric("resrun_requests_total", route="/classify") == 3


def test_a_restart_in_mid_batch_loses_no_photo(chromium, model_file, photo):
    with spawned("--model", model_file) as (process, server, _):
        chromium.get(server.url)
        # The page's 20th upload waits for the kill, so that the batch cannot end first.
        chromium.execute_script("""const real = fetch, killed = new Promise(done => window.proceed = done);
            let uploads = 0;
            window.fetch = async (url, how) => (how.method && ++uploads >= 20 && await killed, real(url, how));""")
        choose(chromium, {f"{number}.jpg": photo for number in range(100)})
        until(lambda: len(texts(chromium, ".classified")) == 19)
        process.kill()
    chromium.execute_script("proceed()")
    until(lambda: status(chromium) == "Waiting for the server. 81 to go: 19 classified, 0 unsure, 0 failed")
    with held() as (_, end_warm_up), served("--model", model_file, f"--port={server.port}", wait=False) as server:
        until(lambda: server.metric("resrun_requests_total", route="/health", status="503"))
        end_warm_up()
        assert ending(chromium, 100) == "Done: 100 classified, 0 unsure, 0 failed"
        assert server.metric("resrun_requests_total", route="/classify") == 81


def test_after_a_long_outage_the_failed_photos_can_be_retried(chromium, model_file, photo):
    with served("--model", model_file) as server:
        chromium.get(server.url)
    chromium.execute_script("let now = 0; Date.now = () => now += 200_000")
    choose(chromium, {"a.jpg": photo, "b.jpg": photo})
    assert ending(chromium, 2) == "Done: 0 classified, 0 unsure, 2 failed"
    assert texts(chromium, ".note") == ["Failed: the server was away for 120 s"] * 2
    with served("--model", model_file, f"--port={server.port}"):
        (button := chromium.find_element("id", "retry")).click()
        assert (ending(chromium, 2), button.is_displayed()) == ("Done: 2 classified, 0 unsure, 0 failed", False)


@pytest.mark.parametrize("how", ["dropped", "chosen"])
def test_a_folders_photos(chromium, server, photo, how):
    names = [f"trip/day 1/{number}.JPG" for number in range(102 if how == "dropped" else 2)] + ["trip/z.jpg"]
    for path in map(Path, [*names, "trip/notes.txt", "trip/._z.jpg"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo)
    chromium.get(server.url)
    if how == "dropped":
        drop(chromium, "trip")
    else:
        chromium.find_element("id", "folder").send_keys(str(Path("trip").resolve()))
    assert ending(chromium, len(names)) == f"Done: {len(names)} classified, 0 unsure, 0 failed"
    assert (texts(chromium, "h2"), texts(chromium, "#notice")[0][:16]) == (names, "Skipped 2 files:")


def test_a_file_that_the_browser_cannot_read_is_named_so(chromium, server, photo):
    chromium.get(server.url)
    Path("gone").mkdir()
    with held() as (sizes, release):
        choose(chromium, {"first.jpg": photo.ljust(600_000, b"\0"), "gone/second.jpg": photo})
        until(lambda: sizes)
        shutil.rmtree("gone")
        release()
        assert ending(chromium, 2) == "Done: 1 classified, 0 unsure, 1 failed"
    assert texts(chromium, ".failed .note")[0].startswith("Failed: the browser cannot read it")


def test_heic_and_tiff_show_what_the_model_saw_and_unsure_has_its_reason(chromium, server):
    picture = Image.new("RGB", (64, 64), (200, 40, 40))
    picture.save(tiff := io.BytesIO(), "TIFF")
    from_pillow(picture).save(heic := io.BytesIO())
    chromium.get(f"{server.url}/?min_probability=1")
    choose(chromium, {"a.tiff": tiff.getvalue(), "b.heic": heic.getvalue()})
    assert ending(chromium, 2) == "Done: 0 classified, 2 unsure, 0 failed"
    assert texts(chromium, ".note") == ["Unsure: its best class is below the minimum probability"] * 2
    until(lambda: shown_widths(chromium) == [32, 32])
    for shown in chromium.find_elements("tag name", "img"):
        np.testing.assert_allclose(centre_of(shown), (200, 40, 40), atol=6)


def centre_of(element):
    picture = Image.open(io.BytesIO(element.screenshot_as_png)).convert("RGB")
    return picture.getpixel((picture.width // 2, picture.height // 2))


def contrast(*colours):
    """WCAG's ratio."""
    x = np.array(colours) / 255
    luminance = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]
    return (luminance.max() + 0.05) / (luminance.min() + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_states_and_bars_can_be_told_apart(chromium, server, photo, scheme):
    def colour(element, name):
        return tuple(json.loads(f"[{element.value_of_css_property(name).partition('(')[2][:-1]}]")[:3])

    features = [{"name": "prefers-color-scheme", "value": scheme}]
    chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    chromium.get(server.url)
    give(chromium, "paste", "a.jpg", photo)
    ending(chromium, 1)
    paper, inks = colour(chromium.find_element("tag name", "body"), "background-color"), set()
    for state in "waiting", "unsure", "failed":
        chromium.execute_script("document.querySelector('#results > li').className = arguments[0]", state)
        inks.add(colour(chromium.find_element("class name", "note"), "color"))
    assert (len(inks), min(contrast(ink, paper) for ink in inks) >= 4.5) == (3, True)
    chromium.execute_script("document.querySelectorAll('progress').forEach((bar, number) => bar.value = number)")
    empty, full, _ = map(centre_of, chromium.find_elements("tag name", "progress"))
    assert contrast(empty, paper) < 1.6
    assert contrast(empty, full) >= 3
