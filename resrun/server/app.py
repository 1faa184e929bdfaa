"""What every request passes through: access checks, its share of the load, errors as JSON, and the metrics."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from traceback import clear_frames

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from resrun.errors import Error, UsageError
from resrun.server.access import Access
from resrun.server.limits import unavailable
from resrun.server.protocol import HEADER_LENGTH
from resrun.server.routes import Endpoint, Routes
from resrun.server.service import DIGEST_HEADER

log = logging.getLogger("resrun")

CLIENT_LEFT = 499  # as in nginx's logs


class Application:
    """The ASGI application: the routes, with access checks, load accounting, metrics and JSON errors."""

    def __init__(self, routes: Routes, access: Access) -> None:
        self._load, self._metrics, self._access = routes.load, routes.metrics, access
        table = [Route(path, partial(self._respond, work), methods=[method]) for method, path, work in routes.table()]
        self._patterns: dict[object, str] = {route.endpoint: route.path for route in table}
        self._app = Starlette(routes=table, exception_handlers={HTTPException: self._unrouted})
        self._app.router.redirect_slashes = False
        if access.origins:
            self._app.add_middleware(
                CORSMiddleware,
                allow_origins=access.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After", HEADER_LENGTH, DIGEST_HEADER],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, has_more, is_closing = time.perf_counter(), True, False

        async def received() -> Message:
            nonlocal has_more
            has_more = (message := await receive()).get("more_body", False)
            return message

        async def send_unfinished(message: Message) -> None:
            nonlocal is_closing
            if message["type"] != "http.response.start":
                return await send({**message, "more_body": True})
            route = self._patterns.get(scope.get("endpoint"), "other")  # the client's own text would grow the metrics
            self._metrics.count_request(route, message["status"], time.perf_counter() - start)
            is_closing = "connection" in Headers(raw=message["headers"])
            return await send({**message, "headers": [*message["headers"], (b"x-content-type-options", b"nosniff")]})

        with self._load.share() as scope["share"]:
            await self._app(scope, received, send_unfinished)
            await send({"type": "http.response.body", "more_body": True})  # a slow reader's answer still holds memory
        # To close with the body unread would reset the connection, and the client would never see its refusal.
        if "close" in Headers(scope=scope).get("connection", "").lower() or scope["http_version"] == "1.0":
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(self._load.limits.seconds):
                    while has_more and not is_closing:
                        await received()
        await send({"type": "http.response.body"})

    async def _respond(self, work: Endpoint, request: Request) -> Response:
        try:
            self._access.check(request)
            return await work(request)
        except asyncio.CancelledError:
            return _failure(unavailable("the server is stopping"))
        except Exception as error:
            response = _failure(error)
            clear_frames(error.__traceback__)  # they hold the body, and may hold the error, until a collection
            return response

    async def _unrouted(self, request: Request, error: Exception) -> Response:
        """Answer the router's 404 or 405, after the access check."""

        async def refuse(_: Request) -> Response:
            if isinstance(error, HTTPException) and error.headers:
                allowed = ", ".join(sorted(error.headers["Allow"].split(", ")))
                raise HTTPException(405, f"this route takes {allowed}", {"Allow": allowed})
            raise HTTPException(
                404, "there is no such route. POST images to /classify or /embed, and tensors to /v2/models/NAME/infer"
            )

        return await self._respond(refuse, request)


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
