"""Other sites' pages, in headless Chromium. It maps the .test names to loopback, and resolves no others."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from resrun.server.protocol import HEADER_LENGTH
from tests.chromium import start_chromium
from tests.server.serving import served
from tests.server.test_page import ending, give, texts

FETCH = """
const [url, bytes, options, header, done] = arguments;
fetch(url, {method: "POST", body: Uint8Array.from(bytes), ...options}).then(
  async answer => done([answer.status, header ? answer.headers.get(header) : await answer.text()]),
  () => done("blocked"));
"""


@pytest.fixture(scope="module")
def browser(chromium):
    rules = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with start_chromium("--no-proxy-server", f"--host-resolver-rules={rules}") as browser:
        yield browser


@pytest.fixture(scope="module")
def site():
    """The origin of an empty page."""

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield f"http://site.test:{pages.server_port}"
        pages.shutdown()


def post(browser, url, body, header=None, **options):
    return browser.execute_async_script(FETCH, url, list(body), options, header)


def test_another_sites_posts_reach_no_model(browser, site, tiny_file, photo):
    with served("--model", tiny_file) as server:
        browser.get(site)
        assert post(browser, f"{server.url}/classify", photo) == "blocked"
        for policy in "origin", "no-referrer":
            post(browser, f"{server.url}/classify", photo, mode="no-cors", referrerPolicy=policy)
        assert server.metric("resrun_requests_total", route="/classify", status="403") == 3
        assert server.metric("resrun_batch_size_count") == 0


def test_a_name_that_now_leads_to_loopback_is_refused(browser, server, photo):
    """After DNS rebinding, a page and the server have the same origin."""
    browser.get(f"http://rebound.test:{server.port}/v2/health/live")
    assert post(browser, "/classify", photo)[0] == 403
    assert browser.execute_script("return fetch('/metrics').then(answer => answer.status)") == 403


@pytest.mark.parametrize("key", [None, "sesame"])
def test_an_allowed_page_reads_answers_and_errors(browser, site, tiny_file, photo, monkeypatch, key):
    headers = {"Content-Type": "image/jpeg"}  # which needs a preflight
    if key:
        monkeypatch.setenv("RESRUN_API_KEY", key)
        headers["Authorization"] = f"Bearer {key}"
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 1, 1], "data": [0, 0, 0]}
    infer = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    with served("--model", tiny_file, "--allow-origin", site) as server:
        browser.get(site)
        url = f"{server.url}/classify"
        assert post(browser, url, photo, headers=headers) == [
            200,
            server.call("/classify", photo, headers).body.decode(),
        ]
        images = json.dumps({"images": [base64.b64encode(photo).decode()]}).encode()
        digest = server.call("/classify", photo, headers).headers["Model-Digest"]
        as_json = headers | {"Content-Type": "application/json"}
        assert post(browser, url, images, "Model-Digest", headers=as_json) == [200, digest]
        assert post(browser, url, b"text")[0] == (401 if key else 400)
        status, length = post(browser, f"{server.url}/v2/models/tiny/infer", infer, HEADER_LENGTH, headers=headers)
        assert (status, length.isdigit()) == (200, True)
        browser.get(site.replace("site.", "other."))
        assert post(browser, url, photo, headers=headers) == "blocked"


def test_the_servers_page_works_under_an_allowed_name(browser, tiny_file, photo):
    with served("--model", tiny_file, "--allow-origin=http://photos.test") as server:
        browser.get(f"http://photos.test:{server.port}")
        give(browser, "paste", "a.jpg", photo)
        ending(browser, 1)
        assert len(texts(browser, "ol bdi")) == 3
