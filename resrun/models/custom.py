"""A network made of `resrun.nn` layers."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import BudgetError, ShapeError
from resrun.graph.flattened import logits_shape
from resrun.graph.graph import Builder, Graph
from resrun.graph.int8_ops import parameter_bytes
from resrun.graph.layer_ops import GroupNorm, stored_filters
from resrun.graph.ops import BatchNorm, Conv, ConvTranspose, Weighted
from resrun.graph.tensor_ops import FLATTEN
from resrun.system import machine

INPUT = "input"
# Where several sizes fit, as strides make them, the user most likely means one of the first.
SIZES = 224, 32, 28, 64, 96, 128, 256, 299, 227, *range(1, 1025)


def custom_graph(add_layers: Callable[[Builder, str, str], str]) -> Graph:
    builder = Builder((INPUT,))
    graph = builder.finish(add_layers(builder, "", INPUT))
    if not any(isinstance(node.op, Weighted) for node in graph.nodes):
        raise ShapeError("a network needs a Conv2d, a ConvTranspose2d or a Linear layer")
    if any(node.name == INPUT for node in graph.nodes):
        raise ShapeError(f"a layer cannot be named {INPUT!r}, which is the network's input")
    size = parameter_bytes(graph)
    if size > (spare := machine.usable_memory()):
        weights, has = map(machine.format_bytes, (size, spare))
        raise BudgetError(f"the network's weights take {weights}, but this machine has {has}")
    return graph


def _input_channels(graph: Graph) -> Sequence[int]:
    """The channel counts to try: the first weighted layer's, or 3 and 1 if a Flatten hides it."""
    for node in graph.nodes:
        if node.op == FLATTEN:
            break
        if isinstance(node.op, Conv | ConvTranspose | BatchNorm | GroupNorm):
            weight = graph.parameters[stored_filters(graph).get(node.name, node.inputs["weight"])]
            return [weight[1] * node.op.groups if isinstance(node.op, Conv) else weight[0]]
    return 3, 1


def fitted(graph: Graph, image_size: int | None) -> tuple[Preprocessing, int]:
    """The preprocessing that suits the network, and its number of classes. Raises ShapeError if nothing can."""
    sizes = SIZES if image_size is None else [Preprocessing().adjusted(image_size).size]
    inputs = [(c, size) for size in sizes for c in _input_channels(graph)]
    for channels, size in inputs:
        with suppress(ShapeError):
            output = graph.shapes({INPUT: (1, channels, size, size)})[graph.outputs[0]]
            break
    else:
        # No square fits, but a rectangle may. Then only a call can tell whether the features after Flatten do.
        channels, size = inputs[0]
        x = 1, channels, size, size
        output = graph.shapes({INPUT: x})[graph.outputs[0]] if image_size else logits_shape(graph, x)
    if len(output) != 2:
        raise ShapeError(
            f"a network must end in (N, classes), but one image of {size}x{size} gives {output}. "
            "End it with nn.Flatten(), or use resrun.functional"
        )
    return Preprocessing.for_channels(channels).adjusted(size), output[1]
