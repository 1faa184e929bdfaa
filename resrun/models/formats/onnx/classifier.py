"""An ONNX file as a `Network`, if it is an image classifier."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from resrun.data.images.preprocessing import MAX_SIZE, Preprocessing
from resrun.engine.budget import Budget
from resrun.errors import ModelError, ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Conv, Dense, Shape, Weighted
from resrun.graph.serialize import graph_to_json, typed
from resrun.graph.tensor_ops import Binary, Concat, Expand, Pad, Reduce, Reshape, Slice, Transpose
from resrun.models.formats.model_file import description_in, network_from
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.file import OnnxFile, read_file
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.specialise import Translation, require_known_ops, specialise
from resrun.models.formats.onnx.values import Activation, Constant
from resrun.models.imagenet import default_classes
from resrun.models.network import Network, NoClassifierError, with_implied_task
from resrun.models.overrides import Overrides
from resrun.models.signature import Signature
from resrun.models.weights import TensorLayout, Weights

MOST_CLASSES = 10**6


class _Unlike(Exception):
    """How a file differs from a classifier."""


class _Tensors:
    """A graph's parameters, as `Weights` takes them."""

    def __init__(self, constants: Mapping[str, Constant], path: Path) -> None:
        self._constants, self._path = constants, path
        self.layouts: Mapping[str, TensorLayout] = {
            name: TensorLayout(c.shape, "float32") for name, c in constants.items()
        }

    def read(self, name: str) -> NDArray[Any]:
        return self._constants[name].read()

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}. Export or download it again")


