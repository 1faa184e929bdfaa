"""`Switch`: the model that requests use, and the pause in which it can be replaced."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from resrun.server.service import Service


class Switch:
    """A readers-writer lock. On the event loop, `async with switch as service` keeps that service until it ends."""

    def __init__(self, service: Service) -> None:
        self.service = service  # assign it only while paused
        self._users, self._changed = 0, threading.Condition()
        self._pause: Future[None] | None = None

    async def __aenter__(self) -> Service:
        while True:
            with self._changed:
                if not (pause := self._pause):
                    self._users += 1
                    return self.service
            await asyncio.wrap_future(pause)

    async def __aexit__(self, *_: object) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the requests that use the service, and hold new ones until the block ends."""
        (pause := Future[None]()).set_running_or_notify_cancel()  # so that no waiting request can cancel it
        try:
            with self._changed:
                self._pause = pause
                self._changed.wait_for(lambda: not self._users)
            yield
        finally:
            self._pause = None
            pause.set_result(None)
