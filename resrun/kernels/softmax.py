"""Softmax."""

import math

from resrun.kernels.arguments import SoftmaxArgs
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.pointer import Floats


@jit
def softmax(a: SoftmaxArgs, row: int, scratch: Floats) -> None:
    x, y = a.x + row * a.classes, a.y + row * a.classes
    largest = x[0]
    for c in range(a.classes):
        if x[c] > largest:
            largest = x[c]
    total = 0.0
    for c in range(a.classes):
        y[c] = math.exp(x[c] - largest)
        total += y[c]
    for c in range(a.classes):
        y[c] /= total
