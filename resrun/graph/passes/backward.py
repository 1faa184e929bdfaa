"""Deriving a training step from a forward graph: the loss, the gradients and the updates."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from resrun.errors import ModelError
from resrun.graph import training_ops as ops
from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.layer_ops import (
    Dropout,
    Gate,
    LayerNorm,
    LayerScale,
    PooledProduct,
    PooledSpread,
    PooledSquares,
    Standardise,
)
from resrun.graph.ops import (
    Affine,
    AvgPool,
    BatchNorm,
    FoldBatchNorm,
    Fusable,
    GlobalAvgPool,
    MaxPool,
    Op,
    Shape,
    Weighted,
)
from resrun.graph.passes.derivatives import Derivatives
from resrun.graph.passes.expansion import expanded
from resrun.graph.passes.fusion import folded, fuse
from resrun.graph.tensor_ops import Binary, Concat, Reduce, Reshape, TensorOp, Unary

TARGETS, SETTINGS, LOSS = ":targets", ":settings", ":loss"
KEYS = ":keys"  # dropout's


def velocity_of(parameter: str) -> str:
    return f"{parameter}:velocity"


def accumulated_grad_of(parameter: str) -> str:
    return f"{parameter}:pending"  # checkpoints store this name


@dataclass(frozen=True)
class Learning:
    """What a training step updates, and with which loss."""

    rates: Mapping[str, float]  # the parameters that learn, each with its multiple of the learning rate
    batch_statistics: frozenset[str]  # BatchNorm nodes in training mode; the others use their running statistics
    accumulates: bool = False
    loss: ops.CrossEntropy = field(default_factory=ops.CrossEntropy)
    normalised: bool = False  # as in `SgdUpdate`


@dataclass(frozen=True)
class TrainingStep:
    """A training step's nodes. `backward` maps each forward node's name to the nodes that differentiate it."""

    forward: Graph
    loss: tuple[Node, ...]
    backward: Mapping[str, tuple[Node, ...]]
    state: Mapping[str, Shape]  # the optimiser's tensors
    inputs: Mapping[str, Shape]

    def graph(self, backward: tuple[Node, ...] | None = None) -> Graph:
        """The whole step. Its outputs are the loss and the logits."""
        if backward is None:
            backward = tuple(n for node in reversed(self.forward.nodes) for n in self.backward[node.name])
        nodes, parameters = (*self.forward.nodes, *self.loss, *backward), {**self.forward.parameters, **self.state}
        return Graph(tuple(self.inputs), parameters, nodes, (LOSS, *self.forward.outputs))

    def updates(self) -> Graph:
        """Only the SGD updates, in the order in which the backward pass completes their accumulated gradients."""
        nodes = tuple(
            replace(node, inputs={role: value for role, value in node.inputs.items() if role != "gradient"})
            for node in self.graph().nodes
            if isinstance(node.op, ops.SgdUpdate)
        )
        return Graph((SETTINGS, LOSS), {**self.forward.parameters, **self.state}, nodes, ())


def learnable(graph: Graph) -> list[str]:
    """The layers' weights and biases. Running statistics and the operands of tensor ops stay as they are."""
    used = (value for node in graph.nodes for role, value in node.inputs.items() if role in ("weight", "bias"))
    return [value for value in dict.fromkeys(used) if value in graph.parameters]


def training_step(graph: Graph, x: Shape, learning: Learning) -> TrainingStep:
    (image,), (logits,) = graph.inputs, graph.outputs
    shapes = graph.shapes({image: x})
    forward = training_forward(graph, learning.batch_statistics, learning.rates)
    given = {image: x} | ({KEYS: x[:1]} if any(isinstance(node.op, Dropout) for node in graph.nodes) else {})
    variances = [f"{node.name}:variance" for node in graph.nodes if node.name in learning.batch_statistics]
    loss = _loss_nodes(learning.loss, logits, variances)
    for node in graph.nodes:
        if isinstance(node.op, BatchNorm) and node.name in learning.batch_statistics:
            count = math.prod(shapes[node.output]) // shapes[node.output][1]
            if count == 1:  # one value has no variance, and would only wear the running one down
                continue
            inputs = {"running_mean": node.inputs["mean"], "running_variance": node.inputs["variance"], "loss": LOSS}
            inputs |= {"mean": f"{node.name}:mean", "variance": f"{node.name}:variance"}
            loss.append(Node(f"{node.name}:running", ops.StatisticsUpdate(node.op.momentum, count), inputs, ()))
    walk = _BackwardWalk(forward, forward.shapes(given), learning, learning.rates, {logits: loss[0].outputs[1]})
    backward = {node.name: walk.through(node) for node in reversed(forward.nodes)}
    names = (velocity_of, accumulated_grad_of) if learning.accumulates else (velocity_of,)
    state = {name(parameter): shapes[parameter] for parameter in learning.rates for name in names}
    inputs_shapes = given | {TARGETS: learning.loss.targets_for(shapes[logits]), SETTINGS: (len(ops.SGD_SETTINGS),)}
    return TrainingStep(forward, tuple(loss), backward, state, inputs_shapes)


