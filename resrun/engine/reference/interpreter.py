"""Runs a graph node by node, as it was written: nothing is fused, folded or packed."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, get_type_hints

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array, Footprint, Inputs, NamedTensors, Schedule, Workload
from resrun.engine.trace import Trace, span
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Op, Shape
from resrun.graph.training_ops import Update
from resrun.system.pool import Lane

Exact = NDArray[np.float64]
Definition = TypeVar("Definition", bound=Callable[..., Exact | tuple[Exact, ...]])

_DEFINITIONS: dict[type[Op], Callable[..., Exact | tuple[Exact, ...]]] = {}


def defines(function: Definition) -> Definition:
    """Register `function` for the op that its first parameter is annotated with."""
    _DEFINITIONS[get_type_hints(function)["op"]] = function
    return function


def compute(node: Node, values: Mapping[str, NDArray[Any]]) -> dict[str, Exact]:
    """A node's outputs by name or, for an update, the new values of the parameters that it changes."""
    inputs = {role: np.asarray(values[name], np.float64) for role, name in node.inputs.items()}
    result = _DEFINITIONS[type(node.op)](node.op, **inputs)
    if isinstance(node.op, Update):
        changed = zip(node.op.updates, result, strict=True) if np.isfinite(inputs["loss"]) else ()
        return {node.inputs[role]: value for role, value in changed if role in inputs}
    return dict(zip(node.outputs, result if isinstance(result, tuple) else (result,), strict=True))


class Interpreter:
    """A backend that compiles nothing and ignores the memory budget."""

    def __init__(self, graph: Graph, weights: NamedTensors) -> None:
        self._graph, self._weights = graph, weights

    def best_batch(self, image: Shape) -> int:
        return 1

    def schedule(self, load: Workload) -> Schedule:
        return Schedule(batch=load.batch or 1)

    def schedule_whole(self, shapes: Mapping[str, Shape], in_place: frozenset[str]) -> Footprint:
        return Footprint()

    def memory_plan(self, load: Workload, schedule: Schedule) -> None:
        return None

    def reserve(self, size: int) -> AbstractContextManager[float]:
        return nullcontext(math.inf)

    def borrow(self, size: int) -> AbstractContextManager[object]:
        return nullcontext()

    def prepare(self) -> None:
        pass

    def lane(self, schedule: Schedule) -> Lane:
        return Lane(schedule.workers)

    def run(
        self, inputs: Inputs, outputs: Sequence[str], schedule: Schedule, trace: Trace | None = None
    ) -> list[Array]:
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        return interpret(self._graph.with_outputs(outputs), arrays, self._weights, trace)


def interpret(
    graph: Graph, inputs: Mapping[str, Array], weights: NamedTensors, trace: Trace | None = None
) -> list[Array]:
    """Run every node. Updates are written into the arrays of `weights`."""
    graph.shapes({name: x.shape for name, x in inputs.items()})
    values: dict[str, NDArray[Any]] = dict(inputs)
    for node in graph.nodes:
        values |= {name: weights[name] for name in node.inputs.values() if name not in values}
        with span(trace, node.name, "layer", kernel="reference"), np.errstate(all="ignore"):  # NaN propagates
            for name, value in compute(node, values).items():
                if name in graph.parameters:
                    weights[name][...] = value
                else:
                    values[name] = value
        for name in set(node.inputs.values()).difference(graph.outputs):
            if graph.consumers[name][-1] is node:
                del values[name]
    values |= {name: weights[name] for name in graph.outputs if name not in values}
    with np.errstate(over="ignore"):
        return [np.array(values[name], np.float32, order="C") for name in graph.outputs]
