"""Comparing the fast kernels with the reference backend, layer by layer."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array, Backend, NamedTensors, Schedule
from resrun.engine.reference import Interpreter, compute
from resrun.engine.reference.int8 import unfolded
from resrun.graph import int8_ops
from resrun.graph.graph import Graph, Node, is_depthwise
from resrun.graph.int8_ops import SIGNED_ZERO_POINT, UINT8_MAX
from resrun.graph.ops import Affine, Conv, FoldBatchNorm, Shape
from resrun.graph.passes.fusion import for_inference

TOLERANCE = 1e-4
BFLOAT16_TOLERANCE = 2e-2  # each factor is off by up to 4e-3


@dataclass(frozen=True)
class LayerCheck:
    layer: str
    op: str
    shape: Shape
    error: float  # the largest difference, relative to the largest value
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def relative_error(got: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.abs(got - expected).max() / max(np.abs(expected).max(), np.finfo(np.float32).tiny))


def compare(
    graph: Graph, weights: NamedTensors, fast: Backend, x: Array, threads: int, bfloat16: bool = False
) -> Iterator[LayerCheck]:
    """Check each fused layer against the reference, on the kernels' own inputs, so errors do not accumulate.

    Finally the network's output is compared with the unfused graph's, or in int8 and bfloat16 with the checked layers'.
    """
    inputs, schedule = {graph.inputs[0]: x}, Schedule(threads=threads)
    fused, tolerance = for_inference(graph), BFLOAT16_TOLERANCE if bfloat16 else TOLERANCE
    unstored = _expansions(fused) if bfloat16 else set()
    layers = [n.output for n in fused.nodes if not (isinstance(n.op, FoldBatchNorm) or n.output in unstored)]
    values: dict[str, NDArray[Any]] = inputs | dict(zip(layers, fast.run(inputs, layers, schedule), strict=True))
    for node in fused.nodes:
        known = ChainMap(values, weights)  # type: ignore[arg-type]
        if node.output not in values:
            values |= compute(node, known)
        else:
            got, spanned = values[node.output], 1 + len(unstored.intersection(node.inputs.values()))
            error = layer_error(node, known, got)
            yield LayerCheck(node.name, type(node.op).__name__, got.shape, error, spanned * tolerance)
    (got,) = fast.run(inputs, graph.outputs, schedule)
    # One value that rounds differently changes every later layer, so no independent run would match.
    if int8_ops.is_int8(graph) or bfloat16:
        whole = values[graph.outputs[0]]
    else:
        (whole,) = Interpreter(graph, weights).run(inputs, graph.outputs, schedule)
    yield LayerCheck("whole network", "", got.shape, relative_error(got, whole), tolerance)


def _expansions(graph: Graph) -> set[str]:
    """The convolutions' outputs that a depthwise kernel may compute for itself.

    Storing one would round it to bfloat16, and change every later layer. So it is checked through that kernel's output.
    """
    return {
        node.output
        for node in graph.nodes
        if isinstance(node.op, Conv) and (reader := graph.sole_consumer(node.output)) and is_depthwise(graph, reader)
    }


def layer_error(node: Node, values: Mapping[str, NDArray[Any]], got: NDArray[Any]) -> float:
    """A layer's relative error. A quantized output is compared before rounding, and half a level is forgiven."""
    if int8_ops.is_rounding(op := node.op):
        levels = np.clip(np.asarray(values[node.inputs["x"]], np.float64) / op.alpha, op.beta, op.beta + UINT8_MAX)
        return float(np.maximum(np.abs(got / op.alpha - levels).max() - 0.5, 0)) / UINT8_MAX
    if isinstance(op, int8_ops.Quantize | int8_ops.Unfold):
        node = replace(node, op=Affine())
    elif isinstance(op, int8_ops.Int8Conv | int8_ops.Requantize) and op.result == "codes":
        node = replace(node, op=replace(op, result="floats"))
    else:
        return relative_error(got, compute(node, values)[node.output])
    exact = compute(node, values)[node.output]
    exact = (unfolded(op, exact) + SIGNED_ZERO_POINT if isinstance(op, int8_ops.Unfold) else exact).clip(0, UINT8_MAX)
    return float(np.maximum(np.abs(got - exact).max() - 0.5, 0)) / UINT8_MAX
