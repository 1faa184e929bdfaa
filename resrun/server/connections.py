"""Bounds on connections, which uvicorn lacks: their number, their buffers, and the time that a client may take."""

import asyncio
import json
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from resrun.server.limits import Limits, Share, unavailable

READ_BYTES = 1 << 16
_FULL = json.dumps({"error": unavailable("the server has too many connections").detail}).encode()
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(_FULL), _FULL)
)


class BoundedConnection(H11Protocol):
    """An HTTP connection that times out a slow client, and evicts the longest idle one when there are too many."""

    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self.idle_since = 0.0

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def is_evictable(self) -> bool:
        """Whether it has no admitted request. Some always qualify, as the request limit is below the connections'."""
        share = self.scope.get("share") if self.scope else None
        return not (isinstance(share, Share) and share.is_admitted)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = READ_BYTES  # type: ignore[attr-defined]
        self._start_timer()
        if len(self.connections) <= self._limits.connections:
            return
        # The longest idle is closed, so that silent connections cannot shut others out.
        others = (each for each in self.connections if isinstance(each, BoundedConnection) and each.is_evictable)
        leaving = min(others, key=lambda each: each.idle_since)
        if leaving.cycle is None or not leaving.cycle.response_started:
            leaving.transport.write(_REFUSAL)
        self.connections.discard(leaving)
        leaving.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._start_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start_timer()
        super().pause_writing()

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.idle_since = self.loop.time()
        self._timer = self.loop.call_later(self._limits.seconds, self._time_out)

    def _time_out(self) -> None:
        if self.is_idle or self.flow.write_paused:
            self.transport.abort()
