"""Each route's work."""

import asyncio
import itertools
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
from resrun.data.images.discovery import IMAGE_SUFFIXES
from resrun.data.images.streams import FileBytes
from resrun.engine.backend import Array
from resrun.errors import BudgetError, ImageError, ModelError, UsageError
from resrun.models.results import Result
from resrun.report.policy import assets
from resrun.runtime.batcher import Batcher
from resrun.runtime.predictor import NotFiniteError
from resrun.server import base64_images, openapi, protocol
from resrun.server.bodies import uploads, whole_body
from resrun.server.json_text import parsing_bytes
from resrun.server.limits import Limits, Load, Share, unavailable
from resrun.server.metrics import Metrics
from resrun.server.service import DIGEST_HEADER, Query, Service
from resrun.server.switch import Switch
from resrun.system.pool import Lane
from resrun.version import __version__

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]

NOT_READY = 400  # the protocol's "false" is any 4xx


class Routes:
    def __init__(self, switch: Switch, name: str, limits: Limits, needs_key: bool) -> None:
        self.is_ready, self.load = False, Load(limits)
        self.metrics = Metrics(self.load, switch.service.digest)
        self._switch, self._name, self._needs_key = switch, name, needs_key
        self._batcher = Batcher(switch.service.session.runtime.threads, self.metrics.batches.observe)
        self._parser = Lane(1)
        own = assets("resrun.server", ["files.js", "cards.js", "page.js"], "img-src blob: data:; connect-src 'self'")
        template = Template((files("resrun.server") / "static" / "page.html").read_text("utf-8"))
        self._page = template.substitute(own, suffixes=",".join(sorted(IMAGE_SUFFIXES)))
        self._policy = f"{own['policy']}; frame-ancestors 'none'"

    def table(self) -> Sequence[tuple[str, str, Endpoint]]:
        """The router tries these in order, so the busiest come first."""
        posts = {"/classify": self.classify, "/embed": self.embed}
        gets = {"/": self.page, "/metrics": self.prometheus, "/health": self.health, "/openapi.json": self.schema}
        gets |= {"/v2": self.server, "/v2/": self.server, "/v2/health/live": self.live, "/v2/health/ready": self.ready}
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            gets |= {model: self.model, f"{model}/ready": self.model_ready, f"{model}/config": self.config}
            posts[f"{model}/infer"] = self.infer
        return [("POST", *each) for each in posts.items()] + [("GET", *each) for each in gets.items()]

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers={"Content-Security-Policy": self._policy})

    async def prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(self, request: Request) -> Response:
        return JSONResponse({"ready": self.is_ready}, 200 if self.is_ready else 503)

    async def schema(self, request: Request) -> Response:
        return JSONResponse(openapi.document(self._name, self.load.limits, self._needs_key))

    async def server(self, request: Request) -> Response:
        return JSONResponse({"name": "resrun", "version": __version__, "extensions": protocol.EXTENSIONS})

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        return JSONResponse({"ready": self.is_ready}, 200 if self.is_ready else NOT_READY)

    async def model_ready(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse({"name": self._name, "ready": self.is_ready}, 200 if self.is_ready else NOT_READY)

    async def model(self, request: Request) -> Response:
        self._check_model(request)
        service = self._switch.service
        metadata = protocol.metadata(self._name, service.input_shape, service.network.width)
        return JSONResponse(metadata, headers={DIGEST_HEADER: service.digest})

    async def config(self, request: Request) -> Response:
        self._check_model(request)
        service, images = self._switch.service, self.load.limits.images
        config = protocol.config(self._name, service.input_shape, service.network.width, images, service.digest)
        return JSONResponse(config, headers={DIGEST_HEADER: service.digest})

    async def classify(self, request: Request) -> Response:
        options = _options(request, topk=int, min_probability=float, thumbnail=_boolean)
        return await self._answer_uploaded_images(request, lambda service: service.classifying(**options))

    async def embed(self, request: Request) -> Response:
        _options(request)
        return await self._answer_uploaded_images(request, Service.embedding)

    async def _answer_uploaded_images(self, request: Request, ask: Callable[[Service], Query]) -> Response:
        share, asked = self._admit_request(request), self._switch.service
        query = _as_client_error(ask, asked)  # so that a wrong option is refused before the upload
        images, is_lone = await self._uploaded_images(request, share)

        def finish(image: FileBytes, value: Array) -> str:
            return query.answer(image, value)

        async with self._switch as service:  # only now, or a slow upload would hold up a reload
            query = query if service is asked else _as_client_error(ask, service)
            share.take(sum(query.answer_bytes + 20 * len(image.name) for image in images))
            futures = [self._batcher.submit(query.predictor, image, finish) for image in images]
            await _unless_client_leaves(request, futures)
        answers = []
        for image, future in zip(images, futures, strict=True):
            if not isinstance(error := future.exception(), ImageError):
                answers.append(future.result())
            elif is_lone:
                is_curl = request.headers.get("user-agent", "").startswith("curl/")
                raise _refusal(error, error.cause, ". With curl, send a file as --data-binary @photo.jpg" * is_curl)
            else:
                answers.append(json.dumps(Result(image.name or None, error=error.cause).to_dict()))
        return Response(f"[{', '.join(answers)}]", 200, {DIGEST_HEADER: service.digest}, "application/json")

    async def _uploaded_images(self, request: Request, share: Share) -> tuple[list[FileBytes], bool]:
        """The files of a form, of JSON or of a bare body, and whether it was a bare body."""
        if not isinstance(sent := await uploads(request, share), bytes):
            return sent, False
        if not base64_images.is_json(sent):
            share.take(images=1)
            return [FileBytes("", sent)], True
        share.take(await self._off_loop(request, partial(parsing_bytes, sent)))
        texts = await self._off_loop(request, partial(base64_images.texts_in, sent))
        share.take(images=len(texts))
        return await self._off_loop(request, partial(base64_images.files_of, texts)), False

    async def infer(self, request: Request) -> Response:
        self._check_model(request)
        share = self._admit_request(request)
        text, binary = protocol.split(await whole_body(request, share), request.headers.get(protocol.HEADER_LENGTH))
        share.take(await self._off_loop(request, partial(parsing_bytes, text)))
        asked = await self._off_loop(request, partial(protocol.Inference.parse, text, binary))
        share.take(len(binary) * asked.has_files, images=asked.shape[0])  # files are copied out of the body
        images = await self._off_loop(request, lambda: asked.files() if asked.has_files else list(asked.array()))
        async with self._switch as service:
            share.take(len(images) * service.inference_bytes(asked.class_count))
            predictor = await self._off_loop(request, partial(_as_client_error, service.for_inference, asked))
            futures = [self._batcher.submit(predictor, image, lambda _, value: value) for image in images]
            await _unless_client_leaves(request, futures)
        for number, future in enumerate(futures):  # a tensor has no place for one image's error
            if isinstance(error := future.exception(), ImageError):
                raise _refusal(error, f"x[{number}]: {error.cause}")
            if isinstance(error, NotFiniteError) and not asked.has_files:  # the warm-up gave finite ones
                raise UsageError("the logits are not finite: x must be normalised images")
        logits, headers = np.stack([future.result() for future in futures]), {DIGEST_HEADER: service.digest}
        answer = partial(asked.answer, self._name, service.digest, service.network.classes, logits)
        head, tail = await self._off_loop(request, answer)
        if not tail:
            return Response(head, 200, headers, "application/json")
        return Response(
            head + tail, 200, headers | {protocol.HEADER_LENGTH: str(len(head))}, "application/octet-stream"
        )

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


def _refusal(error: ImageError, cause: str, advice_if_unreadable: str = "") -> HTTPException:
    if isinstance(error, ImageTooLargeError | TooManyPixelsError):
        return HTTPException(413, cause)
    return HTTPException(400, cause + advice_if_unreadable)


def _boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _options(request: Request, **kinds: Callable[[str], object]) -> dict[str, object]:
    """The URL's query parameters, converted by `kinds`. A malformed value stays text, and is refused later."""
    options = dict[str, object](request.query_params)
    if options.keys() - kinds:
        raise UsageError(f"{request.url.path} takes {'only ' + ', '.join(kinds) if kinds else 'no options'} in its URL")
    for name, text in request.query_params.items():
        with suppress(ValueError):
            options[name] = kinds[name](text)
    return options


def _as_client_error(ask: Callable[[Any], T], argument: object) -> T:
    """Call `ask`, and turn a model's or a budget's refusal into a 4xx status in place of 500."""
    try:
        return ask(argument)
    except (ModelError, BudgetError) as error:
        raise HTTPException(413 if isinstance(error, BudgetError) else 400, str(error)) from None


async def _unless_client_leaves(request: Request, futures: Sequence[Future[Any]]) -> None:
    """Wait for `futures`. If the client disconnects, cancel those not yet started, wait for the rest, and raise."""
    loop, done, others = asyncio.get_running_loop(), asyncio.Event(), itertools.count(len(futures) - 1, -1)
    leaving = asyncio.ensure_future(request.receive())  # after the body, the only message is the disconnection

    def count(_: object) -> None:
        if not next(others):  # waking the loop takes a system call, so only the last future does it
            with suppress(RuntimeError):  # a second Ctrl-C has closed the loop
                loop.call_soon_threadsafe(done.set)

    def cancel_if_left(_: object) -> None:
        for future in [] if leaving.cancelled() else futures:
            future.cancel()

    leaving.add_done_callback(cancel_if_left)
    for future in futures:
        future.add_done_callback(count)
    try:
        await done.wait()
    finally:
        has_left = not leaving.cancel()
    if has_left:
        raise ClientDisconnect
