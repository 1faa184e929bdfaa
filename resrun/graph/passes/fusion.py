"""Folding BatchNorm, and merging each bias, residual add and activation into the op before it."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from resrun.graph.graph import Graph, Node
from resrun.graph.layer_ops import LayerScale
from resrun.graph.ops import (
    ActivationName,
    Add,
    Affine,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    FoldBatchNorm,
    Fusable,
    Op,
    Relu,
)
from resrun.graph.passes.expansion import expanded
from resrun.graph.passes.int8_gelu import with_int8_gelu_fused
from resrun.graph.tensor_ops import ACTIVATIONS

_ACTIVATION_NAMES: dict[Op, ActivationName] = {op: name for name, op in ACTIVATIONS.items()}


def for_inference(graph: Graph, apart: Collection[str] = ()) -> Graph:
    """The same function in fewer nodes, with no BatchNorm, LayerScale, Add or Relu left. See `fuse` for `apart`."""
    return fuse(_with_batch_norms_folded(expanded(with_int8_gelu_fused(graph))), apart)


def _with_batch_norms_folded(graph: Graph) -> Graph:
    """Make each BatchNorm and LayerScale a scale and a bias. The layer's own bias is folded in, so the scale fuses."""
    normalised = {node.inputs["x"] for node in graph.nodes if isinstance(node.op, BatchNorm | LayerScale)}
    offsets: dict[str, str] = {}

    def fold_one(node: Node) -> list[Node]:
        inputs = dict(node.inputs)
        if isinstance(node.op, BatchNorm | LayerScale):
            fold, affine = folded(node)
            if offset := offsets.get(inputs["x"]):
                bias = f"{fold.outputs[1]} with offset"  # plans share constants by name, and not all have the offset
                fold = replace(fold, inputs={**fold.inputs, "offset": offset}, outputs=(fold.output, bias))
                affine = replace(affine, inputs={**affine.inputs, "bias": bias})
            return [fold, affine]
        only_biased = isinstance(node.op, Conv | Dense) and _stages(node) == [1]
        if only_biased and node.output in normalised and graph.sole_consumer(node.output):
            offsets[node.output] = inputs.pop("bias")
        return [replace(node, inputs=inputs)]

    return graph.rewritten(fold_one)


def folded(node: Node, **statistics: str) -> list[Node]:
    """A BatchNorm or LayerScale as a scale and a bias per channel. `statistics` replace the running ones."""
    scale, bias = f"{node.name}:scale", f"{node.name}:bias"
    sources = {role: value for role, value in node.inputs.items() if role != "x"} | statistics
    eps = node.op.eps if isinstance(node.op, BatchNorm) else 0
    return [
        Node(f"{node.name}:fold", FoldBatchNorm(eps), sources, (scale, bias)),
        Node(node.name, Affine(), {"x": node.inputs["x"], "scale": scale, "bias": bias}, node.outputs),
    ]


def fuse(graph: Graph, apart: Collection[str] = ()) -> Graph:
    """Merge each Affine into its input's producer, where nothing else reads the value between them.

    An activation other than the ReLU, whose output is in `apart`, merges only into a scale and a bias. Its gradient
    needs its input, which can be computed again from those.
    """
    kept: dict[str, Node] = {}  # by first output, in running order
    for node in map(_as_affine, graph.nodes):
        source, merges = kept.get(node.inputs.get("x", "")), True
        if source and isinstance(source.op, Fusable) and (activation := _ACTIVATION_NAMES.get(node.op)):
            node = replace(node, op=Affine(activation=activation))
            merges = node.output not in apart or (source.op == Affine() and "residual" not in source.inputs)
        if type(node.op) is Affine and merges:
            for candidate in _operand_orders(node):
                producer = kept.get(candidate.inputs["x"])
                if producer and graph.sole_consumer(producer.output) and _can_absorb(producer, candidate):
                    del kept[producer.output]  # the fused node takes the later position, after its residual
                    node = _merge(producer, candidate)
                    break
        kept[node.output] = node
    return replace(graph, nodes=tuple(kept.values()))


def _as_affine(node: Node) -> Node:
    if type(node.op) is Relu:
        return replace(node, op=Affine(activation="relu"))
    if type(node.op) is Add:
        return replace(node, op=Affine(), inputs={"x": node.inputs["x"], "residual": node.inputs["other"]})
    return node


def _operand_orders(node: Node) -> Iterator[Node]:
    yield node
    if node.inputs.keys() == {"x", "residual"}:
        yield replace(node, inputs={"x": node.inputs["residual"], "residual": node.inputs["x"]})


def _stages(node: Node) -> list[int]:
    """Which parts of the epilogue a node has, numbered in the order that they apply."""
    assert isinstance(node.op, Fusable)
    parts = "scale" in node.inputs, "bias" in node.inputs, "residual" in node.inputs, node.op.activation
    return [stage for stage, present in enumerate(parts) if present]


def _can_absorb(producer: Node, node: Node) -> bool:
    """Whether Affine `node` can join `producer`'s epilogue, keeping the order scale, bias, residual, activation."""
    if isinstance(producer.op, ConvTranspose) and "scale" in node.inputs:  # its filters are not rows of its weight
        return False
    return isinstance(producer.op, Fusable) and max(_stages(producer), default=-1) < min(_stages(node), default=4)


def _merge(producer: Node, node: Node) -> Node:
    assert isinstance(producer.op, Fusable)
    assert isinstance(node.op, Fusable)
    op = replace(producer.op, activation=producer.op.activation or node.op.activation)
    return Node(producer.name, op, {**node.inputs, **producer.inputs}, node.outputs)
