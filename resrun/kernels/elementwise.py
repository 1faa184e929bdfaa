"""Kernels that touch each value once."""

from resrun.kernels.activations import Function, with_activation
from resrun.kernels.arguments import AffineArgs, CastArgs, PadArgs, PhasesArgs
from resrun.kernels.indexing import ceil_div, task_range
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import float32, jit, present
from resrun.kernels.intrinsics.simd import LANES, fma, load, splat, store
from resrun.kernels.pointer import Floats


@jit
def fill_zeros(y: Floats, length: int) -> None:
    for at in range(0, length, LANES):
        store(y + at, splat(0), length - at)


@jit
def copy(x: Floats, y: Floats, length: int) -> None:
    for at in range(0, length, LANES):
        store(y + at, load(x + at, length - at), length - at)


@jit
def pad(a: PadArgs, task: int, scratch: Floats) -> None:
    height, width = a.top + a.height + a.bottom, a.before + a.length + a.after
    first, end = task_range(a.images * height, task, a.tasks)
    for row in range(first, end):
        y, (image, line) = a.y + row * width, divmod(row, height)
        length = a.length if 0 <= line - a.top < a.height else 0
        fill_zeros(y, a.before)
        copy(a.x + (image * a.height + line - a.top) * a.length, y + a.before, length)
        fill_zeros(y + (a.before + length), width - a.before - length)


@jit
def split_phases(a: PhasesArgs, task: int, scratch: Floats) -> None:
    """Space-to-depth: copy each 2x2 block of the padded x into the channels of one pixel of y."""
    w = a.window
    pair, length = 2 * w.channels, w.in_width * w.channels
    first, end = task_range(w.images * w.out_height, task, a.tasks)
    for number in range(2 * first, 2 * end):
        image, line = divmod(number, 2 * w.out_height)
        x = a.x + (image * w.in_height + line - w.pad_top) * length
        y = a.y + (number // 2 * w.out_width * 2 + number % 2) * pair
        inside = length if 0 <= line - w.pad_top < w.in_height else 0
        for k in range(pair):
            for column in range(w.out_width):
                at = column * pair + k - w.pad_left * w.channels
                y[2 * column * pair + k] = x[at] if 0 <= at < inside else float32(0)


@jit
def cast(a: CastArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(ceil_div(a.size, LANES), task, a.tasks)
    for at in range(first * LANES, end * LANES, LANES):
        if a.to_float32:
            store(a.y + at, load_activations(activation_at(a.x, at), a.size - at), a.size - at)
        else:
            store_activations(activation_at(a.y, at), load(a.x + at, a.size - at), a.size - at)


@jit
def affine(a: AffineArgs, task: int, scratch: Floats) -> None:
    with_activation(a.activation, _affine, a, task)


@jit
def _affine(activate: Function, a: AffineArgs, task: int) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    run, place = divmod(first, a.run_pixels)
    for pixel in range(first, end):
        own = run * a.channels
        run, place = (run, place + 1) if place + 1 < a.run_pixels else (run + 1, 0)
        for c in range(0, a.channels, LANES):
            at, left = pixel * a.channels + c, a.channels - c
            scale = load(a.scale + (own + c), left) if present(a.scale) else splat(1)
            bias = load(a.bias + (own + c), left) if present(a.bias) else splat(0)
            y = fma(load_activations(activation_at(a.x, at), left), scale, bias)
            if present(a.residual):
                y = y + load_activations(activation_at(a.residual, at), left)
            store_activations(activation_at(a.y, at), activate(y), left)
