"""Starting, the key, and stopping."""

import os
import re
import signal
import socket
import sys
from unittest import mock

import psutil
import pytest

from resrun.cli import commands
from tests.commands import call, finish, start
from tests.server.serving import held, reply_on, served, spawned, until


def test_it_is_live_while_it_warms_up_but_not_ready(tiny_file, photo):
    with held() as (_, release), served("--model", tiny_file, "--name=m", wait=False) as server:
        paths = "/v2/health/live", "/v2/health/ready", "/v2/models/m/ready", "/health"
        assert [server.call(path).status for path in paths] == [200, 400, 400, 503]
        assert server.call("/classify", b"", {"Content-Length": 9}).headers["Retry-After"] == "1"
        release()
        until(lambda: server.call("/v2/models/m/ready").status == 200)
        assert server.call("/classify", photo).status == 200


def test_the_key_guards_all_but_health_and_the_page(tiny_file, photo, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    guarded = dict.fromkeys(
        ["/metrics", "/openapi.json", "/v2", "/v2/models/tiny/config", "/v2/models/tiny", "/v2/models/tiny/ready"]
    )
    guarded |= {"/classify": photo, "/embed": photo}
    with served("--model", tiny_file) as server:
        assert {server.call(path).status for path in ("/", "/health", "/v2/health/live", "/v2/health/ready")} == {200}
        for path, body in guarded.items():
            for wrong in None, "Bearer sesam", "Bearer sésame", "Basic sesame", "Bearer":
                reply = server.call(path, body, {"Authorization": wrong})
                assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert server.call(path, body, {"Authorization": "bearer sesame"}).status == 200
        assert {server.call(path, b"{}").status for path in ("/v2/models/tiny/infer", "/other")} == {401}


def refuses(client):
    try:
        client.connect().close()
    except ConnectionError:
        return True
    return False


def test_sigterm_finishes_the_request_in_flight_and_exits_0(tiny_file, photo):
    with spawned("--model", tiny_file, "--body-timeout=240") as (process, server, log):
        assert "Serving tiny at http://127.0.0.1:" in log
        assert "RESRUN_API_KEY" not in log
        expected = server.call("/classify", photo).json
        begun = server.begin("/classify", photo[:100], {"Content-Length": len(photo)})
        until(lambda: server.metric("resrun_queue_bytes") == 125)
        process.send_signal(signal.SIGTERM)
        until(lambda: refuses(server))
        begun.sendall(photo[100:])
        assert reply_on(begun).json == expected
        assert finish(process).status == 0


def test_a_second_ctrl_c_refuses_the_request_in_flight(tiny_file):
    with spawned("--model", tiny_file, "--body-timeout=240") as (process, server, _):
        begun = server.begin("/classify", b"part", {"Content-Length": 100})
        until(lambda: server.metric("resrun_queue_bytes"))
        process.send_signal(signal.SIGINT)
        until(lambda: refuses(server))
        process.send_signal(signal.SIGINT)
        assert (reply_on(begun).status, finish(process).status) == (503, 130)


@pytest.mark.skipif(sys.platform != "linux", reason="sends a signal to one thread")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_that_another_thread_receives_stops_it(tiny_file, number, status):
    with spawned("--model", tiny_file) as (process, server, _):
        assert server.is_ready()
        os.kill(next(each.id for each in psutil.Process(process.pid).threads() if each.id != process.pid), number)
        assert finish(process).status == status


def test_the_memory_that_a_refusal_names_is_enough(tiny_file):
    flags = "--model", tiny_file, "--image-size=2000", "--threads=1"
    least = re.search(r"at least (\d+MB)", finish(start("serve", "--port=0", *flags, "--memory=200MB")).err)[1]
    with spawned(*flags, "--memory", least) as (_, server, _):
        assert server.is_ready()


def test_a_port_in_use(tiny_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = call("serve", "--model", tiny_file, "--port", taken.getsockname()[1])
    assert (done.status, "another --host or --port" in done.err) == (1, True)


@pytest.mark.parametrize(
    "flag", ["--name=a/b", "--max-body=big", "--min-probability=2", "--reject-unknown", "--memory=1MB"]
)
def test_a_wrong_call_ends_before_it_serves(tiny_file, flag):
    done = call("serve", "--model", tiny_file, "--port=0", flag)
    assert done.status in (1, 2)
    assert "Listening" not in done.err


def test_an_empty_key_does_not_open_the_server(tiny_file, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "")
    assert call("serve", "--model", tiny_file, "--port=0").status == 2


def test_without_the_extra_it_says_how_to_install_it():
    with mock.patch.object(commands, "find_spec", return_value=None):
        done = call("serve")
    assert (done.status, "pip install '.[serve]'" in done.err) == (1, True)
