"""LayerNorm over each pixel's channels, and its gradients."""

from resrun.kernels import layouts
from resrun.kernels.arguments import LayerNormArgs
from resrun.kernels.elementwise import fill_zeros
from resrun.kernels.indexing import task_range
from resrun.kernels.intrinsics.bfloat16 import activation_at, load_activations, store_activations
from resrun.kernels.intrinsics.primitive import carve, jit
from resrun.kernels.intrinsics.simd import LANES, add_lanes, first_of, fma, load, splat, square_root, store
from resrun.kernels.layouts import NORMALISED_PIXELS
from resrun.kernels.pointer import Floats
from resrun.kernels.reduce import flush_sums
from resrun.kernels.training_arguments import LayerNormGradArgs


@jit
def _statistics(x: Floats, pixels: int, channels: int, eps: float, means: Floats, inverses: Floats) -> None:
    """Find each pixel's mean and inverse deviation. The variance is taken about the mean, to avoid cancellation."""
    for pixel in range(pixels):
        total = splat(0)
        for c in range(0, channels, LANES):
            total = total + load_activations(activation_at(x, pixel * channels + c), channels - c)
        means[pixel] = add_lanes(total) / channels
    for pixel in range(pixels):
        total, mean = splat(0), splat(means[pixel])
        for c in range(0, channels, LANES):
            centred = load_activations(activation_at(x, pixel * channels + c), channels - c) - mean
            total = fma(first_of(centred, channels - c), centred, total)
        inverses[pixel] = add_lanes(total)
    for at in range(0, pixels, LANES):
        variances = fma(load(inverses + at, pixels - at), splat(1 / channels), splat(eps))
        store(inverses + at, splat(1) / square_root(variances), pixels - at)


@jit
def layer_norm(a: LayerNormArgs, task: int, scratch: Floats) -> None:
    first, end = task_range(a.pixels, task, a.tasks)
    means, inverses, _, _ = carve(scratch, layouts.layer_norm(0))
    for start in range(first, end, NORMALISED_PIXELS):
        pixels = min(NORMALISED_PIXELS, end - start)
        _statistics(activation_at(a.x, start * a.channels), pixels, a.channels, a.eps, means, inverses)
        for pixel in range(pixels):
            mean, inverse = splat(means[pixel]), splat(inverses[pixel])
            for c in range(0, a.channels, LANES):
                at, left = (start + pixel) * a.channels + c, a.channels - c
                normalised = (load_activations(activation_at(a.x, at), left) - mean) * inverse
                y = fma(normalised, load(a.weight + c, left), load(a.bias + c, left))
                store_activations(activation_at(a.y, at), y, left)


@jit
def layer_norm_grad(a: LayerNormGradArgs, task: int, scratch: Floats) -> None:
    """With g = dy * weight and n the normalised x: dx = (g - mean(g) - n * mean(g * n)) / deviation."""
    first, end = task_range(a.pixels, task, a.tasks)
    means, inverses, totals, dots = carve(scratch, layouts.layer_norm(a.channels))
    partials = a.partials + 2 * task * a.channels
    fill_zeros(partials, 2 * a.channels)
    fill_zeros(totals, 2 * a.channels)
    for start in range(first, end, NORMALISED_PIXELS):
        pixels = min(NORMALISED_PIXELS, end - start)
        _statistics(activation_at(a.x, start * a.channels), pixels, a.channels, a.eps, means, inverses)
        for pixel in range(pixels):
            mean, inverse, total, dot = splat(means[pixel]), splat(inverses[pixel]), splat(0), splat(0)
            for c in range(0, a.channels, LANES):
                at, left = (start + pixel) * a.channels + c, a.channels - c
                dy, normalised = (
                    load(a.dy + at, left),
                    (load_activations(activation_at(a.x, at), left) - mean) * inverse,
                )
                store(totals + c, load(totals + c, left) + dy, left)
                store(dots + c, fma(dy, normalised, load(dots + c, left)), left)
                g = dy * load(a.weight + c, left)
                total, dot = total + g, fma(g, normalised, dot)
            shift, slope = splat(-add_lanes(total) / a.channels), splat(-add_lanes(dot) / a.channels) * inverse
            for c in range(0, a.channels, LANES):
                at, left = (start + pixel) * a.channels + c, a.channels - c
                rest = fma(load_activations(activation_at(a.x, at), left) - mean, slope, shift)
                store(a.dx + at, fma(load(a.dy + at, left), load(a.weight + c, left), rest) * inverse, left)
        flush_sums(partials, totals, 2 * a.channels)
