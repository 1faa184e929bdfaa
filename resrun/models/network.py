"""A graph together with everything that travels with its weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError, ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.ops import BatchNorm
from resrun.graph.tensor_ops import Unary
from resrun.models.imagenet import default_classes
from resrun.models.ood import OodStatistics
from resrun.models.refit import Refit
from resrun.models.signature import Signature
from resrun.models.tasks.sigmoid import BINARY, MULTI_LABEL
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.models.tasks.task import Task
from resrun.models.trained_images import TrainedImages


class Doubt(NamedTuple):
    """Why a network's outputs cannot be shown as class scores. Training a new head clears it."""

    refusal: str
    of_activation: bool = False  # the output activation is unclear; if False, only the class names are missing
    head: Node | None = None  # the linear layer whose activation is in doubt, if the graph ends in one


@dataclass(frozen=True, eq=False)
class Network:
    """A classifier as data, in no engine's layout.

    `weights` holds the graph's parameters as C-contiguous float32 or int8, and an int64 scalar for each of
    `batch_counters(graph)`. It may read a file on every look-up, so keep a tensor that is needed twice.
    `integer_labels` says that the class names are the integers that a user's list had as labels.
    A backbone has no classes, and its graph ends in the pooled features.
    """

    name: str
    graph: Graph = field(repr=False)
    weights: Mapping[str, NDArray[Any]] = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    preprocessing: Preprocessing
    integer_labels: bool = False
    signature: Signature | None = None  # the file's inputs and outputs, if they differ from the graph's
    task: Task = field(default=SINGLE_LABEL, repr=False)
    why_no_classes: str = field(default="it is a backbone, with no head", repr=False)
    doubt: Doubt | None = field(default=None, repr=False)
    thresholds: tuple[float, ...] = field(default=(), repr=False)  # multi-label: each class's decision threshold
    min_probability: float | None = field(default=None, repr=False)  # every consumer's default
    ood: OodStatistics | None = field(default=None, repr=False)  # dropped when the weights change
    licence: str = field(default="", repr=False)  # of the weights that these are, or descend from, if it limits use
    trained_images: TrainedImages = field(default=TrainedImages(), repr=False)
    refit: Refit | None = field(default=None, repr=False)  # dropped when the weights change
    label_columns: tuple[str, ...] = field(default=(), repr=False)  # the training list's label columns
    label_numbers: tuple[int, ...] = field(default=(), repr=False)  # each named class's integer label in that list

    def require_classifier(self) -> None:
        if not self.classes:
            raise ModelError(
                f"{self.name} has no classifier that resrun can run: {self.why_no_classes}. "
                "As it is, embed gives its features, and train, without --keep-head, fits a new classifier"
            )

    def require_scores(self) -> None:
        """Raise ModelError unless the outputs can be shown as class probabilities."""
        self.require_classifier()
        if doubt := self.doubt:
            is_unnamed = not self.integer_labels and self.classes == default_classes(len(self.classes))
            if doubt.of_activation or is_unnamed:
                raise ModelError(doubt.refusal)
        if len(self.classes) == 1 and not self.task.multi_label:
            raise ModelError(
                f"{self.name} has a single class, which a softmax would give to every image. "
                "If its one logit tells two classes apart, give --multi-label. If not, train it on two classes or more"
            )

    def require_storable(self) -> None:
        """Refuse to save a network whose doubt would be lost: files store none, and reopening finds only some."""
        if self.doubt and (self.doubt.of_activation or not self.may_be_backbone):
            self.require_scores()

    @property
    def is_unnamed(self) -> bool:
        """Whether the class names are only placeholders: each class's index."""
        return not self.integer_labels and all(name == str(index) for index, name in enumerate(self.classes))

    @property
    def may_be_backbone(self) -> bool:
        """Whether no class names, output activation or last layer show that the outputs are class scores."""
        has_activation = self.task != SINGLE_LABEL or bool(self.signature and self.signature.activation)
        return self.is_unnamed and not has_activation and Head(self.graph).may_be_missing

    @property
    def width(self) -> int:
        """How many values the graph gives for an image."""
        if not self.classes:
            return self.graph.shapes_for(self.preprocessing.shape)[self.graph.outputs[0]][1]
        return 1 if self.task == BINARY else len(self.classes)

    @property
    def fits_one_size(self) -> bool:
        """Whether the graph takes images of its own size, and not images twice as large."""
        graph, (channels, size, _) = self.graph, self.preprocessing.shape
        fitting = []
        for side in size, 2 * size:
            with suppress(ShapeError):
                if graph.shapes({graph.inputs[0]: (1, channels, side, side)})[graph.outputs[0]][1] == self.width:
                    fitting.append(side)
        return fitting == [size]

    @property
    def fixed_sides(self) -> tuple[int | None, ...]:
        """The input's height and width, as its ONNX file or its graph fixes them. None is any size."""
        own = self.preprocessing.size if self.fits_one_size else None
        return tuple(side or own for side in self.signature.sides) if self.signature else (own, own)

    @property
    def scoring_graph(self) -> Graph:
        """The graph with one logit for each class. A binary model's single logit is widened to two."""
        graph, widening = self.graph, self.task.widening
        return graph.followed_by(f"{graph.nodes[-1].name}:widen", widening, ":logits") if widening else graph


