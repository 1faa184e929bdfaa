"""Remake docs/report.jpg: .venv/bin/python scripts/tools/report_picture.py

It needs the environment that scripts/test.py makes, and chromium and chromedriver on PATH.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import environment
from PIL import Image

from tests.chromium import set_window, start_chromium

WIDTH = 1080  # five cards fill a row


def screenshot(page: Path) -> Image.Image:
    """The top of the page, and below it the same pictures with their maps."""
    with start_chromium() or sys.exit("needs chromium and chromedriver on PATH") as browser:
        set_window(browser, WIDTH, 1200)
        browser.get(page.as_uri())
        row = browser.find_element("css selector", "#pictures .cards").rect
        top, bottom = round(row["y"]), round(row["y"] + row["height"]) + 12
        plain = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
        browser.execute_script("document.getElementById('maps').click()")
        mapped = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
    picture = Image.new("RGB", (WIDTH, 2 * bottom - top))
    picture.paste(plain.crop((0, 0, WIDTH, bottom)))
    picture.paste(mapped.crop((0, top, WIDTH, bottom)), (0, bottom))
    return picture


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        environment.sample_photos(Path(folder, "photos"))  # docs/reports.md credits them
        job = "classify", "photos/", "--report=report.html"
        subprocess.run([sys.executable, "-m", "resrun", *job], cwd=folder, check=True)
        screenshot(Path(folder, "report.html")).save(environment.ROOT / "docs/report.jpg", quality=90, subsampling=0)
