"""Limits and overload. A gate holds the work, so that nothing here depends on the machine's speed."""

import gc
import gzip
import io
import socket
import struct
import zlib
from contextlib import ExitStack
from unittest import mock

import pytest
from PIL import Image

from resrun.data.images.streams import FileBytes
from resrun.server import limits
from tests.server.serving import form, held, reply_on, served, until


@pytest.fixture(scope="module")
def narrow(tiny_file):
    """One thread, so a held batch is the only one."""
    with served("--model", tiny_file, "--threads=1", "--max-queue=12") as client:
        yield client


def until_queued(server, count):
    until(lambda: server.metric("resrun_queue_images") == count)


def test_a_long_body_is_refused_before_it_is_sent(server):
    assert (
        server.call("/classify", b"", {"Content-Length": 10**12}).refusal == "413 the body is over the limit of 2.0 MB"
    )


@pytest.mark.parametrize(("query", "size", "status"), [("", 25_000_000, 413), ("?top_k=1", 1_900_000, 400)])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(server, query, size, status):
    assert server.call(f"/classify{query}", bytes(size), {"Connection": "close"}).status == status


def test_a_form_on_its_way_holds_no_place_in_the_queue(narrow, photo):
    body, headers = form(*[("a", b"x")] * 12)
    until(lambda: narrow.metric("resrun_queue_bytes") == 0)
    with narrow.begin("/classify", body[:-10], headers | {"Content-Length": len(body)}):
        until(lambda: narrow.metric("resrun_queue_bytes") > 0)
        assert narrow.call("/classify", photo).status == 200


def test_a_body_of_no_stated_length_is_refused_before_its_end(server):
    chunks = b"%x\r\n%s\r\n" % (2_000_001, bytes(2_000_001))
    assert server.call("/classify", chunks, {"Content-Length": None, "Transfer-Encoding": "chunked"}).status == 413


def test_the_limit_is_on_the_unpacked_body(server):
    assert server.call("/classify", gzip.compress(bytes(20_000_000)), {"Content-Encoding": "gzip"}).status == 413


def test_too_many_files_are_refused_before_the_forms_end(server, photo):
    assert len(server.call("/classify", *form(*[("a", photo)] * 64)).json) == 64
    body, headers = form(*[("a", photo)] * 65)
    reply = server.call("/classify", body[:-100], headers | {"Content-Length": len(body)})
    assert reply.refusal == "413 a request may have at most 64 images"


def test_too_many_pixels_are_refused_from_the_header(server):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    refusal = server.call("/classify", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]).refusal
    assert refusal.startswith("413 ")
    assert "megapixels" in refusal


def test_an_unreadable_upload_is_freed_without_the_garbage_collector(server, photo):
    unreadable = bytes(1000), photo[:-400]
    gc.collect()
    gc.disable()
    try:
        for data in unreadable:
            assert server.call("/classify", data).status == 400
            assert "error" in server.call("/classify", *form(("a", photo), ("b", data))).json[1]
        until(lambda: not any(type(each) is FileBytes and each.data in unreadable for each in gc.get_objects()))
    finally:
        gc.enable()


def test_a_slow_client_is_cut_off(tiny_file):
    with served("--model", tiny_file, "--body-timeout=3") as server, server.connect() as silent:
        assert server.call("/classify", b"part", {"Content-Length": 100}).refusal.startswith("408 ")
        assert silent.recv(1) == b""


def test_a_lone_request_starts_at_once_and_those_that_wait_share_batches(narrow, photo):
    with held() as (sizes, release):
        waiting = [narrow.begin("/classify", photo)]
        until(lambda: sizes == [1])
        waiting += [narrow.begin("/classify", photo) for _ in range(11)]
        until_queued(narrow, 12)
        full = narrow.call("/classify", b"", {"Content-Length": 1000})
        assert (full.status, full.headers["Retry-After"]) == (503, "1")
        assert narrow.call("/v2/health/ready").status == 200
        release()
        answers = {reply_on(each).body for each in waiting}
    assert (sum(sizes), sizes[1] > 1) == (12, True)
    assert answers == {narrow.call("/classify", photo).body}
    until_queued(narrow, 0)


def test_a_client_that_leaves_costs_no_more_work(narrow, photo):
    with held() as (sizes, release):
        first = narrow.begin("/classify", photo)
        until(lambda: sizes == [1])
        with narrow.begin("/classify", *form(*[("a", photo)] * 8)):
            until_queued(narrow, 9)
        until_queued(narrow, 1)
        release()
        assert (reply_on(first).status, narrow.call("/classify", photo).status) == (200, 200)
    assert sizes == [1, 1]
    until(lambda: narrow.metric("resrun_queue_bytes") == 0)


def test_bodies_in_flight_are_bounded_in_bytes(tiny_file, photo):
    with mock.patch.object(limits, "REQUESTS_BYTES", (0, 0)), served("--model", tiny_file, "--max-body=1MB") as server:
        with server.begin("/classify", bytes(900_000), {"Content-Length": 10**6}):
            until(lambda: server.metric("resrun_queue_bytes") > 1_100_000)
            assert server.call("/classify", b"", {"Content-Length": 10**6}).status == 503
            assert server.call("/classify", photo).status == 200
        until(lambda: server.metric("resrun_queue_bytes") == 0)
        assert server.call("/classify", b"[" * 20_000).refusal.startswith("413 this request and its answer")


@pytest.mark.parametrize(
    ("path", "connection"),
    [("/classify", None), ("/classify", "close"), ("/v2/models/tiny/infer", None), ("/other", "close")],
)
def test_stalled_uploads_leave_the_health_routes_answering(tiny_file, photo, path, connection):
    flags = "--model", tiny_file, "--body-timeout=240"
    with mock.patch.object(limits, "CONNECTIONS", (8, 8)), served(*flags) as server:
        with ExitStack() as stack:
            headers, stalled = {"Content-Length": len(photo), "Connection": connection, "Expect": "100-continue"}, []
            for _ in range(20):
                stalled.append(stack.enter_context(server.begin(path, photo[:9], headers)))
                stalled[-1].recv(1, socket.MSG_PEEK)  # the server has begun on it
                assert [server.call(f"/v2/health/{each}").status for each in ("live", "ready")] == [200, 200]
            if path == "/classify":
                assert server.call(path, photo).refusal.startswith("503 the server is full")
                stalled[0].sendall(photo[9:])
                assert reply_on(stalled[0]).status == 200  # an admitted upload is never closed to make room
        until(lambda: server.metric("resrun_queue_bytes") == 0)
        assert server.call("/classify", photo).status == 200


def test_silent_connections_cannot_shut_others_out(tiny_file, photo):
    with mock.patch.object(limits, "CONNECTIONS", (4, 4)), served("--model", tiny_file) as server, ExitStack() as stack:
        silent = [stack.enter_context(server.connect()) for _ in range(10)]
        assert [reply_on(each).status for each in silent[:6]] == [503] * 6
        assert server.call("/classify", photo).status == 200
