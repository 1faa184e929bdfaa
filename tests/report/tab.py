"""A page in headless Chromium."""

import json
from pathlib import Path

from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tests.chromium import set_window


class Tab:
    def __init__(self, browser):
        self.browser, self.run, self.opened = browser, browser.execute_script, set()

    def open(self, path, width=1280, height=900):
        self.opened.add(url := Path(path).resolve().as_uri())
        set_window(self.browser, width, height)
        self.browser.get(url)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, selector):
        self.run("arguments[0].scrollIntoView({block: 'center'})", self.find(selector))  # from under the fixed bar
        self.find(selector).click()

    def press(self, *keys, held=None):
        """Type into whatever has the focus."""
        chain = ActionChains(self.browser)
        (chain.key_down(held).send_keys(*keys).key_up(held) if held else chain.send_keys(*keys)).perform()

    def until(self, condition):
        WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def is_focused(self, selector):
        return self.run("return document.activeElement === document.querySelector(arguments[0])", selector)

    def is_in_view(self, selector):
        """Whether its middle is on the screen, and covered by nothing."""
        script = """const e = document.querySelector(arguments[0]), r = e.getBoundingClientRect();
            return e.contains(document.elementFromPoint(r.x + r.width / 2, r.y + r.height / 2))"""
        return self.run(script, selector)

    def rows(self, table):
        script = "return [...document.querySelectorAll(arguments[0])].map(r => [...r.cells].map(c => c.textContent))"
        return self.run(script, f"{table} tbody tr")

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
