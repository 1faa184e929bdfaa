"""Stochastic gradient descent, with PyTorch's semantics."""

import math

from resrun.kernels.indexing import ceil_div, share
from resrun.kernels.intrinsics.primitive import jit, present
from resrun.kernels.intrinsics.simd import LANES, fma, load, splat, store
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import SgdArgs


@jit
def sgd(a: SgdArgs, task: int, scratch: Floats) -> None:
    if not math.isfinite(a.loss[0]):
        return
    descent, momentum, decay = splat(-a.settings[0] * a.rate), splat(a.settings[1]), splat(a.settings[2])
    nesterov, applies = a.settings[3] != 0, a.settings[4] != 0
    first, end = share(ceil_div(a.size, LANES), task, a.tasks)
    for at in range(first * LANES, end * LANES, LANES):
        left = a.size - at
        gradient = load(a.gradient + at, left) if present(a.gradient) else splat(0)
        if present(a.pending):
            gradient = gradient + load(a.pending + at, left)
            store(a.pending + at, splat(0) if applies else gradient, left)
        if applies:
            parameter = load(a.parameter + at, left)
            gradient = fma(decay, parameter, gradient)
            velocity = fma(momentum, load(a.velocity + at, left), gradient)
            store(a.velocity + at, velocity, left)
            direction = fma(momentum, velocity, gradient) if nesterov else velocity
            store(a.parameter + at, fma(descent, direction, parameter), left)
