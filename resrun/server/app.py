"""What every request passes through: the key, its share of the load, errors as JSON, and the metrics."""

import asyncio
import hmac
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from traceback import clear_frames

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.types import Message, Receive, Scope, Send

from resrun.errors import Error, UsageError
from resrun.server.limits import unavailable
from resrun.server.routes import OPEN_PATHS, Routes

log = logging.getLogger("resrun")

CLIENT_LEFT = 499  # as in nginx's logs


class Application:
    def __init__(self, routes: Routes, key: str | None) -> None:
        self._routes, self._table, self._key = routes, routes.table(), key and key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, metrics, has_more = time.perf_counter(), self._routes.metrics, True

        async def received() -> Message:
            nonlocal has_more
            has_more = (message := await receive()).get("more_body", False)
            return message

        with self._routes.load.share() as scope["share"]:
            response = await self._response(request := Request(scope, received))
            route = scope.get("pattern", "other")  # never the client's own text, which would grow the metrics
            metrics.requests.labels(route, response.status_code).inc()
            metrics.seconds.labels(route).observe(time.perf_counter() - start)
            headers = [*response.raw_headers, (b"x-content-type-options", b"nosniff")]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            await send({"type": "http.response.body", "more_body": True})  # a slow reader's answer still holds memory
        # To close with the body unread would reset the connection, and the client would never see its refusal.
        if "close" in request.headers.get("connection", "").lower() or scope["http_version"] == "1.0":
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(self._routes.load.limits.seconds):
                    while has_more and "connection" not in response.headers:
                        await received()
        await send({"type": "http.response.body"})

    async def _response(self, request: Request) -> Response:
        try:
            return await self._routed(request)
        except asyncio.CancelledError:
            return _failure(unavailable("the server is stopping"))
        except Exception as error:
            response = _failure(error)
            clear_frames(error.__traceback__)  # they hold the body, and may hold the error, until a collection
            return response

    async def _routed(self, request: Request) -> Response:
        scope = request.scope
        matches = ((route, *route.matches(scope)) for route in self._table)
        route, match, found = next((each for each in matches if each[1] != Match.NONE), (None, None, {}))
        if route:
            scope.update(found, pattern=route.path)
        if self._key and scope["path"] not in OPEN_PATHS:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), self._key)):
                advice = "this server needs its key, in the header Authorization: Bearer KEY"
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if not route:
            raise HTTPException(
                404, "there is no such route. POST images to /classify or /embed, and tensors to /v2/models/NAME/infer"
            )
        if match != Match.FULL:
            allowed = ", ".join(sorted(route.methods or ()))
            raise HTTPException(405, f"this route takes {allowed}", {"Allow": allowed})
        response: Response = await route.endpoint(request)
        return response


def _failure(error: Exception) -> Response:
    def refusal(status: int, message: object, headers: Mapping[str, str] | None = None) -> Response:
        return JSONResponse({"error": str(message).encode(errors="replace").decode()}, status, headers)

    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, error.headers)
    if isinstance(error, ClientDisconnect):
        return refusal(CLIENT_LEFT, "the client left")
    if isinstance(error, UsageError):
        return refusal(400, error)
    log.error("a request failed: %s", error if isinstance(error, Error) else repr(error))
    return refusal(500, error if isinstance(error, Error) else "the server failed. Its log has the cause")
