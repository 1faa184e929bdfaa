"""An ONNX file as a `Network`, if it is an image classifier."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from resrun.data.images.preprocessing import MAX_SIZE, Preprocessing
from resrun.engine.budget import Budget
from resrun.errors import ModelError, ShapeError
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.int8_ops import FLOAT, Int8Conv
from resrun.graph.ops import Conv, Dense, Shape, Weighted
from resrun.graph.serialize import graph_to_json, typed
from resrun.graph.tensor_ops import Binary, Concat, Expand, Pad, Reduce, Reshape, Slice, Take, Transpose
from resrun.models.formats.model_file import METADATA_KEY, description_in, network_from
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.beside import misfit, read_configs
from resrun.models.formats.onnx.classes import with_classes_of
from resrun.models.formats.onnx.embedded import embedded_graph
from resrun.models.formats.onnx.file import OnnxFile, read_file
from resrun.models.formats.onnx.fixed_size import may_hold_its_size, pinned
from resrun.models.formats.onnx.indexing import with_plain_gathers
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.pixel_range import AmbiguousPixelRange
from resrun.models.formats.onnx.preprocessing import preprocessing_of, stem_statistics
from resrun.models.formats.onnx.prologue import Prologue, prologue_of
from resrun.models.formats.onnx.rules.own_int8 import with_own_layers
from resrun.models.formats.onnx.same_padding import is_same_at, pads_unevenly, with_same_padding
from resrun.models.formats.onnx.scores import NotAClassifier, Scores, find_scores
from resrun.models.formats.onnx.specialise import Translation, known_inputs, require_known_ops, specialise
from resrun.models.formats.onnx.standalone import STANDALONE_KEY, for_whole_graph, standalone_signature
from resrun.models.formats.onnx.stated import Stated, read_metadata
from resrun.models.formats.onnx.translator import TO_FIRST
from resrun.models.formats.onnx.values import Activation, Constant
from resrun.models.imagenet import default_classes
from resrun.models.network import Network, NoClassifierError, with_sigmoids
from resrun.models.overrides import Overrides
from resrun.models.signature import AllOutputs, FileOutput, Signature
from resrun.models.weights import TensorLayout, Weights

log = logging.getLogger("resrun")

MOST_TRIED = 8  # outputs, in search of one to advise
_LOGITS = "\0logits"  # beside the names of the file's outputs


class _Tensors:
    """A graph's parameters, as `Weights` takes them."""

    def __init__(self, constants: Mapping[str, Constant], path: Path) -> None:
        self._constants, self._path = constants, path
        self.layouts: Mapping[str, TensorLayout] = {
            name: TensorLayout(c.shape, c.dtype.name) for name, c in constants.items()
        }

    def read(self, name: str) -> NDArray[Any]:
        return self._constants[name].read()

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}. Export or download it again")


def open_classifier(path: Path, output: str, overrides: Overrides, budget: Callable[[], Budget]) -> Network:
    """Open an ONNX classifier; `output` picks one of its outputs. Raises NoClassifierError for another model."""
    allowance = Allowance(budget)
    file = read_file(path, allowance)
    if output and output not in file.body.outputs:
        raise ModelError(f"it has no output {shown(output)}, only {shown(', '.join(file.body.outputs), 1000)}")
    file = replace(file, body=file.body.only([output])) if output else file
    if embedded := embedded_graph(file):
        return _embedded_network(file, *embedded, overrides)
    file = replace(file, body=with_plain_gathers(file.body))
    require_known_ops(file)
    file = replace(file, body=with_own_layers(file.body)) if METADATA_KEY in file.metadata else file
    try:
        return _import_network(file, overrides, allowance)
    except AmbiguousPixelRange as error:
        raise NoClassifierError(file, str(error), "unclear about its pixels") from None
    except NotAClassifier as unlike:
        reason = str(unlike)
    except (ModelError, ShapeError) as error:
        if any(entry.dtype != FLOAT for entry in file.inputs.values()):  # `run` can compute with integers
            raise NoClassifierError(file, str(error)) from None
        is_choice = isinstance(error, ModelError) and len(file.body.outputs) > 1
        if is_choice and (name := _first_importable_output(file, overrides, budget)):
            raise ModelError(f"{error}. Not every output needs it: choose one, as in {path}#{shown(name)}") from None
        raise
    if not known_inputs(file) and all(entry.is_fixed for entry in file.inputs.values()):
        shapes: dict[str, Any] = {name: entry.sizes for name, entry in file.inputs.items()}
        specialise(file, shapes, Allowance(budget))  # so that a faulty file fails now, not in a run
    raise NoClassifierError(file, reason)


