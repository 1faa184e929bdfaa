"""Walking the segments, chunks and boxes of image files, for the few facts that Pillow does not report."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

JPEG_START_OF_SCAN = b"\xda"


class Part(NamedTuple):
    """A segment, chunk or box. `start` and `end` include its framing, and `end` may lie past a truncated file's."""

    kind: bytes
    start: int
    end: int

    def read(self, file: IO[bytes]) -> bytes:
        file.seek(self.start)
        return file.read(min(self.end, file_size(file)) - self.start)


def file_size(file: IO[bytes]) -> int:
    position = file.tell()
    size = file.seek(0, 2)
    file.seek(position)
    return size


def read_at(file: IO[bytes], start: int, count: int = -1) -> bytes:
    file.seek(start)
    return file.read(count)


def jpeg_segments(file: IO[bytes]) -> Iterator[Part]:
    """The segments up to the header of the first scan."""
    start = 2
    while len(head := read_at(file, start, 4)) == 4:
        if head[0] != 0xFF or head[1] in (0x00, 0xFF):  # padding, which decoders step over
            start += 1
            continue
        segment = Part(head[1:2], start, start + 2 + int.from_bytes(head[2:]))
        yield segment
        if segment.kind == JPEG_START_OF_SCAN:
            return
        start = segment.end


def png_chunks(file: IO[bytes]) -> Iterator[Part]:
    start = 8
    while len(head := read_at(file, start, 8)) == 8 and head[4:].isalpha():
        chunk = Part(head[4:], start, start + 12 + int.from_bytes(head[:4]))
        yield chunk
        if chunk.kind == b"IEND":
            return
        start = chunk.end


def iso_boxes(file: IO[bytes]) -> Iterator[Part]:
    """The top-level boxes of an AVIF or HEIC file."""
    start = 0
    while len(head := read_at(file, start, 16)) >= 8 and head[4:8].isalpha():
        length = int.from_bytes(head[:4])
        if length == 1:
            length = int.from_bytes(head[8:])
        if length < 8:  # 0 stands for "the rest of the file"
            return
        yield Part(head[4:8], start, start + length)
        start += length


def jpeg_without_metadata(file: IO[bytes]) -> bytes:
    kept = [b"\xff\xd8"]
    for segment in jpeg_segments(file):
        data = segment.read(file)
        if segment.kind == JPEG_START_OF_SCAN:
            kept += [data, file.read()]
        # Adobe's segment says which colour space the samples are in.
        elif not b"\xe0" <= segment.kind <= b"\xef" or (data[4:9] == b"Adobe" and len(data) >= 16):
            kept.append(data)
    return b"".join(kept)


def png_without_metadata(file: IO[bytes]) -> bytes:
    kept = [read_at(file, 0, 8)]
    for chunk in png_chunks(file):
        if chunk.kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(chunk.read(file))
        elif chunk.kind == b"eXIf":
            data = chunk.read(file)
            if data[-4:] == struct.pack(">I", zlib.crc32(data[4:-4])):
                kept.append(data)
    return b"".join(kept)


def iso_without_metadata(file: IO[bytes]) -> bytes:
    """The AVIF or HEIC file with its Exif and XMP items retyped, so decoders skip them. The orientation stays."""
    return re.sub(rb"(?s)(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", rb"\1skip", read_at(file, 0))
