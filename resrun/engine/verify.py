"""Comparing the fast kernels with the reference backend, layer by layer."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array, Backend, Schedule, Weights
from resrun.engine.reference import Interpreter, compute
from resrun.graph.fusion import for_inference
from resrun.graph.graph import Graph
from resrun.graph.ops import FoldBatchNorm, Shape

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    layer: str
    op: str
    shape: Shape
    error: float  # the largest difference, relative to the largest value

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE


def relative_error(got: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.abs(got - expected).max() / max(np.abs(expected).max(), np.finfo(np.float32).tiny))


def compare(graph: Graph, weights: Weights, fast: Backend, x: Array, threads: int) -> Iterator[Comparison]:
    """Each fused layer on the inputs that the kernels gave it, so that an error shows where it arises.

    The last comparison is of the whole network against the unfused graph.
    """
    inputs, schedule = {graph.inputs[0]: x}, Schedule(threads=threads)
    nodes = for_inference(graph).nodes
    layers = [node.output for node in nodes if not isinstance(node.op, FoldBatchNorm)]
    values: dict[str, NDArray[Any]] = inputs | dict(zip(layers, fast.run(inputs, layers, schedule), strict=True))
    for node in nodes:
        expected = compute(node, ChainMap(values, weights))  # type: ignore[arg-type]
        if isinstance(node.op, FoldBatchNorm):
            values |= expected
        else:
            got = values[node.output]
            yield Comparison(node.name, type(node.op).__name__, got.shape, relative_error(got, expected[node.output]))
    got, whole = (backend.run(inputs, graph.outputs, schedule)[0] for backend in (fast, Interpreter(graph, weights)))
    yield Comparison("whole network", "", got.shape, relative_error(got, whole))
