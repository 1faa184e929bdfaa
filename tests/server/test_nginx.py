"""The server and its page behind nginx with TLS, configured as the guide says. All of it is on loopback."""

import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.conftest import skip_or_fail
from tests.server.serving import Client, served, until
from tests.server.test_page import choose, ending, enter_key, status, texts
from tests.server.test_running import refuses
from tests.test_docs import ROOT, blocks

SURROUNDINGS = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include site.conf;
}
"""
CERTIFICATE = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=photos"
CERTIFICATE += " -addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem"


class TlsClient(Client):
    def connect(self):
        context = ssl.create_default_context(cafile="fullchain.pem")
        return context.wrap_socket(super().connect(), server_hostname="127.0.0.1")


@contextmanager
def nginx_before(server):
    """The guide's site, with only its ports and its certificate's folder replaced."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or skip_or_fail("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ((_, site),) = blocks(ROOT / "docs/serving.md", "nginx")
    changes = {"listen 443": f"listen 127.0.0.1:{port}", ":8000": f":{server.port}", "/etc/ssl/photos": str(Path.cwd())}
    for old, new in changes.items():
        assert old in site
        site = site.replace(old, new)
    Path("site.conf").write_text(site)
    Path("nginx.conf").write_text(SURROUNDINGS)
    subprocess.run(CERTIFICATE.split(), check=True, capture_output=True)
    with subprocess.Popen([program, "-e", "stderr", "-p", Path.cwd(), "-c", "nginx.conf"]) as process:
        try:
            until(lambda: process.poll() is not None or not refuses(Client(port)))
            yield TlsClient(port)
        finally:
            process.terminate()


@pytest.fixture
def browser(chromium):
    chromium.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})  # it is self-signed
    return chromium


def test_the_guides_proxy(browser, tiny_file, photo, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    with served("--model", tiny_file) as server:
        expected = server.call("/classify", photo, key := {"Authorization": "Bearer sesame"})
    with nginx_before(server) as proxy:
        with served("--model", tiny_file, f"--port={server.port}"):
            reply = proxy.call("/classify", photo, key | {"Host": "photos.example.com"})
            assert (reply.json, reply.headers["Model-Digest"]) == (expected.json, expected.headers["Model-Digest"])
            assert [proxy.call(path).status for path in ("/health", "/metrics")] == [200, 401]
            browser.get(f"https://127.0.0.1:{proxy.port}")
            choose(browser, {"a.jpg": photo.ljust(3_700_000, b"\0"), "huge.jpg": photo.ljust(68_000_000, b"\0")})
            enter_key(browser, "sesame")
            assert ending(browser, 2) == "Done: 1 classified, 0 unsure, 1 failed"
            assert texts(browser, ".note")[1] == "Failed: its 68.0 MB is over the upload limit of a proxy (status 413)"
        choose(browser, {"during a restart.jpg": photo})  # nginx answers 502
        until(lambda: status(browser).startswith("Waiting for the server"))
        with served("--model", tiny_file, f"--port={server.port}"):
            assert ending(browser, 3) == "Done: 2 classified, 0 unsure, 1 failed"
    assert texts(browser, "ol bdi") == [each["label"] for each in expected.json[0]["predictions"]] * 2
