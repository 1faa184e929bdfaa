"""The export guide's JavaScript, with onnxruntime-web in a real browser."""

import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import skip_or_fail
from tests.export_guide import GUIDE, export_as_in_the_guide, raw_photos
from tests.test_docs import blocks

PAGE = """<script type="importmap">{"imports": {"onnxruntime-web/wasm": "./dist/ort.wasm.bundle.min.mjs"}}</script>
<input type="file"><script>
const context = OffscreenCanvasRenderingContext2D.prototype, read = context.getImageData;
context.getImageData = function (...box) { return window.drawn = read.apply(this, box) };
</script>"""
CLASSIFY = """import("./guide.js").then(guide => guide.classify(document.querySelector("input").files[0]))
    .catch(String).then(arguments[0])"""


@pytest.fixture(scope="module")
def onnxruntime_web(tmp_path_factory):
    folder, npm = tmp_path_factory.mktemp("npm"), shutil.which("npm") or skip_or_fail("needs npm")
    packed = subprocess.run([npm, "pack", "--silent", "onnxruntime-web"], cwd=folder, capture_output=True, text=True)
    if packed.returncode:
        skip_or_fail(f"cannot fetch onnxruntime-web: {packed.stderr}")
    subprocess.run(["tar", "xf", packed.stdout.strip()], cwd=folder, check=True)
    return folder / "package/dist"


@pytest.fixture
def site(onnxruntime_web):
    os.symlink(onnxruntime_web, "dist")
    Path("index.html").write_text(PAGE)
    Path("guide.js").write_text(blocks(GUIDE, "js")[0][1])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{pages.server_port}/"
        pages.shutdown()


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_the_guides_javascript_classifies_a_raw_photo(chromium, site, shared_data, fit):
    model = export_as_in_the_guide(fit)
    chromium.set_script_timeout(120)
    chromium.get(site)
    for photo in raw_photos(shared_data):
        chromium.find_element("css selector", "input").send_keys(str(photo))
        answer = chromium.execute_async_script(CLASSIFY)
        drawn = np.reshape(chromium.execute_script("return Array.from(drawn.data)"), (224, 224, 4))[..., :3]
        mean, std = 255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])
        ours = model.preprocess(photo)[0].transpose(1, 2, 0) * std + mean
        assert np.abs(drawn - ours).mean() < 3  # the browser's own filter; a shift of one pixel gives far more
        exponentials = np.exp(model(((drawn - mean) / std).transpose(2, 0, 1)[None].astype(np.float32))[0])
        assert answer["label"] == model.classes[exponentials.argmax()]
        assert answer["probability"] == pytest.approx(exponentials.max() / exponentials.sum(), abs=1e-4)
        assert answer["unsure"] == (answer["probability"] < 0.8)
