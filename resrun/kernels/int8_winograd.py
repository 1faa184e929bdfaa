"""Winograd's F(4x4, 3x3) on uint8 activations, in int16. It gives exactly the sums of `int8_conv`.

The filter transform is scaled by 24 on each axis, which makes it integral. The int32 sums may wrap, since only the
final result must fit: the odd factor of the scale, 9, is removed by multiplying by its inverse modulo 2 ** 32.
"""

from resrun.kernels import layouts
from resrun.kernels.int8 import int8_epilogue
from resrun.kernels.int8_arguments import Int8WinogradArgs, Int8WinogradPackArgs
from resrun.kernels.intrinsics.bfloat16 import plus, plus_sums, shift_sums
from resrun.kernels.intrinsics.primitive import carve, jit
from resrun.kernels.intrinsics.row_ops import signed_byte, store_integer
from resrun.kernels.intrinsics.simd import LANES, Vector, load, splat
from resrun.kernels.intrinsics.tile_ops import PANEL
from resrun.kernels.pointer import Floats
from resrun.kernels.winograd import Four, Six, corner, load_six, multiply_patches, store_four, store_six

NINTH = pow(9, -1, 1 << 32)


@jit
def _filter_1d(source: Floats, stride: int) -> Six:
    """The 1-D filter transform. The last point would overflow int16, so `_output_1d` applies its last factor of 4."""
    g0, g1, g2, zero = load(source, LANES), load(source + stride, LANES), load(source + 2 * stride, LANES), splat(0)
    inner, outer, first, last = plus(zero, -4, plus(g0, 1, g2)), plus(g0, 4, g2), plus(zero, 6, g0), plus(zero, 6, g2)
    return first, plus(inner, -4, g1), plus(inner, 4, g1), plus(outer, 2, g1), plus(outer, -2, g1), last


@jit
def pack_int8_winograd(a: Int8WinogradPackArgs, panel: int, scratch: Floats) -> None:
    (taps, halfway), point_size = carve(scratch, layouts.pack_int8_winograd(PANEL, LANES)), a.pairs * a.outputs
    for pair in range(a.pairs):
        for column in range(PANEL):
            at = ((panel * PANEL + column) * a.pairs + pair) * 18
            for tap in range(9):
                low, high = signed_byte(a.weight, at + tap), signed_byte(a.weight, at + 9 + tap)
                store_integer(taps + (tap * PANEL + column), low & 0xFFFF | high << 16)
        for lane in range(0, PANEL, LANES):
            target = a.packed + ((panel * a.pairs + pair) * PANEL + lane)
            for j in range(3):
                store_six(halfway + j * LANES, 3 * LANES, _filter_1d(taps + (j * PANEL + lane), 3 * PANEL))
            for i in range(6):
                store_six(target + 6 * i * point_size, point_size, _filter_1d(halfway + 3 * i * LANES, LANES))


@jit
def _output_1d(m: Six) -> Four:
    inner, inner_odd = plus_sums(m[1], 1, m[2]), plus_sums(m[1], -1, m[2])
    outer, outer_odd = plus_sums(m[3], 1, m[4]), plus_sums(m[3], -1, m[4])
    first, last = plus_sums(plus_sums(m[0], 1, inner), 1, outer), plus_sums(plus_sums(inner_odd, 8, outer_odd), 4, m[5])
    return first, plus_sums(inner_odd, 2, outer_odd), plus_sums(inner, 4, outer), last


@jit
def _unscaled(total: Vector) -> Vector:
    """Divide by 24 ** 2 = 9 * 64, the scale of the filter transform."""
    return shift_sums(plus_sums(splat(0), NINTH, total), 6)


@jit
def int8_winograd(a: Int8WinogradArgs, task: int, scratch: Floats) -> None:
    """One task: multiply the transformed patches, transform the sums back to pixels, and apply the epilogue."""
    (first_patch, end_patch), (first, end), sums, point_size = multiply_patches(a.products, task, scratch)
    w, outputs = a.products.window, a.products.grouping.group_outputs
    work, totals = carve(scratch, (24 * PANEL, 4 * PANEL))  # overwrites the transformed inputs, which are now unused
    for patch in range(first_patch, end_patch):
        image, top, left = corner(w, patch)
        for column in range(first, end, PANEL):
            own = sums + ((patch - first_patch) * (end - first) + column - first)
            for lane in range(0, PANEL, LANES):
                for j in range(6):
                    points = load_six(own + (j * point_size + lane), 6 * point_size)
                    store_four(work + (j * PANEL + lane), 6 * PANEL, _output_1d(points))
            for i in range(min(4, w.out_height - top)):
                for lane in range(0, PANEL, LANES):
                    y0, y1, y2, y3 = _output_1d(load_six(work + (6 * i * PANEL + lane), PANEL))
                    store_four(totals + lane, PANEL, (_unscaled(y0), _unscaled(y1), _unscaled(y2), _unscaled(y3)))
                at = ((image * w.out_height + top + i) * w.out_width + left) * outputs + column
                int8_epilogue(a.epilogue, totals, at, min(4, w.out_width - left), column, PANEL)
