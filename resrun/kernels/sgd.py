"""Stochastic gradient descent, with PyTorch's semantics."""

import math

from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics.primitive import jit, present
from resrun.kernels.intrinsics.simd import LANES, Vector, add_lanes, fma, load, splat, store
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import NORM_EPSILON, SgdArgs, SquareSumsArgs


@jit
def _gradient(a: SgdArgs, at: int) -> Vector:
    gradient = load(a.gradient + at, a.size - at) if present(a.gradient) else splat(0)
    return gradient + load(a.accumulated + at, a.size - at) if present(a.accumulated) else gradient


@jit
def square_sums(arguments: SquareSumsArgs, task: int, scratch: Floats) -> None:
    a, total = arguments.update, splat(0)
    first, end = task_range(ceil_div(a.size, LANES), task, a.tasks)
    for at in range(first * LANES, end * LANES if a.settings[4] else 0, LANES):
        gradient = _gradient(a, at)
        total = fma(gradient, gradient, total)
    a.squares[task] = add_lanes(total)


@jit
def _scale(a: SgdArgs) -> float:
    """The factor that normalises the gradient to a mean square of 1, or 1 if it is not to be normalised."""
    if not present(a.squares):
        return 1.0
    total = 0.0
    for task in range(a.tasks):
        total += a.squares[task]
    return 1 / (math.sqrt(total / a.size) + NORM_EPSILON)


@jit
def sgd(a: SgdArgs, task: int, scratch: Floats) -> None:
    if not math.isfinite(a.loss[0]):
        return
    descent, momentum, decay = splat(-a.settings[0] * a.rate), splat(a.settings[1]), splat(a.settings[2])
    nesterov, applies, scale = a.settings[3] != 0, a.settings[4] != 0, splat(_scale(a))
    first, end = task_range(ceil_div(a.size, LANES), task, a.tasks)
    for at in range(first * LANES, end * LANES, LANES):
        left, gradient = a.size - at, _gradient(a, at)
        if present(a.accumulated):
            store(a.accumulated + at, splat(0) if applies else gradient, left)
        if applies:
            parameter = load(a.parameter + at, left)
            gradient = fma(decay, parameter, gradient * scale)
            velocity = fma(momentum, load(a.velocity + at, left), gradient)
            store(a.velocity + at, velocity, left)
            direction = fma(momentum, velocity, gradient) if nesterov else velocity
            store(a.parameter + at, fma(descent, direction, parameter), left)