def _embedded_network(file: OnnxFile, graph: Graph, constants: Mapping[str, Constant], overrides: Overrides) -> Network:
    """The network that resrun exported to this file, which nothing has changed since."""
    description = description_in(file.metadata) or {}
    is_standalone = description.pop(STANDALONE_KEY, False)
    if overrides.scores not in (None, kind := "probabilities" if is_standalone else "logits"):
        raise ModelError(f"its graph gives {kind}, not {overrides.scores}. Leave out --scores")
    weights = Weights(_Tensors(constants, file.path), graph)
    network = network_from({**description, "graph": graph_to_json(graph)}, lambda _: weights)
    return replace(network, signature=standalone_signature(network)) if is_standalone else network


def _first_importable_output(file: OnnxFile, overrides: Overrides, budget: Callable[[], Budget]) -> str:
    for name in file.body.outputs[:MOST_TRIED]:
        with suppress(ModelError, ShapeError, NotAClassifier):
            images = _image_input(file, overrides)
            image = images.channels, *(side or overrides.image_size or Preprocessing().size for side in images.sides)
            _translate_any_batch(replace(file, body=file.body.only([name])), images, image, Allowance(budget))
            return name
    return ""


def _import_network(file: OnnxFile, overrides: Overrides, allowance: Allowance, use_configs: bool = True) -> Network:
    """Translate the file, and attach its weights, preprocessing and class names from its metadata and configs."""
    images = _image_input(file, overrides)
    description = description_in(file.metadata)
    description = for_whole_graph(description) if description and STANDALONE_KEY in description else description
    configs = read_configs(file.path) if use_configs and not description else Stated()
    stated = read_metadata(file.metadata).over(configs)
    size = overrides.image_size or (stated.geometry or Preprocessing()).size
    if description and not overrides.image_size:
        size = typed(typed(description.get("preprocessing"), dict, "the preprocessing").get("size"), int, "the size")
    image = images.channels, *(side or size for side in images.sides)
    whole, constants, signature, outputs, scores, read_prologue = _translate_any_batch(file, images, image, allowance)
    width, has_head = scores.logits.shape[1], not Head(whole).may_be_missing
    if cause := misfit(configs, images.channels, images.sides[0], width if has_head or scores.activation else None):
        log.info("%s is not used for %s: %s.", configs.source, file.path, cause)
        return _import_network(file, overrides, allowance, use_configs=False)
    unpinned = whole.with_outputs(whole.outputs[:1])
    # `run` must work at every size that a file with an unusual layout or several outputs allows.
    is_rare = signature.answers_calls or len(file.body.outputs) > 1
    if signature.sizes == (-1,) and not images.batch:  # a Squeeze may take the axis of a lone image too
        signature = replace(
            signature, sizes=_translate_any_batch(file, images._replace(batch=1), image, allowance).signature.sizes
        )
    # A file of one size keeps only the pixel counts of TensorFlow's padding. One of any size may compute them, or
    # have constant ones, and only an odd size tells which.
    readings = [whole] if description else [with_same_padding(whole, image), whole]
    odd_too = is_rare or pads_unevenly(whole)
    if all(images.sides):
        whole = readings[0]
        if may_hold_its_size(whole, image, is_own=bool(description)):
            whole = pinned(whole, image, "its constants are for that size: export it again for another")
    elif general := _suiting_other_sizes(readings, file, images, image, odd_too, allowance):
        whole = general
    else:
        if is_rare and not overrides.image_size:
            raise NotAClassifier("its layers depend on the size of the images. Give the image size")
        whole = pinned(whole, image, "load with image_size for another")
    if scores.is_derived and len(file.body.outputs) == 1:  # the file has no logits to give
        signature = replace(signature, answers_calls=True)
    graph = whole.with_outputs(whole.outputs[:1])
    if outputs:
        rest = {name: constant for name, constant in constants.items() if name not in graph.parameters}
        allowance.spend(sum(constant.nbytes for constant in rest.values()))
        branches = AllOutputs(graph, whole, outputs, {name: constant.read() for name, constant in rest.items()})
        signature = replace(signature, all_outputs=branches)
    weights = Weights(_Tensors({name: constants[name] for name in graph.parameters}, file.path), graph)
    if description:
        network = network_from({**description, "graph": graph_to_json(graph)}, lambda _: weights)
    else:
        shape = images.channels, image[1] if image[1] == image[2] else size
        preprocessing = preprocessing_of(
            file, shape, stated, read_prologue, partial(stem_statistics, unpinned, weights), overrides
        )
        preprocessing = replace(preprocessing, white_level=stated.white_level)
        network = Network(file.path.stem, graph, weights, default_classes(width), preprocessing, signature=signature)
        network = replace(
            with_classes_of(network, file, stated, scores, overrides), min_probability=stated.min_probability
        )
    network = with_sigmoids(network) if signature.activation == "Sigmoid" else network
    if network.task.multi_label and len(stated.thresholds) == width:
        network = replace(network, thresholds=stated.thresholds)
    return replace(network, signature=signature)