def _loss_nodes(op: Op, logits: str, variances: Sequence[str]) -> list[Node]:
    """The loss's nodes. They make it NaN if a batch variance overflows, which would otherwise go unnoticed."""
    plain = ":plain loss" if variances else LOSS
    nodes = [Node("loss", op, {"x": logits, "targets": TARGETS}, (plain, f"{logits}:grad"))]
    if variances:
        net = Builder(nodes=nodes)
        joined = net.add("loss:variances", Concat(0), **dict(zip(Concat.roles(len(variances)), variances, strict=True)))
        total = net.add("loss:total", Reduce("sum", (0,)), x=joined)
        zero_or_nan = net.add("loss:check", Binary("subtract"), x=total, other=total)
        nodes.append(Node("loss:checked", Binary("add"), {"x": plain, "other": zero_or_nan}, (LOSS,)))
    return nodes


def gradient_nodes(forward: Graph, dy: str, wanted: Sequence[str]) -> tuple[list[Node], list[str]]:
    """For a fused graph with no inputs: the nodes that take `dy` back to `wanted`, and their gradients' names."""
    gradients = {forward.outputs[0]: dy}
    walk = _BackwardWalk(forward, forward.shapes({}), Learning({}, frozenset()), wanted, gradients)
    nodes = [each for node in reversed(forward.nodes) for each in walk.through(node)]
    return nodes, [gradients[value] for value in wanted]


def training_forward(graph: Graph, batch_statistics: frozenset[str], wanted: Iterable[str]) -> Graph:
    """The fused graph for the gradients of `wanted`, with Dropout on, and `batch_statistics` in training mode."""

    def in_training(node: Node) -> Iterator[Node]:
        if isinstance(node.op, Dropout):
            op = replace(node.op, salt=zlib.crc32(node.name.encode()))
            yield replace(node, op=op, inputs={**node.inputs, "keys": KEYS})
        elif isinstance(node.op, LayerScale):
            scale = f"{node.name}:vector"
            yield Node(scale, Reshape((-1,)), {"x": node.inputs["weight"]}, (scale,))
            yield replace(node, op=Affine(), inputs={"x": node.inputs["x"], "scale": scale})
        elif not isinstance(node.op, BatchNorm):
            yield node
        elif node.name in batch_statistics:
            statistics = f"{node.name}:mean", f"{node.name}:variance"
            yield Node(f"{node.name}:statistics", ops.BatchStatistics(), {"x": node.inputs["x"]}, statistics)
            yield from folded(node, mean=statistics[0], variance=statistics[1])
        else:
            yield from folded(node)

    return fuse(expanded(graph).rewritten(in_training), graph.depending_on(wanted))


