"""A graph together with everything that travels with its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.graph import Graph
from resrun.graph.ops import BatchNorm
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.task import Task


@dataclass(frozen=True)
class Signature:
    """What `Model.run` calls a classifier's images and its result, and what that result has beyond the logits."""

    input: str
    output: str
    ending: str = ""  # or the ONNX op that was taken off the end: Softmax or LogSoftmax
    extra_axes: int = 0  # of size 1


@dataclass(frozen=True, eq=False)
class Network:
    """A classifier as data, in no engine's layout.

    `weights` holds the graph's parameters as C-contiguous float32 or int8, and an int64 scalar for each of
    `batch_counters(graph)`. It may read a file on every look-up, so keep a tensor that is needed twice.
    `integer_labels` says that the class names are the integers that a user's list had as labels.
    """

    name: str
    graph: Graph = field(repr=False)
    weights: Mapping[str, NDArray[Any]] = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    preprocessing: Preprocessing
    integer_labels: bool = False
    signature: Signature | None = None  # where it is not simply the graph's
    task: Task = field(default=SINGLE_LABEL, repr=False)


class NoClassifierError(ModelError):
    """A sound ONNX file that cannot be a `Network`. `resrun.load` makes a `GraphSession` of it."""

    def __init__(self, file: Any, reason: str) -> None:
        super().__init__(f"{file.path} is not an image classifier: {reason}")
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, self.args  # an open file cannot go to another process


def batch_counters(graph: Graph) -> tuple[str, ...]:
    """The names of PyTorch's step counters, one per BatchNorm. No op reads them, but its state dicts hold them."""
    return tuple(f"{node.name}.num_batches_tracked" for node in graph.nodes if isinstance(node.op, BatchNorm))
