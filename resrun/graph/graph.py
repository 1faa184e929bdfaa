"""A network as a list of nodes over named values."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from resrun.errors import ShapeError
from resrun.graph.ops import Conv, ConvTranspose, Op, Product, Shape


@dataclass(frozen=True)
class Node:
    """One use of an op. `inputs` maps the op's roles (its input names, such as "x" and "weight") to value names."""

    name: str
    op: Op
    inputs: Mapping[str, str]
    outputs: tuple[str, ...]

    @property
    def output(self) -> str:
        return self.outputs[0]

    def rewired(self, renamed: Mapping[str, str]) -> "Node":
        """This node, reading `renamed[value]` in place of each input that `renamed` lists."""
        return replace(self, inputs={role: renamed.get(value, value) for role, value in self.inputs.items()})


def multiply_adds(node: Node, shapes: Mapping[str, Shape]) -> int:
    """The node's nominal count, even if its kernel does fewer by Winograd or by skipping zeros."""
    if not isinstance(node.op, Product):
        return 0
    narrow_side = node.inputs["x"] if isinstance(node.op, ConvTranspose) else node.output
    return math.prod(shapes[narrow_side]) * math.prod(shapes[node.inputs["weight"]][1:])


@dataclass(frozen=True)
class Graph:
    """Nodes in running order. A value is an input, a parameter, or the output of one node."""

    inputs: tuple[str, ...]
    parameters: Mapping[str, Shape]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        """The node that computes each value. Inputs and parameters have none."""
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        """The nodes that read each value, in running order and once for each use. Unread values are absent."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs.values():
                found.setdefault(value, []).append(node)
        return found

    def sole_consumer(self, value: str) -> Node | None:
        """The node that reads `value`, if that is the value's only use. Being a graph output is a use too."""
        readers = self.consumers.get(value, ())
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def depending_on(self, values: Iterable[str]) -> set[str]:
        """`values`, and every value that is computed from them."""
        found = set(values)
        for node in self.nodes:
            if found.intersection(node.inputs.values()):
                found.update(node.outputs)
        return found

    def rewritten(self, rule: Callable[[Node], Iterable[Node]]) -> "Graph":
        """The graph with each node replaced by the nodes that `rule` gives for it, called in running order."""
        return replace(self, nodes=tuple(new for node in self.nodes for new in rule(node)))

    def shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shape of every value. Raises ShapeError, naming the layer, where a rule is broken."""
        shapes = {**self.parameters, **inputs}
        for name, shape in shapes.items():
            if not all(size > 0 for size in shape):
                raise ShapeError(f"{name} has shape {shape}: every size must be at least 1")
        for node in self.nodes:
            given = {role: shapes[value] for role, value in node.inputs.items()}
            try:
                shapes.update(zip(node.outputs, node.op.shapes(**given), strict=True))
            except ShapeError as error:
                listed = ", ".join(f"{role} {shape}" for role, shape in given.items())
                raise ShapeError(f"layer {node.name} ({type(node.op).__name__}) got {listed}: {error}") from None
        return shapes

    def shapes_for(self, image: Shape, batch: int = 1) -> dict[str, Shape]:
        """`shapes`, for a graph whose only input is a batch of images. `image` is (C, H, W)."""
        return self.shapes({self.inputs[0]: (batch, *image)})

    def followed_by(self, name: str, op: Op, output: str) -> "Graph":
        """The graph with one more op on its only output."""
        node = Node(name, op, {"x": self.outputs[0]}, (output,))
        return replace(self, nodes=(*self.nodes, node), outputs=(output,))

    def with_outputs(self, outputs: Iterable[str]) -> "Graph":
        """The part of the graph that computes `outputs`."""
        outputs = tuple(outputs)
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.inputs.values())
        parameters = {name: shape for name, shape in self.parameters.items() if name in needed}
        return replace(self, parameters=parameters, nodes=tuple(reversed(kept)), outputs=outputs)


def is_depthwise(graph: Graph, node: Node) -> bool:
    """Whether the node is a grouped convolution with one input in each group. A computed weight counts as such."""
    is_grouped = isinstance(node.op, Conv | ConvTranspose) and node.op.groups > 1
    return is_grouped and graph.parameters.get(node.inputs["weight"], (0, 1))[1] == 1


@dataclass
class Builder:
    """Collects nodes and parameters into a graph."""

    inputs: tuple[str, ...] = ("x",)
    parameters: dict[str, Shape] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def parameter(self, name: str, *shape: int) -> str:
        self.parameters[name] = shape
        return name

    def add(self, name: str, op: Op, **inputs: str) -> str:
        """Append a node with one output, which takes the node's name."""
        self.nodes.append(Node(name, op, inputs, (name,)))
        return name

    def finish(self, *outputs: str) -> Graph:
        return Graph(self.inputs, dict(self.parameters), tuple(self.nodes), outputs)
