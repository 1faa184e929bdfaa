"""A server on loopback, in this process or in its own, and plain clients for it."""

import http.client
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from resrun.runtime.predictor import Predictor
from resrun.server import running
from tests.commands import call, start

PATIENCE = 240  # a first run compiles, beside other tests


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        assert list(self.json) == ["error"]
        return f"{self.status} {self.json['error']}"


def reply_on(connection):
    with connection:
        (response := http.client.HTTPResponse(connection)).begin()
        return Reply(response.status, response.headers, response.read())


def form(*files):
    """Of (name, bytes): the body, and its headers."""
    head = '--edge\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    parts = b"".join(head.format(name).encode() + data + b"\r\n" for name, data in files)
    return parts + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = {}  # of every request

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def begin(self, path, body=None, headers=None):
        """Send a request, or as much of one as is given, and leave its answer unread."""
        fields = (
            {"Host": f"127.0.0.1:{self.port}"}
            | ({} if body is None else {"Content-Length": len(body)})
            | self.headers
            | (headers or {})
        )
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
        connection = self.connect()
        connection.sendall(f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{lines}\r\n".encode())
        connection.sendall(body or b"")
        return connection

    def call(self, path, body=None, headers=None):
        return reply_on(self.begin(path, body, headers))

    def is_ready(self):
        try:
            return self.call("/v2/health/ready").status == 200
        except ConnectionError:  # a short --body-timeout, on a busy machine
            return False

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@contextmanager
def served(*flags, wait=True):
    """In this process, so that a test can hold its work. The command parses the flags."""
    with mock.patch.object(running, "serve") as parsed:
        done = call("serve", "--port=0", "--quiet", *flags)
    assert done.status == 0, done.err
    servers, listeners = [], []

    class Server(uvicorn.Server):
        async def serve(self, sockets):
            servers.append(self)
            listeners.extend(sockets)
            await super().serve(sockets)

    thread = threading.Thread(target=running.serve, args=parsed.call_args.args, daemon=True)
    with mock.patch.object(uvicorn, "Server", Server):
        thread.start()
        until(lambda: listeners or not thread.is_alive())
    try:
        client = Client(listeners[0].getsockname()[1])
        until(lambda: not wait or client.is_ready())
        yield client
    finally:
        servers[0].should_exit = True
        thread.join(PATIENCE)


@contextmanager
def held():
    """No batch runs until it is released. Gives the size of each that has started, and the call that releases."""
    gate, sizes, run = threading.Event(), [], Predictor.run

    def waiting(self, schedule, images):
        sizes.append(len(images))
        gate.wait()
        return run(self, schedule, images)

    with mock.patch.object(Predictor, "run", waiting):
        try:
            yield sizes, gate.set
        finally:
            gate.set()


@contextmanager
def spawned(*flags, env=None):
    """In a process of its own. Gives that, a client, and what it logged before it was ready."""
    with start("serve", "--port=0", *flags, env=env) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving .*:(\d+)\n", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield process, Client(int(found[1])), log
        finally:
            process.kill()
