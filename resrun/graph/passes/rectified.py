"""Which values a ReLU may have left full of zeros."""

from resrun.graph.graph import Graph
from resrun.graph.int8_ops import Int8Conv
from resrun.graph.layer_ops import Dropout, Gate
from resrun.graph.ops import Affine, Fusable, Pool
from resrun.graph.tensor_ops import Binary, Concat, Reduce, Reshape, Slice, Transpose, Unary
from resrun.graph.training_ops import EpilogueGrad


def rectified(graph: Graph) -> set[str]:
    """In a fused graph, the values that hold a ReLU's zeros: its outputs, masked gradients, and what derives from them.

    Gating, pooling, slicing and concatenating keep the zeros. In a forward pass, none of these values is negative.
    """
    values, positive = set[str](), _positive_values(graph)
    for node in graph.nodes:
        op, inputs = node.op, node.inputs
        keeps = isinstance(op, Pool | Concat | Slice | Affine) or op == Binary("add")
        if (
            (isinstance(op, Fusable) and op.activation in ("relu", "relu6"))
            or (isinstance(op, Int8Conv) and op.result == "rectified")
            or (isinstance(op, EpilogueGrad) and ("y" in inputs or inputs["dy"] in values))
            or (isinstance(op, Unary) and op.function == "clip" and op.alpha == 0 < op.beta)
            or (keeps and values.issuperset(inputs.values()))
            or (isinstance(op, Dropout) and inputs["x"] in values)
            or (isinstance(op, Gate) and inputs["x"] in values and {*inputs.values()} - values <= positive)
        ):
            values.add(node.output)
    return values


def _positive_values(graph: Graph) -> set[str]:
    """The values that are non-negative because they come from a sigmoid or a softmax."""
    values: set[str] = set()
    for node in graph.nodes:
        op = node.op
        keeps = isinstance(op, Reshape | Transpose | Reduce) or op == Binary("divide")
        starts = isinstance(op, Unary) and op.function in ("sigmoid", "hardsigmoid", "exp")
        if starts or (keeps and values.issuperset(node.inputs.values())):
            values.add(node.output)
    return values
