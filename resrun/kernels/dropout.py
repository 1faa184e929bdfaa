"""Dropout by hashing, so that recomputation and the backward pass drop the same elements without a stored mask."""

from resrun.kernels.indexing import task_range
from resrun.kernels.intrinsics.primitive import float32, jit
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import MIXERS, DropoutArgs

LOW_BITS = (1 << 32) - 1


@jit
def _hash32(bits: int) -> int:
    bits = (bits ^ bits >> 16) * MIXERS[0] & LOW_BITS
    bits = (bits ^ bits >> 16) * MIXERS[1] & LOW_BITS
    return bits ^ bits >> 16


@jit
def dropout(a: DropoutArgs, task: int, scratch: Floats) -> None:
    image, split = divmod(task, a.splits)
    first, end = task_range(a.size, split, a.splits)
    x, y, seed = a.x + image * a.size, a.y + image * a.size, _hash32(int(a.keys[image]) ^ a.salt)
    for at in range(first, end):
        y[at] = x[at] * float32(a.gain if _hash32(_hash32(at & LOW_BITS) ^ seed) >= a.threshold else 0)