class _ImageInput(NamedTuple):
    """The file's image input. None stands for a dynamic size."""

    batch: int | None
    channels: int
    sides: list[int | None]
    channels_last: bool
    scores: str | None  # the user's --scores


def _image_input(file: OnnxFile, overrides: Overrides) -> _ImageInput:
    if len(file.inputs) != 1:
        raise NotAClassifier(f"it has {len(file.inputs)} inputs, not one")
    ((name, entry),) = file.inputs.items()
    if entry.dtype.kind not in "fiu":
        raise NotAClassifier(f"its input holds {entry.dtype}, not pixels")
    sizes = [size if isinstance(size, int) else None for size in (("?",) * 4 if entry.sizes is None else entry.sizes)]
    orders = [layer.attributes.get("perm") for layer in file.body.layers if name in layer.inputs]
    is_last = (
        len(sizes) == 4 and sizes[1] not in (1, 3) and (sizes[3] in (1, 3) or (not sizes[3] and [*TO_FIRST] in orders))
    )
    sizes = [sizes[axis] for axis in TO_FIRST] if is_last else sizes
    if len(sizes) != 4 or sizes[1] not in (1, 3, None):
        raise NotAClassifier(f"its input is {entry}, not (N, C, H, W) or (N, H, W, C) with 1 or 3 channels")
    batch, channels, *sides = sizes
    if max(side or 0 for side in sides) > MAX_SIZE:
        raise NotAClassifier(f"its input, {entry}, is over {MAX_SIZE} pixels across")
    if sides[0] != sides[1] and not overrides.image_size:
        raise NotAClassifier(f"its input, {entry}, is not square. If its layers take a square, give the image size")
    return _ImageInput(batch, channels or _first_channels(file), sides, is_last, overrides.scores)


def _first_channels(file: OnnxFile) -> int:
    """The channels of an input whose channel axis is dynamic, going by the first convolution's weight."""
    weights = (file.body.constants.get("".join(layer.inputs[1:2])) for layer in file.body.layers if layer.op == "Conv")
    first = next(weights, None)
    return 1 if first and first.shape[1:2] == (1,) else 3


class _Translated(NamedTuple):
    """A translated classifier. The graph's first output is the logits; `outputs` is empty if `signature` suffices."""

    graph: Graph
    constants: dict[str, Constant]
    signature: Signature
    outputs: dict[str, FileOutput]
    scores: Scores
    read_prologue: Callable[[], Prologue]


def _translate_any_batch(file: OnnxFile, images: _ImageInput, image: Shape, allowance: Allowance) -> _Translated:
    """Translate with a batch of 2, to tell the batch axis from axes of size 1. Retry with 1 if that fails."""
    try:
        return _translate_classifier(file, (images.batch or 2, *image), images, allowance)
    except ShapeError as error:
        if not images.batch:
            return _translate_any_batch(file, images._replace(batch=1), image, allowance)
        (entry,) = file.inputs.values()
        if entry.is_fixed:
            raise
        raise NotAClassifier(
            f"it does not run on images of shape {image}. Give the image size that it takes ({error})"
        ) from None


