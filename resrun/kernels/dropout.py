"""Dropout by a hash, so that recomputing and the backward pass find the same values with no mask kept."""

from resrun.kernels.indexing import share
from resrun.kernels.intrinsics.primitive import float32, jit
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import MIXERS, DropoutArgs

LOW_BITS = (1 << 32) - 1


@jit
def _mixed(bits: int) -> int:
    bits = (bits ^ bits >> 16) * MIXERS[0] & LOW_BITS
    bits = (bits ^ bits >> 16) * MIXERS[1] & LOW_BITS
    return bits ^ bits >> 16


@jit
def dropout(a: DropoutArgs, task: int, scratch: Floats) -> None:
    image, part = divmod(task, a.parts)
    first, end = share(a.size, part, a.parts)
    x, y, seed = a.x + image * a.size, a.y + image * a.size, _mixed(int(a.keys[image]) ^ a.salt)
    for at in range(first, end):
        y[at] = x[at] * float32(a.gain if _mixed(_mixed(at & LOW_BITS) ^ seed) >= a.threshold else 0)
