"""Starting and stopping the server."""

import asyncio
import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn

from resrun.errors import Error, UsageError
from resrun.jobs.requests import Serve
from resrun.runtime.observer import Observer
from resrun.server.access import Access, require_key_for
from resrun.server.app import Application
from resrun.server.connections import BoundedConnection
from resrun.server.loading import Loader
from resrun.server.routes import Routes
from resrun.system.machine import format_bytes
from resrun.system.pool import Lane
from resrun.system.signals import noting_hangups, terminate_as_success

log = logging.getLogger("resrun")

SIGNAL_SECONDS = 0.2
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")


def serve(request: Serve, observer: Observer) -> None:
    name, access = _name(request), Access.of(request)
    with terminate_as_success(), noting_hangups() as hangups, _listening(request, access) as listener:
        address, port = listener.getsockname()[:2]
        loader = Loader(request)
        switch, limits = loader.switch, loader.limits
        if plan := switch.service.memory_plan(limits.queue):
            observer.planned(plan)
        routes = Routes(switch, name, limits, needs_key=bool(access.key))

        def reload_if_asked() -> None:
            if hangups:
                hangups.clear()  # first, so that a signal during this reload causes another
                routes.metrics.count_reload(loader.reload(), switch.service.digest)

        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # clients must not fill the log
        config = uvicorn.Config(
            Application(routes, access),
            http=partial(BoundedConnection, limits),  # type: ignore[arg-type]
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(limits.seconds) + 1,
        )
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("Listening on %s, for requests of up to %s. Warming up.", url, format_bytes(limits.body))
        if access.origins:
            log.info("Pages from %s may call it.", ", ".join(access.origins))
        with _running(uvicorn.Server(config), listener) as ended:
            switch.service.warm_up()
            switch.service.warm_up_batches()
            routes.is_ready = True
            log.info("Digest: %s", switch.service.digest)
            log.info("Serving %s at %s", name, url)
            _await(ended, reload_if_asked)


def _await(ended: Future[None], between: Callable[[], None] = lambda: None) -> None:
    """Wait for `ended` in short spells, since Python runs signal handlers only when the main thread wakes."""
    while not wait([ended], SIGNAL_SECONDS).done:
        between()
    ended.result()


@contextmanager
def _running(server: uvicorn.Server, listener: socket.socket) -> Iterator[Future[None]]:
    """Run the server on another thread, so that a signal interrupts this one at once, even while it compiles."""
    ended = Lane(1).submit(lambda: asyncio.run(server.serve([listener])))
    try:
        yield ended
    finally:
        server.should_exit = True
        try:
            _await(ended)
        finally:  # a second signal does not wait for the requests in flight
            server.force_exit = True
            ended.result()


def _listening(request: Serve, access: Access) -> socket.socket:
    host, port = request.host, request.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        require_key_for(str(address[0]), request, access)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}. Give another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits for its head's ACK
    return listener


def _name(request: Serve) -> str:
    if request.name is None:
        path = Path(os.path.abspath(request.model.model))
        return _NOT_IN_A_NAME.sub("_", path.stem if path.is_file() else path.name) or "model"
    if not request.name.strip(".") or _NOT_IN_A_NAME.search(request.name):
        raise UsageError(f"--name goes in a URL, so it takes letters, digits, _, - and . alone; not {request.name!r}")
    return request.name