class _BackwardWalk:
    """Reverse-mode autodiff: emits each fused node's backward nodes, and tracks each value's gradient so far."""

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        learning: Learning,
        wanted: Iterable[str],
        gradients: dict[str, str],
    ) -> None:
        self._graph, self._shapes, self._learning, self._gradients = graph, shapes, learning, gradients
        self._wanted = graph.depending_on(wanted)  # frozen layers below these cost no backward work
        self._totals: dict[str, str] = {}  # the channel sums of gradients, where they are known

    def through(self, node: Node) -> tuple[Node, ...]:
        """The backward nodes of one forward node, with the SGD updates of parameters whose gradients it completes."""
        self._node, self._emitted = node, list[Node]()
        if node.output in self._gradients and node.output in self._wanted:
            self._differentiate(node.op, self._gradients.pop(node.output))
        # Update a parameter right after its last backward use, so that few gradients are alive at once.
        for value in dict.fromkeys(node.inputs.values()):
            if value in self._learning.rates and value in self._gradients and self._graph.consumers[value][0] is node:
                inputs = {"parameter": value, "gradient": self._gradients[value], "velocity": velocity_of(value)}
                inputs |= {"accumulated": accumulated_grad_of(value)} if self._learning.accumulates else {}
                update = ops.SgdUpdate(self._learning.rates[value], self._learning.normalised)
                self._emit(update, 0, settings=SETTINGS, loss=LOSS, **inputs)
        return tuple(self._emitted)

    def _emit(self, op: Op, outputs: int = 1, **inputs: str | None) -> tuple[str, ...]:
        name = f"{self._node.name}:back{len(self._emitted)}"
        given = {role: value for role, value in inputs.items() if value is not None}
        self._emitted.append(Node(name, op, given, tuple(f"{name}.{index}" for index in range(outputs))))
        return self._emitted[-1].outputs

    def _add_grad(self, value: str | None, gradient: str) -> None:
        if value is not None and value in self._wanted:
            if value in self._gradients:
                op, role = (Affine(), "residual") if len(self._shapes[value]) in (2, 4) else (Binary("add"), "other")
                (gradient,) = self._emit(op, 1, x=gradient, **{role: self._gradients[value]})
            self._gradients[value] = gradient

    def _differentiate(self, op: Op, dy: str) -> None:
        x = self._node.inputs.get("x", "")
        if isinstance(op, TensorOp):
            derivatives = Derivatives(self._node, self._shapes, lambda op, **inputs: self._emit(op, 1, **inputs)[0])
            for role, value in self._node.inputs.items():
                if value in self._wanted:
                    self._add_grad(value, derivatives.of(role, dy))
        elif isinstance(op, Weighted):
            self._weighted_backward(op, dy)
        elif isinstance(op, Affine):
            self._affine_backward(op, dy)
        elif isinstance(op, Gate):
            self._gate_backward(op, dy)
        elif isinstance(op, PooledSpread):
            self._variance_backward(dy)
        elif isinstance(op, PooledSquares):
            (self._gradients[x],) = self._emit(Gate(), x=x, scale=self._times(dy, 2), residual=self._gradients.get(x))
        elif isinstance(op, LayerNorm):
            weight = self._node.inputs["weight"]
            gradients = self._emit(ops.LayerNormGrad(op.eps), 3, dy=dy, x=x, weight=weight)
            for value, gradient in zip((x, self._node.inputs["bias"], weight), gradients, strict=True):
                self._add_grad(value, gradient)
        elif isinstance(op, GlobalAvgPool) and x in self._gradients:
            (self._gradients[x],) = self._emit(Gate(), x=self._gradients[x], bias=self._times(dy, 1 / self._pixels()))
        elif isinstance(op, Standardise):
            weight = self._node.inputs["weight"]
            self._add_grad(weight, *self._emit(ops.StandardiseGrad(op.eps), dy=dy, weight=weight))
        elif isinstance(op, Dropout):
            self._add_grad(x, *self._emit(op, x=dy, keys=KEYS))
        elif isinstance(op, MaxPool):
            self._add_grad(x, *self._emit(ops.MaxPoolGrad(op), dy=dy, x=x, y=self._node.output))
        elif isinstance(op, AvgPool | GlobalAvgPool):
            self._add_grad(x, *self._emit(ops.AvgPoolGrad(op, self._shapes[x]), dy=dy))
        else:
            raise ModelError(f"layer {self._node.name} ({type(op).__name__}) cannot be trained through")

    def _mask_for(self, value: str) -> str | None:
        """The ReLU output that `value` is, or is a gated copy of. Where that is zero, no gradient is needed."""
        if (source := self._graph.producers.get(value)) is None or not isinstance(source.op, Fusable):
            return None
        only_scales = isinstance(source.op, Gate) and source.inputs.keys() == {"x", "scale"}
        return value if source.op.activation == "relu" else self._mask_for(source.inputs["x"]) if only_scales else None

    def _pixels(self) -> int:
        return math.prod(self._shapes[self._node.inputs["x"]][2:])

    def _times(self, x: str, factor: float) -> str:
        return self._emit(Unary("linear", factor), x=x)[0]

    def _gate_backward(self, op: Gate, dy: str) -> None:
        inputs, x = self._node.inputs, self._node.inputs["x"]
        g = self._emit(ops.EpilogueGrad(), 2, dy=dy, y=self._node.output)[0] if op.activation else dy
        self._add_grad(inputs.get("residual"), g)
        if inputs["scale"] in self._wanted:
            self._add_grad(inputs["scale"], self._times(self._emit(PooledProduct(), x=x, other=g)[0], self._pixels()))
        if inputs.get("bias") in self._wanted:
            self._add_grad(inputs["bias"], self._times(self._emit(GlobalAvgPool(), x=g)[0], self._pixels()))
        if x in self._wanted:
            (self._gradients[x],) = self._emit(Gate(), x=g, scale=inputs["scale"], residual=self._gradients.get(x))

    def _variance_backward(self, dy: str) -> None:
        x, slope = self._node.inputs["x"], self._times(dy, 2 / self._pixels())
        shift = self._times(self._emit(Binary("multiply"), x=slope, other=self._node.inputs["centre"])[0], -1)
        (self._gradients[x],) = self._emit(Gate(), x=x, scale=slope, bias=shift, residual=self._gradients.get(x))

    def _fold(self) -> Node | None:
        """The FoldBatchNorm node that gives the current node its scale and bias, if there is one."""
        source = self._graph.producers.get(self._node.inputs.get("scale", ""))
        return source if source and isinstance(source.op, FoldBatchNorm) else None

    def _epilogue_backward(self, op: Fusable, dy: str, **centred: str) -> tuple[str, ...]:
        """Backward of bias, residual and activation. Returns the new dy, its channel sums and, if given x, its dot."""
        inputs, outputs = self._node.inputs, 2 + bool(centred)
        if op.activation not in (None, "relu"):
            sums = self._emit(ops.EpilogueGrad(op.activation), 3, dy=dy, **{**inputs, **centred})
        elif op.activation or centred or dy not in self._totals:
            y = self._node.output if op.activation else None
            sums = self._emit(ops.EpilogueGrad(), outputs, dy=dy, y=y, **centred)
        else:
            sums = dy, self._totals[dy]
        self._totals[sums[0]] = sums[1]
        self._add_grad(inputs.get("residual"), sums[0])
        fold = self._fold()
        self._add_grad(fold.inputs["bias"] if fold else inputs.get("bias"), sums[1])
        return sums[:outputs]

    def _batch_norm_weight_grad(self, fold: Node, dot: str, total: str, mean: str | None) -> None:
        assert isinstance(fold.op, FoldBatchNorm)
        if fold.inputs["weight"] in self._wanted:
            inputs = {"dot": dot, "total": total, "variance": fold.inputs["variance"], "mean": mean}
            self._add_grad(fold.inputs["weight"], self._emit(ops.FoldGrad(fold.op.eps), 1, **inputs)[0])

    def _affine_backward(self, op: Affine, dy: str) -> None:
        x, scale, fold = self._node.inputs["x"], self._node.inputs.get("scale"), self._fold()
        if scale is None:
            self._add_grad(x, self._epilogue_backward(op, dy)[0])
            return
        if fold is None:
            g, _, dot = self._epilogue_backward(op, dy, x=x)
            self._add_grad(scale, dot)
            self._add_grad(x, *self._emit(Affine(), x=g, scale=scale))
            return
        assert isinstance(fold.op, FoldBatchNorm)
        mean, variance = fold.inputs["mean"], fold.inputs["variance"]
        g, total, dot = self._epilogue_backward(op, dy, x=x, mean=mean)
        self._batch_norm_weight_grad(fold, dot, total, mean=None)
        if x in self._wanted and mean in self._graph.producers:  # the statistics depend on x too
            sums = {"mean": mean, "variance": variance, "scale": scale, "total": total, "dot": dot}
            self._add_grad(x, *self._emit(ops.BatchNormGrad(fold.op.eps), 1, dy=g, x=x, **sums))
        elif x in self._wanted:
            self._add_grad(x, *self._emit(Affine(), x=g, scale=scale))

    def _weighted_backward(self, op: Weighted, dy: str) -> None:
        inputs, fold = self._node.inputs, self._fold()
        x, weight, scale = inputs["x"], inputs["weight"], inputs.get("scale")
        plain = replace(op, activation=None)
        has_epilogue = op.activation or len(inputs) > 2
        g, total = self._epilogue_backward(op, dy) if has_epilogue else (dy, "")
        if weight in self._wanted or scale in self._wanted:
            (gradient,) = self._emit(ops.WeightGrad(plain, self._shapes[weight]), dy=g, x=x)
            if scale:
                gradient, dot = self._emit(ops.ScaleGrad(), 2, gradient=gradient, weight=weight, scale=scale)
                if fold:
                    self._batch_norm_weight_grad(fold, dot, total, fold.inputs["mean"])
                else:
                    self._add_grad(scale, dot)
            self._add_grad(weight, gradient)
        if x in self._wanted:
            gradient_op, earlier = ops.InputGrad(plain, self._shapes[x]), self._gradients.get(x)
            roles = {"residual": earlier, "mask": self._mask_for(x)}
            (self._gradients[x],) = self._emit(gradient_op, 1, dy=g, weight=weight, scale=scale, **roles)
