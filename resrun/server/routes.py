"""Each route's work."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib.resources import files
from string import Template
from typing import Any, TypeVar

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from resrun.data.images.decode import ImageTooLargeError, TooManyPixelsError
from resrun.data.images.streams import FileBytes
from resrun.engine.backend import Array
from resrun.errors import BudgetError, ImageError, ModelError, UsageError
from resrun.models.results import Result
from resrun.report.policy import assets
from resrun.runtime.batcher import Batcher
from resrun.runtime.predictor import NotFiniteError
from resrun.server import protocol
from resrun.server.bodies import uploads, whole_body
from resrun.server.limits import Limits, Load, Share, unavailable
from resrun.server.metrics import Metrics
from resrun.server.service import Query, Service
from resrun.system.pool import Lane
from resrun.version import __version__

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]

NOT_READY = 400  # the protocol's "false" is any 4xx


class Routes:
    def __init__(self, service: Service, name: str, limits: Limits) -> None:
        self.is_ready, self.load = False, Load(limits)
        self.metrics = Metrics(self.load)
        self._service, self._name, self._network = service, name, service.session.network
        self._batcher = Batcher(service.session.runtime.threads, self.metrics.batches.observe)
        self._parser = Lane(1)
        own = assets("resrun.server", ["page.js"], "img-src blob: data:; connect-src 'self'")
        self._page = Template((files("resrun.server") / "static" / "page.html").read_text("utf-8")).substitute(own)
        self._policy = f"{own['policy']}; frame-ancestors 'none'"

    def table(self) -> Sequence[tuple[str, str, Endpoint]]:
        gets = {"/": self.page, "/metrics": self.prometheus, "/v2": self.server}
        gets |= {"/v2/health/live": self.live, "/v2/health/ready": self.ready}
        posts = {"/classify": self.classify, "/embed": self.embed}
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            gets |= {model: self.model, f"{model}/ready": self.model_ready}
            posts[f"{model}/infer"] = self.infer
        return [("GET", *each) for each in gets.items()] + [("POST", *each) for each in posts.items()]

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers={"Content-Security-Policy": self._policy})

    async def prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def server(self, request: Request) -> Response:
        return JSONResponse({"name": "resrun", "version": __version__, "extensions": ["binary_tensor_data"]})

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        return JSONResponse({"ready": self.is_ready}, 200 if self.is_ready else NOT_READY)

    async def model_ready(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse({"name": self._name, "ready": self.is_ready}, 200 if self.is_ready else NOT_READY)

    async def model(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse(protocol.metadata(self._name, self._service.input_shape, self._network.width))

    async def classify(self, request: Request) -> Response:
        options = _options(request, topk=int, min_probability=float)
        return await self._answer_uploaded_images(request, partial(self._service.classifying, **options))

    async def embed(self, request: Request) -> Response:
        _options(request)
        return await self._answer_uploaded_images(request, self._service.embedding)

    async def _answer_uploaded_images(self, request: Request, ask: Callable[[], Query]) -> Response:
        share, query = self._admit_request(request), _as_client_error(ask)
        sent = await uploads(request, share)
        images = [FileBytes("", sent)] if isinstance(sent, bytes) else sent
        share.take(sum(query.answer_bytes + 20 * len(image.name) for image in images))

        def finish(image: FileBytes, value: Array) -> str:
            return query.answer(image.name or None, value)

        futures = [self._batcher.submit(query.predictor, image, finish) for image in images]
        await _unless_client_leaves(request, futures)
        answers = []
        for image, future in zip(images, futures, strict=True):
            if not isinstance(error := future.exception(), ImageError):
                answers.append(future.result())
            elif isinstance(sent, bytes):
                raise _refusal(request, error)
            else:
                answers.append(json.dumps(Result(image.name or None, error=error.cause).to_dict()))
        return Response(f"[{', '.join(answers)}]", media_type="application/json")

    async def infer(self, request: Request) -> Response:
        self._check_model(request)
        share = self._admit_request(request)
        text, binary = protocol.split(await whole_body(request, share), request.headers.get(protocol.HEADER_LENGTH))
        share.take(await self._off_loop(request, partial(protocol.parsing_bytes, text)))
        asked = await self._off_loop(request, partial(protocol.Inference.parse, text, binary))
        count = asked.shape[0]
        share.take(images=count)
        share.take(count * self._network.width * protocol.NUMBER_BYTES)
        x = await self._off_loop(request, asked.array)
        plan = partial(self._service.for_arrays, asked.shape[1:])
        predictor = await self._off_loop(request, partial(_as_client_error, plan))
        futures = [self._batcher.submit(predictor, image, lambda _, value: value) for image in x]
        await _unless_client_leaves(request, futures)
        try:
            logits = np.stack([future.result() for future in futures])
        except NotFiniteError:  # the weights gave finite ones as the server warmed up
            raise UsageError("the logits are not finite: x must be normalised images") from None
        head, tail = await self._off_loop(request, partial(asked.answer, self._name, logits))
        if not tail:
            return Response(head, media_type="application/json")
        return Response(head + tail, 200, {protocol.HEADER_LENGTH: str(len(head))}, "application/octet-stream")

    def _check_model(self, request: Request) -> None:
        given = request.path_params
        if given["name"] != self._name or given.get("version", protocol.VERSION) != protocol.VERSION:
            raise HTTPException(
                404, f"there is no such model. This server has {self._name}, version {protocol.VERSION}"
            )

    def _admit_request(self, request: Request) -> Share:
        if not self.is_ready:
            raise unavailable("the server is still starting")
        share: Share = request.scope["share"]
        share.admit()
        return share

    async def _off_loop(self, request: Request, work: Callable[[], T]) -> T:
        """Run `work` on another thread, so that the event loop stays free to answer health checks."""
        await _unless_client_leaves(request, [future := self._parser.submit(work)])
        return future.result()


def _refusal(request: Request, error: ImageError) -> HTTPException:
    if isinstance(error, ImageTooLargeError | TooManyPixelsError):
        return HTTPException(413, error.cause)
    is_curl = request.headers.get("user-agent", "").startswith("curl/")
    return HTTPException(400, error.cause + ". With curl, send a file as --data-binary @photo.jpg" * is_curl)


def _options(request: Request, **kinds: type) -> dict[str, object]:
    """The URL's query parameters, converted by `kinds`. A malformed number stays text, and is refused later."""
    options = dict[str, object](request.query_params)
    if options.keys() - kinds:
        raise UsageError(f"{request.url.path} takes {' and '.join(kinds) or 'no options'} in its URL, and nothing else")
    for name, text in options.items():
        with suppress(ValueError):
            options[name] = kinds[name](text)
    return options


def _as_client_error(ask: Callable[[], T]) -> T:
    """Call `ask`, and turn a model's or a budget's refusal into a 4xx status in place of 500."""
    try:
        return ask()
    except (ModelError, BudgetError) as error:
        raise HTTPException(413 if isinstance(error, BudgetError) else 400, str(error)) from None


async def _unless_client_leaves(request: Request, futures: Sequence[Future[Any]]) -> None:
    """Wait for `futures`. If the client disconnects, cancel those not yet started, wait for the rest, and raise."""
    done = asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
    leaving = asyncio.ensure_future(request.receive())  # after the body, the only message is the disconnection
    await asyncio.wait([done, leaving], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    if not leaving.cancel():
        for future in futures:
            future.cancel()
        await done
        raise ClientDisconnect
