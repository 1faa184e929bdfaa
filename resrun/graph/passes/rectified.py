"""Which values a ReLU may have left full of zeros."""

from resrun.graph.graph import Graph
from resrun.graph.int8_ops import Int8Conv
from resrun.graph.ops import Fusable, Pool
from resrun.graph.tensor_ops import Concat, Unary
from resrun.graph.training_ops import EndingGrad


def rectified(graph: Graph) -> set[str]:
    """In a fused graph: a ReLU's results, the gradients that it masks, and those pooled or joined."""
    values: set[str] = set()
    for node in graph.nodes:
        op, inputs = node.op, node.inputs
        if (
            (isinstance(op, Fusable) and op.relu)
            or (isinstance(op, Int8Conv) and op.result == "rectified")
            or (isinstance(op, EndingGrad) and ("y" in inputs or inputs["dy"] in values))
            or (isinstance(op, Unary) and op.function == "clip" and op.alpha == 0 < op.beta)
            or (isinstance(op, Pool | Concat) and values.issuperset(inputs.values()))
        ):
            values.add(node.output)
    return values
