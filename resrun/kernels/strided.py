"""Element-wise functions of tensors with any strides, and reductions along an axis."""

import math

from resrun.kernels import activations, layouts
from resrun.kernels.arguments import ELEMENTWISE_BLOCK, REDUCE_COLUMNS, Axis, ElementwiseArgs, Function, ReduceArgs
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics import simd
from resrun.kernels.intrinsics.primitive import carve, jit
from resrun.kernels.intrinsics.simd import LANES, Vector, fma, load, maximum, minimum, splat, store
from resrun.kernels.pointer import Floats

SUM_BLOCK = 64  # values, and then their sums, are added in blocks of this size, to limit rounding error
LOG_2_HIGH = 355 / 512  # the first bits of log 2, whose products with an exponent are exact


@jit
def _exp(x: Vector) -> Vector:
    """exp(x) = 2 ** n * a Taylor series of the remainder. 2 ** n is two factors, so that it can reach 0 and inf."""
    x = minimum(maximum(x, splat(-105)), splat(89))
    n = simd.nearest(x * splat(1 / math.log(2)))
    rest, series = fma(n, splat(LOG_2_HIGH - math.log(2)), fma(n, splat(-LOG_2_HIGH), x)), splat(1 / 5040)
    factorial = 5040
    for term in range(7, 0, -1):
        factorial //= term
        series = fma(series, rest, splat(1 / factorial))
    half = simd.nearest(n * splat(0.5))
    return series * simd.power_of_two(half) * simd.power_of_two(n - half)


@jit
def _apply_scalar(function: int, x: Vector, other: Vector, scratch: Floats) -> Vector:
    """Apply a function that has no vector form here, one lane at a time, through the C library."""
    values, others = carve(scratch, layouts.two_rows(LANES))
    store(values, x, LANES)
    store(others, other, LANES)
    for lane in range(LANES):
        value = values[lane]
        if function == Function.ERF:
            values[lane] = math.erf(value)
        elif function == Function.LOG:
            values[lane] = math.log(value)
        elif function == Function.TANH:
            values[lane] = math.tanh(value)
        else:
            values[lane] = math.pow(value, others[lane])
    return load(values, LANES)


@jit
def _combine(function: int, x: Vector, other: Vector) -> Vector:
    if function == Function.ADD:
        return x + other
    return maximum(x, other) if function == Function.MAXIMUM else minimum(x, other)


@jit
def _apply(a: ElementwiseArgs, x: Vector, other: Vector, scratch: Floats) -> Vector:
    alpha, beta = splat(a.alpha), splat(a.beta)
    if a.function == Function.COPY:
        return x
    if a.function == Function.MULTIPLY:
        return x * other
    if a.function <= Function.MINIMUM:
        return _combine(a.function, x, other)
    if a.function == Function.SUBTRACT:
        return x - other
    if a.function == Function.DIVIDE:
        return x / other
    if a.function == Function.LINEAR:
        return fma(alpha, x, beta)
    if a.function == Function.CLIP:
        return minimum(maximum(x, alpha), beta)
    if a.function == Function.LEAKY_RELU:
        return fma(alpha, minimum(x, splat(0)), maximum(x, splat(0)))
    if a.function == Function.EXP:
        return _exp(x)
    if a.function == Function.SIGMOID:
        return activations.sigmoid(x)
    if a.function == Function.SILU:
        return activations.silu(x)
    if a.function == Function.GELU:
        return activations.gelu(x)
    if a.function >= Function.HARDSIGMOID:
        return x * activations.hardsigmoid(x) if a.function == Function.HARDSWISH else activations.hardsigmoid(x)
    if a.function == Function.ABS:
        return maximum(x, splat(0) - x)
    if a.function == Function.STEP:
        return simd.where_positive(x - alpha, splat(1))
    if a.function == Function.ROUND:
        return minimum(maximum(simd.nearest(x / alpha), beta), beta + splat(255)) * alpha
    if a.function == Function.FILL:
        return alpha
    if a.function == Function.POWER and a.alpha == 2:
        return x * x
    if a.function == Function.POWER and a.alpha == 0.5:
        return simd.square_root(x)
    return _apply_scalar(a.function, x, alpha if a.function == Function.POWER else other, scratch)


