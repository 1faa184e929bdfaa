"""Making reports, and reading them without a browser."""

import base64
import io
import json
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from resrun.data.images.preprocessing import Preprocessing
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from tests.models.tiny import GROUPED, seeded_state

HOSTILE = (
    '</script><script>document.title="broken"</script>',
    "\"'><img src=x onerror=alert(1)>&amp;{{ 7 * 7 }}<!--",
    "bell\a\x1b[31m\u202eevil\u2028",
)
SHOWN = (*HOSTILE[:2], "bell\\x07\\x1b[31m\\u202eevil\\u2028")


@dataclass
class Card:
    attributes: dict
    picture: Image.Image | None = None
    maps: list = field(default_factory=list)
    texts: list = field(default_factory=list)

    @property
    def path(self):
        return self.texts[-1]

    def __getitem__(self, name):
        return float(self.attributes[f"data-{name}"])


class Page(HTMLParser):
    """`by_id` has the first text inside each element that has an id."""

    def __init__(self, path):
        super().__init__()
        self.cards, self.by_id, self.tags, self._card, self._id, self._texts = [], {}, [], None, None, []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self._texts).split())
        self.tables = json.loads(self.by_id.get("tables", "null"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self._id = attributes.get("id", self._id)
        if tag == "article":
            self._card = Card(attributes)
            self.cards.append(self._card)
        elif tag == "img":
            self._card.picture = Image.open(io.BytesIO(base64.b64decode(attributes["src"].partition(",")[2])))
        elif tag == "canvas":
            values = np.frombuffer(base64.b64decode(attributes["data-map"]), np.uint8)
            self._card.maps.append(values.reshape(-1, int(attributes["data-columns"])))

    def handle_endtag(self, tag):
        self._card = None if tag == "article" else self._card

    def handle_data(self, data):
        if data.strip():
            self.by_id.setdefault(self._id, data.strip())
            (self._card.texts if self._card else self._texts).append(data.strip())


def varied_network(classes, **preprocessing):
    """A tiny ResNeXt whose answer depends on the picture, which random biases would drown."""
    state = seeded_state(classes=len(classes))
    for name, tensor in state.items():
        if name.endswith(("bias", "running_mean")):
            tensor[...] = 0
        elif tensor.ndim == 1 and name.endswith("weight"):
            tensor[...] = np.abs(tensor) + 0.4
    state["fc.weight"] -= state["fc.weight"].mean(1, keepdims=True)
    settings = replace(Preprocessing(32, 40), **preprocessing)
    return Network("varied", GROUPED.graph(len(classes)), state, tuple(classes), settings)


def write_model(path, classes, **preprocessing):
    save_network(varied_network(classes, **preprocessing), path)
    return path


def write_blotches(folder, count):
    """Smooth pictures, none of them square."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        blotches = Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8))
        blotches.resize((70, 45) if number % 2 else (40, 60), Image.Resampling.BILINEAR).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(count)]


def write_list(path, images, labels):
    path.write_text("".join(f"{image},{label}\n" for image, label in zip(images, labels, strict=True)))
    return path
