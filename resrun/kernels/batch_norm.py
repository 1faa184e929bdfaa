"""Batch normalisation."""

import math

from resrun.kernels.arguments import FoldArgs
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.pointer import Floats


@jit
def fold(a: FoldArgs, task: int, scratch: Floats) -> None:
    for c in range(a.channels):
        scale = a.weight[c] / math.sqrt(a.variance[c] + a.eps)
        a.out_scale[c] = scale
        a.out_bias[c] = a.bias[c] - a.mean[c] * scale
