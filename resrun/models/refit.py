"""What the held-out images changed in a model's head.

Training ends by adding those images to the head's fit. Without this record, no labelled image would be left that the
model has not seen, and `resrun optimize` could not compare it with another.
"""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from resrun.engine.backend import Array
from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.head import Head
from resrun.graph.serialize import record, typed
from resrun.models.trained_images import Digests, TrainedImages

MOST_FLOATS = 1 << 22  # a larger head gets no record, so that the model's description stays small


def is_recorded(graph: Graph) -> bool:
    """Whether this graph's head is small enough for a record of its change."""
    head = Head(graph).linear
    return bool(
        head and sum(math.prod(graph.parameters[head.inputs[role]]) for role in ("weight", "bias")) <= MOST_FLOATS
    )


@dataclass(frozen=True, eq=False)
class Refit:
    images: TrainedImages  # that only the head has learned from
    change: Array  # that they added to it: (classes, features + 1), with the bias last

    @classmethod
    def of(cls, digests: Digests, change: Array) -> "Refit | None":
        is_storable = change.size <= MOST_FLOATS and len(digests)
        most = np.finfo(np.float16).max
        return cls(TrainedImages().with_more(digests), change.clip(-most, most)) if is_storable else None

    def to_json(self) -> dict[str, Any]:
        change = base64.b64encode(self.change.astype("<f2").tobytes()).decode()
        return {"images": self.images.to_json(), "change": change}

    @classmethod
    def from_json(cls, value: object, classes: int, features: int) -> "Refit":
        fields = record(value, "refit", ("images", "change"))
        try:
            values = np.frombuffer(base64.b64decode(typed(fields["change"], str, "change")), "<f2")
            change = np.asarray_chkfinite(values.reshape(classes, features + 1), np.float32)
        except ValueError:
            raise ModelError("its record of the held-out images is damaged") from None
        return cls(TrainedImages.from_json(typed(fields["images"], str, "images")), change)
