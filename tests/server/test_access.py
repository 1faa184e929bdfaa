"""Host, Origin and the address to listen on. Every server here is on loopback, and other names are only headers."""

import re
import socket
from pathlib import Path
from unittest import mock

import pytest

from tests.commands import call
from tests.server.serving import served

GUIDE = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
PUBLIC = "https://photos.example.com"


@pytest.fixture
def bound():
    """The addresses that servers ask for. They get loopback instead."""
    asked, create = [], socket.create_server

    def on_loopback(address, family):
        asked.append(address[0])
        return create(("127.0.0.1", 0))

    with mock.patch.object(socket, "create_server", on_loopback):
        yield asked


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost:9000", "LocalHost", "[::1]:8000", "a.localhost", "192.0.2.1"])
def test_a_host_that_no_site_can_own_is_answered(server, photo, host):
    for origin in None, f"http://{host.lower()}":
        assert server.call("/classify", photo, {"Host": host, "Origin": origin}).status == 200


@pytest.mark.parametrize(
    "host", ["a.test:8000", "localhost.a.test", "127.0.0.1.a.test", "alocalhost", "a.test@localhost", "a.local", "[:é"]
)
def test_another_host_gets_only_the_health_routes(server, photo, host):
    for path, body in ("/classify", photo), ("/", None), ("/metrics", None), ("/v2/models/tiny", None), ("/x", None):
        for origin in None, f"http://{host}":
            assert server.call(path, body, {"Host": host, "Origin": origin}).refusal.startswith("403 ")
    assert {server.call(f"/v2/health/{each}", None, {"Host": host}).status for each in ("live", "ready")} == {200}


@pytest.mark.parametrize("origin", ["https://a.test", "null", "http://127.0.0.1:1", "http://localhost", ""])
@pytest.mark.parametrize("path", ["/classify", "/embed", "/v2/models/tiny/infer"])
def test_another_origin_is_refused_before_its_body_is_read(server, path, origin):
    reply = server.call(path, b"", {"Origin": origin, "Content-Length": 1000})
    assert (reply.refusal[:4], reply.headers["Access-Control-Allow-Origin"]) == ("403 ", None)


@pytest.mark.parametrize(
    "headers",
    [{"Host": "a.test:81"}, {"Origin": "http://localhost:3000"}, {"Host": "a.test", "Origin": "https://a.test"}],
)
def test_the_option_that_a_403_names_admits_that_caller_alone(server, tiny_file, photo, headers):
    advice = re.search(r"(--allow-origin) ([^\s,]+)", server.call("/classify", photo, headers).refusal).groups()
    with served("--model", tiny_file, *advice) as allowing:
        assert allowing.call("/classify", photo, headers).status == 200
        for other in {"Host": "b.test"}, {"Origin": "http://localhost:3001"}, {"Origin": "http://a.test"}:
            assert allowing.call("/classify", photo, other).status == 403


def test_a_url_is_allowed_as_the_origin_that_a_browser_sends(tiny_file, photo):
    urls = {"HTTPS://A.test:443/app/?q": "https://a.test", "http://[::1]:3000/": "http://[::1]:3000"}
    with served("--model", tiny_file, *(f"--allow-origin={url}" for url in urls)) as server:
        for origin in urls.values():
            reply = server.call("/classify", photo, {"Origin": origin})
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)


@pytest.mark.parametrize(
    "url", ["*", "null", "localhost:3000", "https://*.a.test", "file:///a.html", "http://a@b.test"]
)
def test_what_is_not_one_origin_is_refused(tiny_file, url):
    done = call("serve", "--model", tiny_file, "--port=0", "--allow-origin", url)
    assert (done.status, "such as http://localhost:3000" in done.err) == (2, True)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_another_address_without_a_key_is_refused_before_it_is_bound(tiny_file, bound, host):
    done = call("serve", "--model", tiny_file, "--host", host)
    assert (done.status, bound) == (2, [])
    assert re.search("Set RESRUN_API_KEY.*--no-key", done.err)


def test_with_a_key_any_address_and_name_will_do(tiny_file, photo, bound, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    headers = {"Host": "photos.example.com", "Origin": PUBLIC}
    with served("--model", tiny_file, "--host=0.0.0.0") as server:
        assert server.call("/classify", photo, headers).status == 401
        assert server.call("/classify", photo, headers | {"Authorization": "Bearer sesame"}).status == 200
        assert server.call("/classify").status == 401  # not 405
    assert bound == ["0.0.0.0"]
    done = call("serve", "--model", tiny_file, "--no-key")
    assert (done.status, "--no-key is given" in done.err) == (2, True)


IN_A_CONTAINER = [{"Host": name} for name in ("localhost:8000", "resrun:8000", "resrun.default.svc:8000")]
FROM_A_PROXY = [{"Host": "photos.example.com"}, {"Host": "photos.example.com", "Origin": PUBLIC}, {"Origin": PUBLIC}]


@pytest.mark.parametrize(
    ("options", "callers"),
    [
        ("--host 0.0.0.0 --no-key", [*IN_A_CONTAINER, {"Host": "resrun.default.svc.cluster.local"}]),
        (f"--allow-origin {PUBLIC}", FROM_A_PROXY),
        (f"--host 0.0.0.0 --no-key --allow-origin {PUBLIC}", [*FROM_A_PROXY, {"Host": "resrun", "Origin": PUBLIC}]),
    ],
)
def test_the_guides_containers_and_proxies(tiny_file, photo, bound, options, callers):
    assert f"| `{options}` |" in GUIDE
    with served("--model", tiny_file, *options.split()) as server:
        assert {server.call("/classify", photo, headers).status for headers in callers} == {200}
        for other in {"Host": "a.test", "X-Forwarded-Host": "localhost"}, {"Origin": "http://a.test"}:
            assert server.call("/classify", photo, other).status == 403
    assert bound == ["0.0.0.0" if "--host" in options else "127.0.0.1"]