def _translate_classifier(file: OnnxFile, x: Shape, images: _ImageInput, allowance: Allowance) -> _Translated:
    """Translate the file for input shape `x`, find its logits, and check that it is an image classifier."""
    ((source, entry),), channels_last = file.inputs.items(), images.channels_last
    translation = Translation(file, {source: x}, allowance, of_images=True, channels_last=channels_last)
    t, is_alone = translation.translator, len(translation.outputs) == 1
    scores = find_scores(
        t, translation.outputs, x[0], file.path, is_own=METADATA_KEY in file.metadata, said=images.scores
    )
    has_batch, width = scores.shape[:1] == x[:1], scores.logits.shape[1]
    wanted = translation.outputs if not is_alone or (scores.is_altered and has_batch) else {}
    specialised = translation.finish({_LOGITS: scores.logits, **wanted})
    graph, constants = specialised.graph, dict(specialised.constants)
    classifier = graph.with_outputs(graph.outputs[:1])
    if scores.logits.name in graph.inputs or not any(
        isinstance(node.op, Conv | Dense | Int8Conv) for node in classifier.nodes
    ):
        raise NotAClassifier("it has no convolution and no dense layer")
    shapes, outputs = graph.shapes({graph.inputs[0]: x}), {}
    _require_plain_layers(classifier, shapes)
    try:
        graph_to_json(classifier)
    except ModelError as error:
        raise NotAClassifier(shown(error, 1000)) from None
    try:
        for name in wanted:
            if not isinstance(y := specialised.outputs[name], Activation) or y.shape[:1] != x[:1]:
                raise NotAClassifier(f"its output {shown(name)} is not one for each image")
            outputs[name] = FileOutput(y.name, y.dtype)
        if wanted:
            _require_plain_layers(graph, shapes)
    except NotAClassifier as unlike:
        raise NotAClassifier(f"{unlike}. Choose the scores alone, as in {file.path}#{shown(scores.output)}") from None
    head = last = classifier.nodes[-1]
    if isinstance(head.op, Dense) and "bias" not in head.inputs:  # exporters drop a zero bias; training needs one
        constants[bias := t.names.new(f"{head.name}.bias")] = Constant.of(0.0, (width,))
        head = replace(head, inputs={**head.inputs, "bias": bias})
    elif isinstance(head.op, Reshape):  # so that a larger image is refused, and never gives more scores
        head = replace(head, op=Reshape((0, width)))
    nodes = tuple(head if node is last else node for node in graph.nodes)
    graph = replace(graph, parameters={name: c.shape for name, c in constants.items()}, nodes=nodes)
    sizes = (-1,) * len(scores.shape)
    if len(scores.shape) > 1:
        sizes = 0, *(-1 if axis == scores.shape.index(width, 1) else 1 for axis in range(1, len(scores.shape)))
    takes_integers = entry.dtype != FLOAT
    answers_calls = is_alone and (channels_last or takes_integers or sizes[:2] != (0, -1))
    signature = Signature(
        source, scores.output, scores.activation, sizes, channels_last, answers_calls, takes_integers=takes_integers
    )
    signature = replace(signature, sides=tuple(images.sides))
    # Before any nodes are merged, which hides some of the arithmetic.
    written = Graph(graph.inputs, {name: c.shape for name, c in t.parameters.items()}, t.nodes, ())
    read_prologue = partial(prologue_of, written.with_outputs([scores.logits.name]), t.parameters, x[1:], allowance)
    return _Translated(graph, constants, signature, outputs, scores, read_prologue)


def _require_plain_layers(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Weighted) and node.inputs["weight"] not in graph.parameters:
            raise NotAClassifier(f"the weights of layer {node.name} are computed in each run")
        if not _keeps_images_apart(node, shapes, graph):
            raise NotAClassifier(f"layer {node.name} works across the batch, or on a batch of one size only")


def _keeps_images_apart(node: Node, shapes: Mapping[str, Shape], graph: Graph) -> bool:
    """Whether `node` leaves the batch axis alone. If every node does, an image's result is the same in any batch."""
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
        case Slice(axis) | Take(axis):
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


def _suiting_other_sizes(
    graphs: list[Graph], file: OnnxFile, images: _ImageInput, image: Shape, odd_too: bool, allowance: Allowance
) -> Graph | None:
    """The first of `graphs` that the file translates to at other image sizes too. None if a size became a constant."""
    try:
        for more in range(1 + odd_too):
            other = image[0], *(side or 2 * now + more for side, now in zip(images.sides, image[1:], strict=True))
            translated = _translate_any_batch(file, images, other, allowance).graph
            graphs = [graph for graph in graphs if is_same_at(other, graph, translated)]
    except (NotAClassifier, ModelError):
        return None
    return next(iter(graphs), None)
