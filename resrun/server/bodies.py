"""Reading a request's body, within the limits, and the images in it."""

import asyncio
import io
import zlib
from collections.abc import Callable, Iterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

from resrun.data.images.streams import FileBytes
from resrun.errors import UsageError
from resrun.server.limits import COPIES_OF_A_BODY, Share

_PIECE_BYTES = 1 << 18
_MOST_PARTS, _PART_BYTES = 1000, 500
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def _read(request: Request, share: Share, write: Callable[[bytes], object]) -> None:
    limits, size = share.limits, 0
    declared = int(request.headers.get("content-length", 0))
    limits.check_body(declared)
    share.check(declared * COPIES_OF_A_BODY, images=1)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "a body may be plain, gzip or deflate")
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)

    def pieces(chunk: bytes) -> Iterator[bytes]:
        while inflater and (piece := inflater.decompress(chunk, _PIECE_BYTES)):
            yield piece
            chunk = inflater.unconsumed_tail
        if not inflater:
            yield chunk
        elif inflater.unused_data:
            raise zlib.error("there is more after its end")

    try:
        async with asyncio.timeout(limits.seconds):
            async for chunk in request.stream():
                for piece in pieces(chunk):
                    limits.check_body(size := size + len(piece))
                    share.take(len(piece) * COPIES_OF_A_BODY)
                    write(piece)
                    if inflater:  # a small chunk can be many pieces, and others wait meanwhile
                        await asyncio.sleep(0)
        if inflater and not inflater.eof:
            raise zlib.error("it is cut short")
    except TimeoutError:
        raise HTTPException(
            408, f"the body took over {limits.seconds:g} s to arrive", {"Connection": "close"}
        ) from None
    except zlib.error as error:
        raise UsageError(f"the body is not valid {encoding}: {error}") from None


async def whole_body(request: Request, share: Share) -> bytes:
    body = io.BytesIO()
    await _read(request, share, body.write)
    return body.getvalue()


async def uploads(request: Request, share: Share) -> bytes | list[FileBytes]:
    """The files of a form, counted as load; or any other body's bytes."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        return await whole_body(request, share)
    if not (boundary := options.get(b"boundary")):
        raise UsageError("the form's Content-Type has no boundary. Leave that header to the client's library")
    try:
        await _read(request, share, (form := _Form(share)).parser(boundary).write)
    except FormParserError as error:
        raise UsageError(f"the form is malformed: {error}") from None
    if not form.is_whole:
        raise UsageError("the form is cut short: it has no closing boundary")
    if not form.files or form.file_fields & form.text_fields:
        raise UsageError("the form has text, or nothing, where a file should be. With curl, send -F file=@photo.jpg")
    share.take(images=len(form.files))  # only now, or a slow sender would hold places in the queue
    return form.files


class _Form:
    """A multipart parser that keeps files in memory and counts them as load. Starlette's would write them to disk."""

    def __init__(self, share: Share) -> None:
        self.files: list[FileBytes] = []
        self.file_fields, self.text_fields = set[bytes | None](), set[bytes | None]()
        self.is_whole = False
        self._share, self._parts = share, 0
        self._headers: dict[bytes, bytes] = {}
        self._field, self._value, self._data = io.BytesIO(), io.BytesIO(), io.BytesIO()
        self._name: str | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: _add(self._field, data[start:end]),
                "on_header_value": lambda data, start, end: _add(self._value, data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_data,
                "on_part_data": lambda data, start, end: _add(self._data, data[start:end]),
                "on_part_end": self._end_part,
                "on_end": lambda: setattr(self, "is_whole", True),
            },
        )

    def _end_header(self) -> None:
        self._headers[self._field.getvalue().lower()] = self._value.getvalue()
        self._field, self._value = io.BytesIO(), io.BytesIO()

    def _begin_data(self) -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise HTTPException(413, f"a form may have at most {_MOST_PARTS} parts")
        _, options = parse_options_header(disposition := self._headers.get(b"content-disposition", b""))
        is_text = self._headers.get(b"content-type", b"text/").startswith(b"text/")
        name = options.get(b"filename", None if is_text and b"filename*" not in disposition else b"")
        self._name = None if name is None else name.decode(errors="replace")
        self._share.take(_PART_BYTES + 4 * sum(map(len, options.values())))
        (self.text_fields if name is None else self.file_fields).add(options.get(b"name"))
        if name is not None:
            self._share.check(images=len(self.files) + 1)
        elif (field := options.get(b"name")) in (b"topk", b"min_probability"):
            raise UsageError(f"give {field.decode()} in the URL, as in /classify?topk=3, and not in the form")

    def _end_part(self) -> None:
        if self._name is not None:
            self.files.append(FileBytes(self._name, self._data.getvalue()))
        self._headers, self._data = {}, io.BytesIO()


def _add(buffer: io.BytesIO, data: bytes) -> None:
    buffer.write(data)