def as_features(network: Network, sign: str, scores: str | None) -> Network:
    """Mark the outputs as probably features, for the reason `sign`, unless `scores` says that they are logits."""
    if scores == "logits":
        return replace(network, integer_labels=not network.doubt)  # so that a saved copy needs no option
    refusal = (
        f"{network.name} may be a backbone: {sign}, so its {len(network.classes)} outputs look like features. "
        "If they are, embed gives them, and train, without --keep-head, fits a classifier. "
        "If they are class scores, give --class-names, or --scores logits for a softmax, or --multi-label for sigmoids"
    )
    return replace(network, doubt=network.doubt or Doubt(refusal))


def with_sigmoids(network: Network) -> Network:
    """The network with a sigmoid output: binary if it has one logit, and multi-label if it has more."""
    if network.task != SINGLE_LABEL or not network.classes:
        return network
    if len(network.classes) > 1:
        return replace(network, task=MULTI_LABEL)
    return replace(network, task=BINARY, classes=two_classes(*network.classes), integer_labels=False)


def two_classes(positive: str) -> tuple[str, str]:
    return ("0", "1") if positive in ("0", "1", "LABEL_0") else (f"not {positive}", positive)


def with_implied_task(network: Network) -> Network:
    """Infer the task where none is stated: one logit, or a final sigmoid, means sigmoids and not a softmax."""
    graph = network.graph
    *body, last = graph.nodes
    if last.op == Unary("sigmoid") and last.outputs == graph.outputs and body:
        signature = network.signature or Signature(graph.inputs[0], graph.outputs[0])
        bare = replace(graph, nodes=tuple(body), outputs=(last.inputs["x"],))
        return with_sigmoids(replace(network, graph=bare, signature=replace(signature, activation="Sigmoid")))
    return with_sigmoids(network) if len(network.classes) == 1 else network


class NoClassifierError(ModelError):
    """A valid ONNX file that is not an image classifier. `resrun.load` opens it as a `GraphSession`."""

    def __init__(self, file: Any, reason: str, verdict: str = "not an image classifier") -> None:
        super().__init__(f"{file.path} is {verdict}: {reason}")
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, self.args  # an open file cannot go to another process


def batch_counters(graph: Graph) -> tuple[str, ...]:
    """The names of PyTorch's step counters, one per BatchNorm. No op reads them, but its state dicts hold them."""
    return tuple(f"{node.name}.num_batches_tracked" for node in graph.nodes if isinstance(node.op, BatchNorm))
