"""Mixed precision: choosing the values that are stored in bfloat16."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT, value_types
from resrun.graph.layer_ops import Gate, LayerNorm
from resrun.graph.ops import Affine, Pool, Shape, Weighted

DType = np.dtype[Any]
BFLOAT16 = np.dtype(np.uint16)  # NumPy has no bfloat16, so arrays hold its bits


def bfloat16_dtypes(graph: Graph, inputs: Mapping[str, Shape], keep: Collection[str]) -> dict[str, DType]:
    """Give the dtype bfloat16 to each float feature map that a fused layer outputs, except the values in `keep`."""
    shapes, dtypes = graph.shapes(inputs), value_types(graph)
    outputs = (node.output for node in graph.nodes if isinstance(node.op, Weighted | Affine | Gate | Pool | LayerNorm))
    return {name: BFLOAT16 for name in outputs if dtypes[name] == FLOAT and len(shapes[name]) == 4 and name not in keep}