def open_classifier(path: Path, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    """Raises NoClassifierError, which holds the file, for a sound file of another kind."""
    allowance = Allowance(budget)
    file = read_file(path, allowance)
    require_known_ops(file)
    try:
        return _network(file, overrides, allowance)
    except _Unlike as unlike:
        reason = str(unlike)
    if all(entry.is_fixed and entry.dtype == FLOAT for entry in file.inputs.values()):
        shapes: dict[str, Any] = {name: entry.sizes for name, entry in file.inputs.items()}
        specialise(file, shapes, Allowance(budget))  # so that what is wrong shows now
    raise NoClassifierError(file, reason)


def _network(file: OnnxFile, overrides: Overrides, allowance: Allowance) -> Network:
    batch, channels, fixed = _image_input(file, overrides.image_size)
    description = description_in(file.metadata)
    size = overrides.image_size or Preprocessing().size
    if description and not overrides.image_size:
        size = typed(typed(description.get("preprocessing"), dict, "the preprocessing").get("size"), int, "the size")
    image = channels, *(side or size for side in fixed)
    graph, constants, signature = _for_any_batch(file, batch, image, allowance)
    if not all(fixed) and not _suits_other_sizes(graph, file, batch, image, fixed, allowance):
        graph = _pinned(graph, image)
    classes = graph.shapes_for(image)[graph.outputs[0]][1]
    weights = Weights(_Tensors(constants, file.path), graph)
    if description:
        network = network_from({**description, "graph": graph_to_json(graph)}, lambda _: weights)
        return replace(network, signature=signature)
    preprocessing = Preprocessing.for_channels(channels).adjusted(image[1] if image[1] == image[2] else size)
    overrides.log_assumed(str(file.path), preprocessing)
    network = Network(file.path.stem, graph, weights, default_classes(classes), preprocessing, signature=signature)
    return with_implied_task(network)


def _image_input(file: OnnxFile, image_size: int | None) -> tuple[int | None, int, list[int | None]]:
    """The batch size, the channels, and the height and width. None is a size that the file leaves open."""
    for kind, names in ("inputs", file.inputs), ("outputs", file.body.outputs):
        if len(names) != 1:
            raise _Unlike(f"it has {len(names)} {kind}, not one")
    (entry,) = file.inputs.values()
    if entry.dtype != FLOAT:
        raise _Unlike(f"its input holds {entry.dtype}, not floats")
    sizes = [size if isinstance(size, int) else None for size in (("?",) * 4 if entry.sizes is None else entry.sizes)]
    if len(sizes) != 4 or sizes[1] not in (1, 3, None):
        raise _Unlike(f"its input is {entry}, not (N, C, H, W) with 1 or 3 channels")
    batch, channels, *sides = sizes
    if max(side or 0 for side in sides) > MAX_SIZE:
        raise _Unlike(f"its input, {entry}, is over {MAX_SIZE} pixels across")
    if sides[0] != sides[1] and not image_size:
        raise _Unlike(f"its input, {entry}, is not square. If its layers take a square, give the image size")
    return batch, channels or _first_channels(file), sides


def _first_channels(file: OnnxFile) -> int:
    """For a file that leaves them open: those of the first convolution."""
    weights = (file.body.constants.get("".join(layer.inputs[1:2])) for layer in file.body.layers if layer.op == "Conv")
    first = next(weights, None)
    return 1 if first and first.shape[1:2] == (1,) else 3


Translated = tuple[Graph, dict[str, Constant], Signature]


def _for_any_batch(file: OnnxFile, batch: int | None, image: Shape, allowance: Allowance) -> Translated:
    """Two images tell the batch from other axes of size 1. Some files claim an open batch, but take only one image."""
    try:
        return _translated(file, (batch or 2, *image), allowance)
    except ShapeError as error:
        if not batch:
            return _for_any_batch(file, 1, image, allowance)
        (entry,) = file.inputs.values()
        if entry.is_fixed:
            raise
        raise _Unlike(
            f"it does not run on images of shape {image}. Give the image size that it takes ({error})"
        ) from None


def _translated(file: OnnxFile, x: Shape, allowance: Allowance) -> Translated:
    (source,) = file.inputs
    translation = Translation(file, {source: x}, allowance)
    ((result, y),), t = translation.outputs.items(), translation.translator
    if not isinstance(y, Activation) or len(y.shape) < 2 or y.shape[0] != x[0] or set(y.shape[2:]) - {1}:
        raise _Unlike(f"its output for an input of {x} is {y.shape}, not a row of scores for each image")
    if y.shape[1] > MOST_CLASSES:
        raise _Unlike(f"its output has over {MOST_CLASSES:,} values for each image")
    rows = t.reshape(y, y.shape[:2])
    ending, logits = t.logits.get(rows, ("", rows))
    specialised = translation.finish({result: logits})
    graph, constants = specialised.graph, dict(specialised.parameters.constants)
    if not any(isinstance(node.op, Conv | Dense) for node in graph.nodes):
        raise _Unlike("it has no convolution and no dense layer")
    _require_plain_layers(graph, graph.shapes({graph.inputs[0]: x}))
    *body, head = graph.nodes
    if isinstance(head.op, Dense) and "bias" not in head.inputs:  # exporters drop one of zeros, and a new head needs it
        constants[bias := t.names.new(f"{head.name}.bias")] = Constant.of(0.0, y.shape[1:2])
        head = replace(head, inputs={**head.inputs, "bias": bias})
    elif isinstance(head.op, Reshape):  # so that a larger image is refused, and never gives more scores
        head = replace(head, op=Reshape((0, y.shape[1])))
    graph = replace(graph, parameters={name: c.shape for name, c in constants.items()}, nodes=(*body, head))
    return graph, constants, Signature(source, result, ending, len(y.shape) - 2)


def _require_plain_layers(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Weighted) and node.inputs["weight"] not in graph.parameters:
            raise _Unlike(f"the weights of layer {node.name} are computed in each run")
        if not _keeps_images_apart(node, shapes, graph):
            raise _Unlike(f"layer {node.name} works across the batch, or on a batch of one size only")
    try:
        graph_to_json(graph)
    except ModelError as error:
        raise _Unlike(shown(error, 1000)) from None


def _keeps_images_apart(node: Node, shapes: Mapping[str, Shape], graph: Graph) -> bool:
    """Whether axis 0 passes through untouched. If it does everywhere, any batch size gives the same for each image."""
    rank = len(shapes[node.output])
    match node.op:
        case Reshape(sizes):
            return sizes[:1] == (0,)
        case Transpose(order):
            return order[0] == 0
        case Expand(sizes):
            return sizes[0] == 1
        case Reduce(_, axes):
            return 0 not in axes
        case Slice(axis):
            return axis > 0
        case Pad(before, after):
            return not before[0] and not after[0]
        case Concat(axis):
            return axis > 0 and graph.parameters.keys().isdisjoint(node.inputs.values())
        case Binary():
            stored = [shapes[value] for value in node.inputs.values() if value in graph.parameters]
            computed = [shapes[value] for value in node.inputs.values() if value not in graph.parameters]
            return all(len(x) == rank for x in computed) and all(len(x) < rank or x[:1] == (1,) for x in stored)
    return True


def _suits_other_sizes(
    graph: Graph, file: OnnxFile, batch: int | None, image: Shape, fixed: list[int | None], allowance: Allowance
) -> bool:
    """False if the file computes something from the size of its images, which the graph now has as a constant."""
    larger = image[0], *(side or 2 * now for side, now in zip(fixed, image[1:], strict=True))
    try:
        return _for_any_batch(file, batch, larger, allowance)[0] == graph
    except (_Unlike, ModelError):
        return False


def _pinned(graph: Graph, image: Shape) -> Graph:
    """The graph behind two reshapes that change nothing, but refuse any other height and width."""
    (source,), (_, height, width) = graph.inputs, image
    # The names explain the refusal, and no other name has a space.
    first, second = (f"{source} has a fixed {side} (load with image_size for another)" for side in ("height", "width"))
    checks = (
        Node(first, Reshape((0, 0, height, 0)), {"x": source}, (first,)),
        Node(second, Reshape((0, 0, 0, width)), {"x": first}, (second,)),
    )
    rest = (
        replace(node, inputs={role: second if value == source else value for role, value in node.inputs.items()})
        for node in graph.nodes
    )
    return replace(graph, nodes=(*checks, *rest))
