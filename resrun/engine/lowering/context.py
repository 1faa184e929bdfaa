"""The state that lowering rules share, and the loop that applies them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, TypeVar, cast, get_args, get_type_hints

from resrun.engine import arena
from resrun.engine.lowering.casts import with_casts
from resrun.engine.lowering.views import Order, View, channels_last, loops, row_major
from resrun.engine.plan import Buffer, Plan, Step, Storage, Tensor, buffers_in
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import FLOAT, value_types
from resrun.graph.ops import GlobalAvgPool, Op, Shape, Window
from resrun.graph.passes.bfloat16 import BFLOAT16, DType
from resrun.graph.passes.rectified import rectified
from resrun.kernels import arguments as kernel
from resrun.kernels import layouts
from resrun.kernels.arguments import ELEMENTWISE_BLOCK, Arguments, Function, Geometry
from resrun.kernels.isa import MASK_BITS, InstructionSet
from resrun.kernels.layouts import Layout
from resrun.kernels.pointer import ABSENT, Floats, Pointer
from resrun.system.cores import Cores
from resrun.system.counting import ceil_div

TASKS_PER_THREAD = 6  # enough that a preempted thread does not hold up the others for long
MIN_TASK_FLOATS = 1 << 13  # below this, handing a task to another core costs more than it saves
MAX_TASK_FLOATS = 1 << 21  # a few milliseconds of work, so that Ctrl-C takes effect quickly


@dataclass(frozen=True)
class Target:
    """The machine and the settings that a plan is made for."""

    isa: InstructionSet
    threads: int = 1
    winograd: bool = True
    streamed: frozenset[str] = frozenset()  # parameters that are read from disk on use, and inputs read in place
    training: bool = False  # parameters change between runs, so packed weights cannot be cached
    cores: Cores = field(default_factory=Cores)
    bfloat16: bool = False  # whether convolutions multiply in bfloat16
    winograd_safe: frozenset[str] = frozenset()  # `wide` int8 weights that cannot overflow Winograd's sums


class Context:
    """What a lowering rule works with: the current node's inputs and outputs, by role, and the steps emitted so far."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], target: Target, dtypes: Mapping[str, DType]) -> None:
        self.target, self.isa, self.threads, self.cores = target, target.isa, target.threads, target.cores
        self.shapes, self._dtypes = graph.shapes(shapes), value_types(graph)
        self._dtypes.update(dtypes)
        self._graph, self.partial_sums = graph, dict[str, tuple[Floats, int]]()  # see `partial_sums_for_pool`
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        self._views: dict[str, View] = {}  # only float32 values can have strided views; the others are dense
        for name in *graph.parameters, *graph.inputs:
            resident = Storage.ARENA if name in graph.inputs else Storage.PARAMETER
            storage = Storage.STREAMED if name in target.streamed else resident
            order = channels_last if storage is Storage.ARENA else row_major
            self._define(name, storage, order(self.shapes[name]), self._dtypes[name])
        self._copies: dict[tuple[View, tuple[int, ...]], Floats] = {}
        self._aliased: set[object] = set()  # buffers that hold several values, and so must not be overwritten
        self._last_reader = {value: node for node in graph.nodes for value in node.inputs.values()}
        self._after_relu, self._outputs = rectified(graph), set(graph.outputs)
        self.node, self._condition = Node("output", Op(), {}, ()), ABSENT
        self._written: set[object] = set()  # the buffers that the current node writes
        self._casts: dict[tuple[object, Floats], Floats] = {}  # the current node's, by source buffer and condition

    def lower(self, node: Node) -> None:
        """Apply the node's rule. An output that the kernel wrote in float32 is then cast to its value's dtype."""
        self.node, self._written, self._casts = node, set(), {}
        _RULES[type(node.op)](node.op, self)
        self._views |= {value: self._view_as(value, self._dtypes[value]) for value in node.outputs}

    def _define(self, value: str, storage: Storage, order: Order, dtype: DType) -> None:
        buffer = Buffer(value, math.prod(self.shapes[value]), storage, dtype)
        self._views[value] = View.dense(Pointer(buffer), self.shapes[value], order)

    def _buffer(self, value: str) -> Buffer:
        return cast(Buffer, self._views[value].start.buffer)

    def shape(self, role: str) -> Shape:
        return self.shapes[self.node.inputs[role]]

    def dtype(self, role: str) -> DType:
        """The input's dtype, or float32 if the node has no such input."""
        return self._dtypes[self.node.inputs[role]] if role in self.node.inputs else FLOAT

    @property
    def output_dtype(self) -> DType:
        return self._dtypes[self.node.output]

    def view(self, role: str) -> View:
        """The input as a strided float32 view."""
        return self._view_as(self.node.inputs[role], FLOAT)

    def input(self, role: str, order: Order | None = None) -> Floats:
        """The input, dense in the axis order `order` (by default channels-last). It is copied if its strides differ."""
        if role not in self.node.inputs:
            return ABSENT
        x = self._views[self.node.inputs[role]]
        if x.is_dense(order := tuple(order or channels_last(x.shape))):
            return x.start
        if (x := self.view(role), order) not in self._copies:
            self._copies[x, order] = self._copy(x, order)
            self._aliased.add(x.start.buffer)  # a value that overwrote x would be mistaken for x in `_copies`
        return self._copies[x, order]

    def contiguous(self, role: str, *, updated: bool = False) -> Floats:
        """The input in PyTorch's contiguous layout, as parameters are stored. `updated`: the node writes to it."""
        x = self.input(role, row_major(self.shape(role))) if role in self.node.inputs else ABSENT
        if updated:
            self._written.add(x.buffer)
        return x

    def cast(self, x: Floats, dtype: DType) -> Floats:
        """Cast x's whole buffer between float32 and bfloat16 if need be, and return x's position in the result."""
        if not isinstance(buffer := x.buffer, Buffer) or (buffer.dtype == BFLOAT16) == (dtype == BFLOAT16):
            return x
        if not (y := self._casts.get((buffer, ABSENT)) or self._casts.get((buffer, self._condition))):
            y = self._casts[buffer, self._condition] = self.temporary("cast", buffer.count, dtype=dtype)
            tasks = self.tasks(ceil_div(buffer.count, self.isa.lanes), self.isa.lanes)
            self.emit(kernel.CastArgs(Pointer(buffer), y, dtype == FLOAT, buffer.count, tasks), tasks, dtype=BFLOAT16)
        return y + x.index

    def _view_as(self, value: str, dtype: DType) -> View:
        return replace(self._views[value], start=self.cast(self._views[value].start, dtype))

    def _copy(self, x: View, order: Order) -> Floats:
        copy = self.temporary("copy", math.prod(x.shape))
        self.apply(Function.COPY, View.dense(copy, x.shape, order), x)
        return copy

    def is_constant(self, *roles: str) -> bool:
        """Whether these inputs are the same in every run, and so can be packed once, during set-up."""
        values = [self.node.inputs[role] for role in roles if role in self.node.inputs]
        fixed = all(self._buffer(value).storage in (Storage.PARAMETER, Storage.CONSTANT) for value in values)
        return fixed and not self.target.training and self._aliased.isdisjoint(map(self._buffer, values))

    def output(
        self,
        index: int = 0,
        *,
        constant: bool = False,
        overwriting: tuple[str, ...] = (),
        order: Order | None = None,
        dtype: DType = FLOAT,
    ) -> Floats:
        """Allocate an output. It reuses the buffer of an input named in `overwriting`, if that is free to reuse."""
        value = self.node.outputs[index]
        order = order or channels_last(self.shapes[value])
        alike = (role for role in overwriting if self._is_spare(role) and self.dtype(role) == dtype)
        if spare := [view for role in alike if (view := self._views[self.node.inputs[role]]).is_dense(order)]:
            self._views[value] = spare[0]
        else:
            self._define(value, Storage.CONSTANT if constant else Storage.ARENA, order, dtype)
        self._written.add(self._buffer(value))
        return self._views[value].start

    def alias(self, view: View) -> None:
        """Make the output a view of existing memory, without a copy."""
        self._views[self.node.output] = view
        self._aliased.add(view.start.buffer)

    def _is_spare(self, role: str) -> bool:
        """Whether the current node is the only remaining user of this input's buffer, and so may overwrite it."""
        value = self.node.inputs.get(role)
        return (
            value is not None
            and self._buffer(value).storage is Storage.ARENA
            and self._buffer(value) not in self._aliased
            and self._last_reader[value] is self.node
            and value not in self._outputs
            and list(self.node.inputs.values()).count(value) == 1
        )

    def private_producer(self, role: str) -> Step | None:
        """The last step, if it alone computes this input, and only the current node reads that. It may be fused."""
        value, steps = self.node.inputs.get(role, ""), self.steps[-2:]
        if not steps or not self._graph.sole_consumer(value) or self._buffer(value) in self._aliased:
            return None
        writers = [step for step in steps if self._buffer(value) in step.written]
        is_own = steps[-1].layer == self._graph.producers.get(value, self.node).name and steps[-1].condition is ABSENT
        return steps[-1] if is_own and writers == steps[-1:] else None

    def partial_sums_for_pool(self, parts: int) -> Floats:
        """If a global pool reads the output: a buffer for its sums [image, part, channel], which the pool then adds."""
        value = self.node.output
        if not any(node.op == GlobalAvgPool() for node in self._graph.consumers.get(value, ())):
            return ABSENT
        self.partial_sums[value] = self.temporary("pooled", parts * math.prod(self.shapes[value][:2])), parts
        return self.partial_sums[value][0]

    def graph_input(self, value: str) -> Tensor:
        return Tensor(self._buffer(value), self.shapes[value], channels_last=len(self.shapes[value]) == 4)

    def graph_output(self, value: str) -> Tensor:
        """The value in float32, filling a buffer of its own, contiguous or channels-last. Copies it if need be."""
        x = self._view_as(value, FLOAT)
        buffer = cast(Buffer, x.start.buffer)
        whole = buffer.storage is Storage.ARENA and buffer.count == math.prod(x.shape)
        if whole and (x.is_dense(row_major(x.shape)) or x.is_dense(channels_last(x.shape))):
            return Tensor(buffer, x.shape, channels_last=not x.is_dense(row_major(x.shape)))
        return Tensor(cast(Buffer, self._copy(x, row_major(x.shape)).buffer), x.shape, channels_last=False)

    def apply(
        self, function: Function, y: View, x: View, other: View | None = None, alpha: float = 0, beta: float = 0
    ) -> None:
        """Emit the element-wise y = function(x, other), for views of one shape."""
        other = other or View(x.start, (), ()).broadcast_to(x.shape)
        *outer, rows, columns = walk = loops(y, x, other)
        row_blocks, column_blocks = ceil_div(rows.size, ELEMENTWISE_BLOCK), ceil_div(columns.size, ELEMENTWISE_BLOCK)
        blocks = math.prod(axis.size for axis in outer) * row_blocks * column_blocks
        tasks = self.tasks(blocks, ceil_div(math.prod(y.shape), blocks))
        arguments = kernel.ElementwiseArgs(x.start, other.start, y.start, function, alpha, beta, walk, blocks, tasks)
        self.emit(arguments, tasks, scratch=layouts.two_rows(self.isa.lanes))

    def temporary(self, purpose: str, count: int, *, constant: bool = False, dtype: DType = FLOAT) -> Floats:
        """Allocate a buffer for this node. Plans share constants by name, so `purpose` must identify the layout."""
        name, storage = (purpose, Storage.CONSTANT) if constant else (f"{purpose} at {len(self.steps)}", Storage.ARENA)
        self._written.add(buffer := Buffer(f"{self.node.name}:{name}", count, storage, dtype))
        return Pointer(buffer)

    def zeros(self, floats: int) -> Floats:
        return Pointer(Buffer(":zeros", 1 << (floats - 1).bit_length(), Storage.CONSTANT))

    def emit(
        self, arguments: Arguments, tasks: int, *, scratch: Layout = (), constant: bool = False, dtype: DType = FLOAT
    ) -> None:
        """Append a kernel call, after any casts that it needs. A `constant` call runs once, before the first run."""
        arguments = with_casts(arguments, dtype, self.cast)
        written = frozenset(buffer for buffer in buffers_in(arguments) if buffer in self._written)
        size = sum(8 * region.length if isinstance(region, layouts.Table) else 4 * region for region in scratch)
        step = Step(self.node.name, arguments, tasks, size, ABSENT if constant else self._condition, written, dtype)
        (self.setup if constant else self.steps).append(step)

    def follows_relu(self, x: Floats) -> bool:
        """Whether `x` is an input that has come through a ReLU, and so may be mostly zeros."""
        return any(self._views[value].start == x for value in self._after_relu.intersection(self.node.inputs.values()))

    def branch_on_density(
        self, x: Floats, words: int, limit: float, sparse: Callable[[], None], dense: Callable[[], None], dtype: DType
    ) -> None:
        """Emit both branches. A run takes `sparse` if at most the fraction `limit` of x's 32-bit words are nonzero."""
        flags = self.temporary("branch flags", 2)
        self.emit(kernel.CountZerosArgs(x, flags, words // MASK_BITS, limit), 1, dtype=dtype)
        for index, emit_branch in enumerate((sparse, dense)):
            self._condition = flags + index
            emit_branch()
        self._condition = ABSENT

    @property
    def wanted_tasks(self) -> int:
        return self.tasks_for_all(TASKS_PER_THREAD)

    def tasks_for_all(self, each: int) -> int:
        """The task count that gives every thread `each` tasks; more if some cores are slow, and 1 for one thread."""
        return round(self.threads * each / self.cores.slowest) if self.threads > 1 else 1

    def tasks(self, items: int, item_floats: int) -> int:
        """How many tasks to divide `items` into, where each item moves `item_floats` floats through memory."""
        floats = items * item_floats
        return min(items, max(1 + floats // MAX_TASK_FLOATS, min(self.wanted_tasks, floats // MIN_TASK_FLOATS)))


OpT = TypeVar("OpT", bound=Op)
_RULES: dict[type[Op], Callable[[Any, Context], None]] = {}


def rule(function: Callable[[OpT, Context], None]) -> Callable[[OpT, Context], None]:
    """Register `function` as the lowering rule for the op types in its `op` parameter's annotation."""
    annotation = get_type_hints(function)["op"]
    _RULES.update(dict.fromkeys(get_args(annotation) or [annotation], function))
    return function


def lower(
    graph: Graph, shapes: Mapping[str, Shape], target: Target, dtypes: Mapping[str, DType] = MappingProxyType({})
) -> Plan:
    """Plan a fused graph for inputs of these shapes, or raise ShapeError. `dtypes` names the bfloat16 values."""
    context = Context(graph, shapes, target, dtypes)
    for node in graph.nodes:
        context.lower(node)
    inputs = {name: context.graph_input(name) for name in graph.inputs if name not in target.streamed}
    outputs = {name: context.graph_output(name) for name in graph.outputs}
    edges = ([tensor.buffer for tensor in tensors.values()] for tensors in (inputs, outputs))
    offsets, size = arena.place(arena.lifetimes(context.steps, *edges))
    setup = tuple(dict.fromkeys(context.setup))  # nodes may share a constant
    return Plan(setup, tuple(context.steps), inputs, outputs, offsets, size, target.threads, target.isa)


def window_geometry(window: Window, x: Shape) -> Geometry:
    size = window.output_size(x)
    return Geometry(*x, *size, *window.kernel, *window.stride, *window.dilation, *window.sides(x)[:2])  # type: ignore[call-arg]


def pixels_and_channels(x: Shape) -> tuple[int, int]:
    return math.prod(x) // x[1], x[1]
