"""Weight standardisation (Qiao et al., arXiv:1903.10520), and its gradient."""

import math

from resrun.kernels.arguments import StandardiseArgs
from resrun.kernels.indexing import task_range
from resrun.kernels.intrinsics.primitive import jit, present
from resrun.kernels.intrinsics.simd import LANES, add_lanes, fma, load, splat, store
from resrun.kernels.pointer import Floats


@jit
def _mean(x: Floats, length: int) -> float:
    total = splat(0)
    for at in range(0, length, LANES):
        total = total + load(x + at, length - at)
    return add_lanes(total) / length


@jit
def _mean_product(x: Floats, other: Floats, length: int) -> float:
    total = splat(0)
    for at in range(0, length, LANES):
        total = fma(load(x + at, length - at), load(other + at, length - at), total)
    return add_lanes(total) / length


@jit
def standardise(a: StandardiseArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.filters, task, a.tasks)
    for output in range(first, end):
        weight, y, dy = a.weight + output * a.length, a.y + output * a.length, a.dy + output * a.length
        mean = splat(_mean(weight, a.length))
        for at in range(0, a.length, LANES):
            store(y + at, load(weight + at, a.length - at) - mean, a.length - at)
        variance = _mean_product(y, y, a.length) + a.eps
        scale, slope, shift = splat(1 / math.sqrt(variance)), splat(0), splat(0)
        if present(a.dy):
            slope, shift = splat(-_mean_product(dy, y, a.length) / variance), splat(_mean(dy, a.length))
        for at in range(0, a.length, LANES):
            value = load(y + at, a.length - at)
            if present(a.dy):
                value = fma(value, slope, load(dy + at, a.length - at) - shift)
            store(y + at, value * scale, a.length - at)
