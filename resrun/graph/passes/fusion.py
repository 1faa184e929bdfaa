"""Folding BatchNorm, and merging each bias, residual add and ReLU into the op before it."""

from collections.abc import Iterator
from dataclasses import replace

from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Add, Affine, BatchNorm, Conv, ConvTranspose, Dense, FoldBatchNorm, Fusable, Relu
from resrun.graph.passes.expansion import expanded


def for_inference(graph: Graph) -> Graph:
    """The same function in fewer nodes, with no BatchNorm, Add or Relu left."""
    return fuse(_with_batch_norms_folded(expanded(graph)))


def _with_batch_norms_folded(graph: Graph) -> Graph:
    """Replace each BatchNorm by a scale and a bias. The preceding layer's bias is folded in, so the scale can fuse."""
    normalised = {node.inputs["x"] for node in graph.nodes if type(node.op) is BatchNorm}
    offsets: dict[str, str] = {}

    def fold_one(node: Node) -> list[Node]:
        inputs = dict(node.inputs)
        if type(node.op) is BatchNorm:
            fold, affine = folded(node, inputs["mean"], inputs["variance"])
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


def folded(node: Node, mean: str, variance: str) -> list[Node]:
    """A BatchNorm that uses the given statistics, as a scale and a bias per channel."""
    assert isinstance(node.op, BatchNorm)
    scale, bias = f"{node.name}:scale", f"{node.name}:bias"
    sources = {"weight": node.inputs["weight"], "bias": node.inputs["bias"], "mean": mean, "variance": variance}
    return [
        Node(f"{node.name}:fold", FoldBatchNorm(node.op.eps), sources, (scale, bias)),
        Node(node.name, Affine(), {"x": node.inputs["x"], "scale": scale, "bias": bias}, node.outputs),
    ]


def fuse(graph: Graph) -> Graph:
    """Merge each Affine into its input's producer, where nothing else reads the value between them."""
    kept: dict[str, Node] = {}  # by first output, in running order
    for node in map(_as_affine, graph.nodes):
        if type(node.op) is Affine:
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
        return replace(node, op=Affine(relu=True))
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
    parts = "scale" in node.inputs, "bias" in node.inputs, "residual" in node.inputs, node.op.relu
    return [stage for stage, present in enumerate(parts) if present]


def _can_absorb(producer: Node, node: Node) -> bool:
    """Whether Affine `node` can join `producer`'s epilogue, keeping the order scale, bias, residual, ReLU."""
    if isinstance(producer.op, ConvTranspose) and "scale" in node.inputs:  # its filters are not rows of its weight
        return False
    return isinstance(producer.op, Fusable) and max(_stages(producer), default=-1) < min(_stages(node), default=4)


def _merge(producer: Node, node: Node) -> Node:
    assert isinstance(producer.op, Fusable)
    assert isinstance(node.op, Fusable)
    op = replace(producer.op, relu=producer.op.relu or node.op.relu)
    return Node(producer.name, op, {**node.inputs, **producer.inputs}, node.outputs)
