"""The server's limits, and the account of the requests in flight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from resrun.errors import UsageError
from resrun.jobs.requests import Serve
from resrun.system.machine import format_bytes, parse_bytes
from resrun.system.text import counted

MOST_IMAGES = 64  # in one request
LARGEST_SIDE = 1024  # of a tensor, unless the model's own is larger
BODY_BYTES = 64_000_000
COPIES_OF_A_BODY = 1.25  # a buffer grows by an eighth at a time
CONNECTION_BYTES = 250_000  # a connection's buffers, at their fullest
CONNECTIONS = 32, 512  # the most stays under the usual limit of open files
REQUESTS_BYTES = 8_000_000, 512_000_000
REQUESTS_SHARE, CONNECTIONS_SHARE = 0.2, 0.1  # of the budget's room


@dataclass(frozen=True)
class Limits:
    body: int
    images: int  # in one request
    queue: int  # images in all
    pool: int  # bytes that all the requests in flight may hold
    connections: int
    seconds: float

    @classmethod
    def within(cls, room: int, threads: int, request: Serve) -> "Limits":
        """The limits for a server with `room` bytes of free memory, unless the command's options set them."""
        pool = _between(int(REQUESTS_SHARE * room), *REQUESTS_BYTES)
        body = min(BODY_BYTES, pool // 2) if request.max_body is None else _body_bytes(request.max_body)
        queue = request.max_queue or max(2 * MOST_IMAGES, 8 * threads)
        connections = _between(int(CONNECTIONS_SHARE * room) // CONNECTION_BYTES, *CONNECTIONS)
        return cls(body, min(MOST_IMAGES, queue), queue, max(pool, 2 * body), connections, request.body_timeout)

    @property
    def requests(self) -> int:
        """The most that may be in flight. The other connections stay free for health checks and refusals."""
        return self.connections - self.connections // 4

    @property
    def bytes(self) -> int:
        return self.pool + self.connections * CONNECTION_BYTES

    def check_body(self, size: int) -> None:
        if size > self.body:
            raise HTTPException(413, f"the body is over the limit of {format_bytes(self.body)}")

    def check_images(self, count: int) -> None:
        if count > self.images:
            raise HTTPException(413, f"a request may have at most {counted(self.images, 'image')}")


def _between(value: int, least: int, most: int) -> int:
    return max(least, min(most, value))


def _body_bytes(text: str) -> int:
    try:
        return parse_bytes(text)
    except UsageError:
        raise UsageError(f"--max-body must be a size such as 20MB, not {text!r}") from None


def unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause}: try again shortly", {"Retry-After": "1"})


class Load:
    """The requests in flight, with their bytes and images. Only the event loop's thread uses it."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.requests, self.bytes, self.images = limits, 0, 0, 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        """Yield one request's account, and release its bytes, images and slot when the request ends."""
        share = Share(self)
        try:
            yield share
        finally:
            self.requests -= share.is_admitted
            share.is_admitted = False
            self.bytes -= share.bytes
            self.images -= share.images


class Share:
    """One request's share of the load. Bytes count as they arrive, so a slow sender reserves nothing ahead."""

    def __init__(self, load: Load) -> None:
        self._load, self.limits, self.bytes, self.images = load, load.limits, 0, 0
        self.is_admitted = False

    def admit(self) -> None:
        """Count the request as in flight, so that its connection is not evicted. Raises 503 if the server is full."""
        if self._load.requests >= self.limits.requests:
            raise unavailable("the server is full")
        self._load.requests += 1
        self.is_admitted = True

    def check(self, size: float = 0, images: int = 0) -> None:
        """Raise 413 for what could never fit, and 503 for what does not fit now."""
        limits, load = self.limits, self._load
        limits.check_images(self.images + images)
        if self.bytes + size > limits.pool:
            raise HTTPException(
                413,
                f"this request and its answer need more memory than the {format_bytes(limits.pool)} that requests "
                "may hold. Send fewer images at once, and tensors as binary data",
            )
        if load.bytes + size > limits.pool or load.images + images > limits.queue:
            raise unavailable("the server is full")

    def take(self, size: float = 0, images: int = 0) -> None:
        self.check(size, images)
        for account in self, self._load:
            account.bytes += int(size)
            account.images += images
