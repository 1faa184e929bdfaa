"""The tables of convolution algorithms. A convolution uses the first row that is available and that suits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from resrun.engine.lowering import depthwise, direct, int8, matrix, projection, sparse, winograd
from resrun.engine.lowering.context import Context, Target
from resrun.graph.graph import Graph, is_depthwise
from resrun.graph.int8_ops import Int8Conv, is_int8
from resrun.graph.layer_ops import LayerNorm, Standardise
from resrun.graph.ops import Conv, ConvTranspose, Op
from resrun.graph.passes.expansion import expanded
from resrun.graph.tensor_ops import TensorOp
from resrun.kernels.sets import KERNEL_SETS, QUICK_SETS

Problem = TypeVar("Problem")  # describes one convolution: `Convolution`, or `Int8ConvArgs`


@dataclass(frozen=True)
class Algorithm(Generic[Problem]):
    emit: Callable[[Context, Problem], None]
    kernel_sets: tuple[str, ...]  # a set with bfloat16 in its name is needed only in that precision
    suits: Callable[[Context, Problem], bool] = lambda *_: True  # by the layer's shape
    available: Callable[[Target], bool] = lambda _: True  # by the CPU and the settings
    ops: tuple[type[Op], ...] = (Op,)  # a graph with none of these ops does not need the kernel sets


AMX = Algorithm(matrix.emit, ("bfloat16-amx",), matrix.suits, lambda t: t.isa.bfloat16_dot == "amx")
WINOGRAD = Algorithm(
    winograd.emit, ("winograd", "bfloat16-activations"), winograd.suits, lambda t: t.winograd, (Conv, ConvTranspose)
)
SPARSE = Algorithm(sparse.emit, ("sparse", "bfloat16"), sparse.suits)
DIRECT = Algorithm(direct.emit, ("inference", "bfloat16"))
DEPTHWISE = Algorithm(depthwise.emit, (), depthwise.suits)
PROJECTION = Algorithm(projection.emit, (), projection.suits, lambda t: not t.training)
FLOAT_ALGORITHMS = DEPTHWISE, AMX, WINOGRAD, SPARSE, PROJECTION, DIRECT

INT8_ALGORITHMS = (
    Algorithm(int8.emit_amx, ("int8-amx",), int8.suits_amx, lambda t: t.isa.dot == "amx", (Int8Conv,)),
    Algorithm(int8.emit_winograd, ("int8-winograd",), int8.suits_winograd, int8.has_winograd, (Int8Conv,)),
    Algorithm(int8.emit_direct, ("int8",), ops=(Int8Conv,)),
)


def choose_algorithm(table: Sequence[Algorithm[Problem]], c: Context, problem: Problem) -> Algorithm[Problem]:
    return next(row for row in table if row.available(c.target) and row.suits(c, problem))


def kernel_sets(graph: Graph, target: Target) -> list[str]:
    """The kernel sets that inference on `graph` may need, at any image size. The slowest to compile come first."""
    ops = [node.op for node in expanded(graph).nodes]
    algorithms: list[Algorithm[Any]] = [*FLOAT_ALGORITHMS, *INT8_ALGORITHMS]
    usable = (row for row in algorithms if row.available(target) and any(isinstance(op, row.ops) for op in ops))
    wanted = {"inference", "bfloat16-activations", *(name for row in usable for name in row.kernel_sets)}
    wanted |= {"int8"} if is_int8(graph) else set()
    wanted |= {"tensors"} if any(isinstance(op, TensorOp | Standardise) for op in ops) else set()
    if any(is_depthwise(graph, node) or isinstance(node.op, LayerNorm) for node in graph.nodes):
        wanted |= {"depthwise", "bfloat16-depthwise"}
    names = (name for name in KERNEL_SETS if name in wanted and (target.bfloat16 or "bfloat16" not in name))
    return sorted(names, key=lambda name: name in QUICK_SETS)
