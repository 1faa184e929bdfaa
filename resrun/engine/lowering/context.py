"""The state that lowering rules share, and the loop that applies them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_args, get_type_hints

from resrun.engine import arena
from resrun.engine.plan import Buffer, Home, Plan, Step, Tensor
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Op, Shape, Window
from resrun.kernels.arguments import Arguments, Sliding
from resrun.kernels.isa import InstructionSet
from resrun.kernels.pointer import ABSENT, Floats, Pointer

TASKS_PER_THREAD = 6  # enough that a thread which loses its core for a while delays no other for long
LEAST_TASK_FLOATS = 1 << 13  # below this, handing a task to another core costs more than it saves
MOST_TASK_FLOATS = 1 << 21  # a few milliseconds, so that Ctrl-C is heard


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@dataclass(frozen=True)
class Target:
    """What a plan is made for."""

    isa: InstructionSet
    threads: int = 1
    winograd: bool = True
    streamed: frozenset[str] = frozenset()  # parameters that stay in their file
    training: bool = False  # parameters change between runs, so nothing made from them is kept


class Context:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], target: Target) -> None:
        self.isa, self.threads, self.winograd = target.isa, target.threads, target.winograd
        self.shapes = graph.shapes(shapes)
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        self.buffers = {
            name: self._buffer(name, Home.STREAMED if name in target.streamed else Home.PARAMETER)
            for name in graph.parameters
        }
        self.buffers |= {name: self._buffer(name, Home.ARENA) for name in graph.inputs}
        self._last_reader = {value: node for node in graph.nodes for value in node.inputs.values()}
        self._training = target.training
        self._outputs = set(graph.outputs)
        self.node: Node

    def _buffer(self, value: str, home: Home) -> Buffer:
        return Buffer(value, math.prod(self.shapes[value]), home)

    def shape(self, role: str) -> Shape:
        return self.shapes[self.node.inputs[role]]

    def input(self, role: str) -> Floats:
        return Pointer(self.buffers[self.node.inputs[role]]) if role in self.node.inputs else ABSENT

    def is_constant(self, *roles: str) -> bool:
        """Whether these inputs are the same in every run."""
        values = (self.node.inputs[role] for role in roles if role in self.node.inputs)
        return not self._training and all(self.buffers[v].home in (Home.PARAMETER, Home.CONSTANT) for v in values)

    def output(self, index: int = 0, *, constant: bool = False, overwriting: tuple[str, ...] = ()) -> Floats:
        """A buffer for an output. It takes over that of a role in `overwriting`, if nothing else needs it."""
        value = self.node.outputs[index]
        spare = [self.node.inputs[role] for role in overwriting if self._is_spare(role)]
        home = Home.CONSTANT if constant else Home.ARENA
        self.buffers[value] = self.buffers[spare[0]] if spare else self._buffer(value, home)
        return Pointer(self.buffers[value])

    def _is_spare(self, role: str) -> bool:
        value = self.node.inputs.get(role)
        return (
            value is not None
            and self.buffers[value].home is Home.ARENA
            and self._last_reader[value] is self.node
            and value not in self._outputs
            and list(self.node.inputs.values()).count(value) == 1
        )

    def temporary(self, purpose: str, floats: int, *, constant: bool = False) -> Floats:
        """A buffer of the node's own. Plans share a constant by name, so `purpose` must tell its layouts apart."""
        if constant:
            return Pointer(Buffer(f"{self.node.name}:{purpose}", floats, Home.CONSTANT))
        return Pointer(Buffer(f"{self.node.name}:{purpose} at {len(self.steps)}", floats, Home.ARENA))

    def zeros(self, floats: int) -> Floats:
        return Pointer(Buffer(":zeros", 1 << (floats - 1).bit_length(), Home.CONSTANT))

    def emit(self, arguments: Arguments, tasks: int, *, scratch_bytes: int = 0, constant: bool = False) -> None:
        (self.setup if constant else self.steps).append(Step(self.node.name, arguments, tasks, scratch_bytes))

    @property
    def wanted_tasks(self) -> int:
        return self.threads * TASKS_PER_THREAD if self.threads > 1 else 1

    def tasks(self, items: int, item_floats: int) -> int:
        """How many tasks to cut `items` into, where each item moves `item_floats` through memory."""
        floats = items * item_floats
        return min(items, max(1 + floats // MOST_TASK_FLOATS, min(self.wanted_tasks, floats // LEAST_TASK_FLOATS)))


OpT = TypeVar("OpT", bound=Op)
_RULES: dict[type[Op], Callable[[Any, Context], None]] = {}


def rule(function: Callable[[OpT, Context], None]) -> Callable[[OpT, Context], None]:
    """Register how to lower the op that `function`'s first parameter is annotated with."""
    annotation = get_type_hints(function)["op"]
    _RULES.update(dict.fromkeys(get_args(annotation) or [annotation], function))
    return function


def lower(graph: Graph, shapes: Mapping[str, Shape], target: Target) -> Plan:
    """Plan a fused graph for inputs of these shapes. Raises ShapeError before any kernel can see a bad one."""
    context = Context(graph, shapes, target)
    for node in graph.nodes:
        context.node = node
        _RULES[type(node.op)](node.op, context)
    inputs, outputs = (
        {name: Tensor(context.buffers[name], context.shapes[name]) for name in names}
        for names in (graph.inputs, graph.outputs)
    )
    edges = ([tensor.buffer for tensor in tensors.values()] for tensors in (inputs, outputs))
    offsets, size = arena.place(arena.lifetimes(context.steps, *edges))
    return Plan(tuple(context.setup), tuple(context.steps), inputs, outputs, offsets, size, target.threads)


def sliding(window: Window, x: Shape) -> Sliding:
    size = window.output_size(x)
    return Sliding(*x, *size, *window.kernel, *window.stride, *window.dilation, *window.sides(x)[:2])  # type: ignore[call-arg]


def pixels_and_channels(x: Shape) -> tuple[int, int]:
    return math.prod(x) // x[1], x[1]