@jit
def _read(x: Floats, stride: int, count: int) -> Vector:
    if stride == 1:
        return load(x, count)
    return splat(x[0]) if stride == 0 else simd.load_strided(x, stride, count)


@jit
def _descend(axis: Axis, place: tuple[int, Floats, Floats, Floats]) -> tuple[int, Floats, Floats, Floats]:
    """Split this axis's index off the flat index place[0], and advance the pointers y, x and other by it."""
    if axis.size == 1:
        return place
    rest, index = divmod(place[0], axis.size)
    return rest, place[1] + index * axis.y, place[2] + index * axis.x, place[3] + index * axis.other


@jit
def elementwise(a: ElementwiseArgs, task: int, scratch: Floats) -> None:
    rows, columns = a.loops.rows, a.loops.columns
    row_blocks, column_blocks = ceil_div(rows.size, ELEMENTWISE_BLOCK), ceil_div(columns.size, ELEMENTWISE_BLOCK)
    first, end = task_range(a.blocks, task, a.tasks)
    for block in range(first, end):
        rest, column_block = divmod(block, column_blocks)
        rest, row_block = divmod(rest, row_blocks)
        place = _descend(a.loops.fourth, _descend(a.loops.fifth, (rest, a.y, a.x, a.other)))
        _, y, x, other = _descend(a.loops.first, _descend(a.loops.second, _descend(a.loops.third, place)))
        first_row, first_column = row_block * ELEMENTWISE_BLOCK, column_block * ELEMENTWISE_BLOCK
        for row in range(first_row, min(rows.size, first_row + ELEMENTWISE_BLOCK)):
            for start in range(first_column, min(columns.size, first_column + ELEMENTWISE_BLOCK), LANES):
                # Masks are slow, so the last vector overlaps the one before. Hence y must not be an input.
                at = max(first_column, min(start, columns.size - LANES))
                left = columns.size - at
                value = _read(x + (row * rows.x + at * columns.x), columns.x, left)
                operand = _read(other + (row * rows.other + at * columns.other), columns.other, left)
                store(y + (row * rows.y + at), _apply(a, value, operand, scratch), left)


@jit
def _reduce_down(function: int, x: Floats, length: int, stride: int, count: int) -> Vector:
    """Combine `length` vectors that are `stride` apart."""
    total = splat(0) if function == Function.ADD else load(x, count)
    for first in range(0, length, SUM_BLOCK * SUM_BLOCK):
        middle = splat(0) if function == Function.ADD else total
        for start in range(first, min(length, first + SUM_BLOCK * SUM_BLOCK), SUM_BLOCK):
            recent = load(x + start * stride, count)
            for index in range(start + 1, min(length, start + SUM_BLOCK)):
                recent = _combine(function, recent, load(x + index * stride, count))
            middle = _combine(function, middle, recent)
        total = _combine(function, total, middle)
    return total


@jit
def _reduce_row(function: int, x: Floats, length: int, scratch: Floats) -> Vector:
    """Reduce `length` contiguous values, and return the result in every lane."""
    vectors, total, done = length // LANES, splat(x[0]), 1
    if vectors:
        store(scratch, _reduce_down(function, x, vectors, LANES, LANES), LANES)
        total, done = splat(scratch[0]), vectors * LANES
        for lane in range(1, LANES):
            total = _combine(function, total, splat(scratch[lane]))
    for index in range(done, length):
        total = _combine(function, total, splat(x[index]))
    return total


@jit
def reduce(a: ReduceArgs, task: int, scratch: Floats) -> None:
    blocks = ceil_div(a.inner, REDUCE_COLUMNS)
    first, end = task_range(a.outer * blocks, task, a.tasks)
    for item in range(first, end):
        outer, block = divmod(item, blocks)
        x, y = a.x + outer * a.length * a.inner, a.y + outer * a.inner
        if a.inner == 1:
            store(y, _reduce_row(a.function, x, a.length, scratch) * splat(a.scale), 1)
            continue
        for at in range(block * REDUCE_COLUMNS, min(a.inner, (block + 1) * REDUCE_COLUMNS), LANES):
            left = a.inner - at
            store(y + at, _reduce_down(a.function, x + at, a.length, a.inner, left) * splat(a.scale), left)
