"""Image files in JSON, as base64 text."""

import binascii
import re

from resrun.data.images.streams import FileBytes
from resrun.errors import UsageError
from resrun.server.json_text import parsed

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n=")  # from the URL-safe alphabet, and from wrapped lines


def is_json(body: bytes) -> bool:
    """Whatever the Content-Type, which curl and fetch get wrong by default. No image format starts like this."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s{0,99}[{\[]", body))


def texts_in(body: bytes) -> list[str]:
    """The base64 of each image in {"images": [...]}."""
    message = parsed(body)
    texts = message.get("images") if isinstance(message, dict) else None
    if not (texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise UsageError('a JSON body must be {"images": [...]}, with each image file as a string of base64')
    if len(message) > 1:
        raise UsageError('a JSON body has only "images". Give options in the URL, as in /classify?topk=3')
    return texts


def files_of(texts: list[str]) -> list[FileBytes]:
    """Decode `texts`. It empties the list, so that each text is freed once its file exists."""
    return [_decoded(texts.pop(0)) for _ in range(len(texts))]


def _decoded(text: str) -> FileBytes:
    """The file in base64 or in a data: URL. Other text becomes that image's error, and is never opened as a path."""
    text = text[found.end() :] if (found := _DATA_URL.match(text)) else text
    try:
        if not text.isascii():  # `translate` is slow on such text
            raise ValueError
        text = text.translate(_TO_STANDARD)
        text += "=" * (-len(text) % 4)
        return FileBytes("", binascii.a2b_base64(text, strict_mode=True))
    except ValueError:
        return FileBytes("", fault="it is not base64. Send the file's contents, not its path or URL")
