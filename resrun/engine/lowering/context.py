"""The state that lowering rules share, and the loop that applies them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast, get_args, get_type_hints

import numpy as np

from resrun.engine import arena
from resrun.engine.lowering.views import Order, View, channels_last, loops, row_major
from resrun.engine.plan import HALF, Buffer, Home, Plan, Step, Tensor, buffers_in
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import FLOAT, UINT8, value_types
from resrun.graph.ops import Op, Shape, Window
from resrun.graph.passes.rectified import rectified
from resrun.kernels.arguments import MAP_BLOCK, Arguments, ConvertArgs, CountZerosArgs, Function, MapArgs, Sliding
from resrun.kernels.isa import WORD, InstructionSet
from resrun.kernels.pointer import ABSENT, Floats, Pointer
from resrun.system.cores import Cores
from resrun.system.counting import ceil_div

TASKS_PER_THREAD = 6  # enough that a thread which loses its core for a while delays no other for long
LEAST_TASK_FLOATS = 1 << 13  # below this, handing a task to another core costs more than it saves
MOST_TASK_FLOATS = 1 << 21  # a few milliseconds, so that Ctrl-C is heard


@dataclass(frozen=True)
class Target:
    """What a plan is made for."""

    isa: InstructionSet
    threads: int = 1
    winograd: bool = True
    streamed: frozenset[str] = frozenset()  # parameters that stay in their file, and inputs that stay in place
    training: bool = False  # parameters change between runs, so nothing made from them is kept
    cores: Cores = field(default_factory=Cores)
    bfloat16: bool = False  # whether convolutions multiply in it
    halved: frozenset[str] = frozenset()  # layers' results that are rounded to bfloat16, and held in 16 bits
    modest: frozenset[str] = frozenset()  # wide int8 weights that Winograd's method can still sum exactly


class Context:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], target: Target) -> None:
        self.isa, self.threads, self.winograd = target.isa, target.threads, target.winograd
        self.cores, self.bfloat16, self.halved, self.modest = (
            target.cores,
            target.bfloat16,
            target.halved,
            target.modest,
        )
        self.shapes = graph.shapes(shapes)
        self._types = value_types(graph)  # only floats have views that are not whole and dense
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        self._views: dict[str, View] = {}
        for name in *graph.parameters, *graph.inputs:
            home = Home.STREAMED if name in target.streamed else Home.ARENA if name in graph.inputs else Home.PARAMETER
            self._define(name, home, (channels_last if home is Home.ARENA else row_major)(self.shapes[name]))
        self._copies: dict[tuple[View, tuple[int, ...]], Floats] = {}
        self._aliased: set[object] = set()  # buffers that several values lie in
        self._last_reader = {value: node for node in graph.nodes for value in node.inputs.values()}
        self._rectified, self._gate = rectified(graph), ABSENT
        self.training = target.training
        self._outputs = set(graph.outputs)
        self.node = Node("output", Op(), {}, ())
        self._written: set[object] = set()  # by the node in hand
        self._converted: dict[tuple[Buffer, Floats], Floats] = {}  # for it, by source and gate

    def lower(self, node: Node) -> None:
        self.node, self._written, self._converted = node, set(), {}
        _RULES[type(node.op)](node.op, self)
        for value in self.halved.intersection(node.outputs):
            self._views[value] = replace(self._views[value], start=self.typed(self._views[value].start, halves=True))

    def _define(self, value: str, home: Home, order: Order, halves: bool = False) -> None:
        shape = self.shapes[value]
        buffer = Buffer(value, math.prod(shape), home, HALF if halves else self._types[value])
        self._views[value] = View.dense(Pointer(buffer), shape, order)

    def _buffer(self, value: str) -> Buffer:
        return cast(Buffer, self._views[value].start.buffer)

    def shape(self, role: str) -> Shape:
        return self.shapes[self.node.inputs[role]]

    def view(self, role: str) -> View:
        x = self._views[self.node.inputs[role]]
        return replace(x, start=self.typed(x.start, halves=False)) if self.is_halved(role) else x

    def is_halved(self, role: str) -> bool:
        return self.node.inputs.get(role) in self.halved

    def stored(self, role: str) -> Floats:
        """As `input`, but still in 16 bits if it is held so."""
        return self._views[self.node.inputs[role]].start if self.is_halved(role) else self.input(role)

    def typed(self, x: Floats, halves: bool) -> Floats:
        """The same place in floats or in bfloat16: in a converted copy of its buffer, if need be."""
        if not isinstance(buffer := x.buffer, Buffer) or (buffer.dtype == HALF) == halves:
            return x
        if (key := (buffer, self._gate)) not in self._converted:
            y = self._converted[key] = self.temporary("converted", buffer.count, dtype=HALF if halves else FLOAT)
            tasks = self.tasks(ceil_div(buffer.count, self.isa.lanes), self.isa.lanes)
            self.emit(ConvertArgs(Pointer(buffer), y, not halves, buffer.count, tasks), tasks, halves=True)
        return self._converted[key] + x.index

    def activation(self, role: str, halves: bool) -> Floats:
        return self.typed(self.stored(role), halves)

    def changed(self, role: str) -> Floats:
        """A parameter that the node updates where it lies."""
        self._written.add((parameter := self.plain(role)).buffer)
        return parameter

    def input(self, role: str, order: Order | None = None) -> Floats:
        """The input, dense in `order` or else channels-last. It is copied if it does not lie so."""
        if role not in self.node.inputs:
            return ABSENT
        x = self.view(role)
        order = tuple(order or channels_last(x.shape))
        if x.is_dense(order):
            return x.start
        if (x, order) not in self._copies:
            self._copies[x, order] = self._copy(x, order)
            self._aliased.add(x.start.buffer)  # so that no other value takes its place, and with that its copy
        return self._copies[x, order]

    def plain(self, role: str) -> Floats:
        """The input in PyTorch's layout, as parameters are."""
        return self.input(role, row_major(self.shape(role))) if role in self.node.inputs else ABSENT

    def _copy(self, x: View, order: Order) -> Floats:
        copy = self.temporary("copy", math.prod(x.shape))
        self.apply(Function.COPY, View.dense(copy, x.shape, order), x)
        return copy

    def is_constant(self, *roles: str) -> bool:
        """Whether these inputs are the same in every run, and no step has to copy them first."""
        values = [self.node.inputs[role] for role in roles if role in self.node.inputs]
        fixed = all(self._buffer(value).home in (Home.PARAMETER, Home.CONSTANT) for value in values)
        return fixed and not self.training and self._aliased.isdisjoint(map(self._buffer, values))

    def output(
        self,
        index: int = 0,
        *,
        constant: bool = False,
        overwriting: tuple[str, ...] = (),
        order: Order | None = None,
        halves: bool = False,
    ) -> Floats:
        """A buffer for an output. It takes over that of a role in `overwriting`, if nothing else needs it."""
        value = self.node.outputs[index]
        order = order or channels_last(self.shapes[value])
        alike = (role for role in overwriting if self._is_spare(role) and self.is_halved(role) == halves)
        if spare := [view for role in alike if (view := self._views[self.node.inputs[role]]).is_dense(order)]:
            self._views[value] = spare[0]
        else:
            self._define(value, Home.CONSTANT if constant else Home.ARENA, order, halves)
        self._written.add(self._buffer(value))
        return self._views[value].start

    def alias(self, view: View) -> None:
        """Let the output be a view of memory that is already there."""
        self._views[self.node.output] = view
        self._aliased.add(view.start.buffer)

    def _is_spare(self, role: str) -> bool:
        value = self.node.inputs.get(role)
        return (
            value is not None
            and self._buffer(value).home is Home.ARENA
            and self._buffer(value) not in self._aliased
            and self._last_reader[value] is self.node
            and value not in self._outputs
            and list(self.node.inputs.values()).count(value) == 1
        )

    def entering(self, value: str) -> Tensor:
        return Tensor(self._buffer(value), self.shapes[value], channels_last=len(self.shapes[value]) == 4)

    def leaving(self, value: str) -> Tensor:
        """The value in a buffer of its own, in PyTorch's layout or else channels-last."""
        x = replace(self._views[value], start=self.typed(self._views[value].start, halves=False))
        buffer = cast(Buffer, x.start.buffer)
        whole = buffer.home is Home.ARENA and buffer.count == math.prod(x.shape)
        if whole and (x.is_dense(row_major(x.shape)) or x.is_dense(channels_last(x.shape))):
            return Tensor(buffer, x.shape, channels_last=not x.is_dense(row_major(x.shape)))
        return Tensor(cast(Buffer, self._copy(x, row_major(x.shape)).buffer), x.shape, channels_last=False)

    def apply(
        self, function: Function, y: View, x: View, other: View | None = None, alpha: float = 0, beta: float = 0
    ) -> None:
        """y = function(x, other), for views of one shape."""
        other = other or View(x.start, (), ()).broadcast_to(x.shape)
        *outer, rows, columns = walk = loops(y, x, other)
        blocks = math.prod(a.size for a in outer) * ceil_div(rows.size, MAP_BLOCK) * ceil_div(columns.size, MAP_BLOCK)
        tasks = self.tasks(blocks, ceil_div(math.prod(y.shape), blocks))
        arguments = MapArgs(x.start, other.start, y.start, function, alpha, beta, walk, blocks, tasks)
        self.emit(arguments, tasks, scratch_bytes=8 * self.isa.lanes)

    def temporary(self, purpose: str, count: int, *, constant: bool = False, dtype: np.dtype[Any] = FLOAT) -> Floats:
        """A buffer of the node's own. Plans share a constant by name, so `purpose` must tell its layouts apart."""
        name, home = (purpose, Home.CONSTANT) if constant else (f"{purpose} at {len(self.steps)}", Home.ARENA)
        self._written.add(buffer := Buffer(f"{self.node.name}:{name}", count, home, dtype))
        return Pointer(buffer)

    def zeros(self, floats: int) -> Floats:
        return Pointer(Buffer(":zeros", 1 << (floats - 1).bit_length(), Home.CONSTANT))

    def emit(
        self, arguments: Arguments, tasks: int, *, scratch_bytes: int = 0, constant: bool = False, halves: bool = False
    ) -> None:
        """The step is taken to write all that its node has made and it is given."""
        written = frozenset(buffer for buffer in buffers_in(arguments) if buffer in self._written)
        step = Step(
            self.node.name, arguments, tasks, scratch_bytes, ABSENT if constant else self._gate, written, halves
        )
        (self.setup if constant else self.steps).append(step)

    def is_coded(self, role: str) -> bool:
        return role in self.node.inputs and self._types[self.node.inputs[role]] == UINT8

    def is_rectified(self, x: Floats) -> bool:
        """Whether `x` is an input that has come through a ReLU, and so may be full of zeros."""
        return any(self._views[value].start == x for value in self._rectified.intersection(self.node.inputs.values()))

    def choose(
        self, x: Floats, floats: int, most_nonzero: float, sparse: Callable[[], None], dense: Callable[[], None]
    ) -> None:
        """Emit both ways. Each run takes one of them, by the share of `x` that is not zero.

        In bfloat16, `floats` and the share count pairs.
        """
        choices, halves = self.temporary("choices", 2), is_half(x)
        self.emit(CountZerosArgs(x, choices, floats // WORD, most_nonzero), 1, halves=halves)
        for index, way in enumerate((sparse, dense)):
            self._gate = choices + index
            way()
        self._gate = ABSENT

    @property
    def wanted_tasks(self) -> int:
        return self.tasks_for_all(TASKS_PER_THREAD)

    def tasks_for_all(self, each: int) -> int:
        """Where some cores are slow, tasks are shorter, so that a step waits no longer for the last."""
        return round(self.threads * each / self.cores.slowest) if self.threads > 1 else 1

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
        context.lower(node)
    inputs = {name: context.entering(name) for name in graph.inputs if name not in target.streamed}
    outputs = {name: context.leaving(name) for name in graph.outputs}
    edges = ([tensor.buffer for tensor in tensors.values()] for tensors in (inputs, outputs))
    offsets, size = arena.place(arena.lifetimes(context.steps, *edges))
    setup = tuple(dict.fromkeys(context.setup))  # nodes may share a constant
    return Plan(setup, tuple(context.steps), inputs, outputs, offsets, size, target.threads, target.isa)


def is_half(x: Floats) -> bool:
    return isinstance(x.buffer, Buffer) and x.buffer.dtype == HALF


def sliding(window: Window, x: Shape) -> Sliding:
    size = window.output_size(x)
    return Sliding(*x, *size, *window.kernel, *window.stride, *window.dilation, *window.sides(x)[:2])  # type: ignore[call-arg]


def pixels_and_channels(x: Shape) -> tuple[int, int]:
    return math.prod(x) // x[1], x[1]
