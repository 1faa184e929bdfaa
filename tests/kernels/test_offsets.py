"""Offsets past 2^31 elements. The image takes 9 GB of addresses, but only the rows that are touched take memory."""

import mmap

import numpy as np
import pytest

from resrun.engine.lowering import Target, lower
from resrun.engine.program import Program, allocate
from resrun.engine.reference import compute
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import AvgPool, Conv, MaxPool, Window
from resrun.graph.tensor_ops import Slice
from resrun.graph.training_ops import InputGrad, WeightGrad
from resrun.kernels.library import load_library
from tests.graphs import HELPERS, assert_close, seeded

STEP = 2000
HUGE, SMALL = (1, 64, 18 * STEP + 1, 950), (1, 64, 19, 950)
WEIGHT, DY = (5, 64, 1, 3), (1, 5, 19, 948)

# Each op on every STEP-th row, with the role that the image has, and the shapes of its other inputs.
CASES = {
    "conv": lambda w, x: (Conv(w), "x", {"weight": WEIGHT}),
    "max_pool": lambda w, x: (MaxPool(w), "x", {}),
    "avg_pool": lambda w, x: (AvgPool(w), "x", {}),
    "slice": lambda w, x: (Slice(2, None, None, w.stride[0]), "x", {}),
    "weight_grad": lambda w, x: (WeightGrad(Conv(w), WEIGHT), "x", {"dy": DY}),
    "input_grad": lambda w, x: (InputGrad(Conv(w), x), "residual", {"dy": DY, "weight": WEIGHT}),
}


def untouched(floats):
    return np.frombuffer(mmap.mmap(-1, 4 * floats, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)), np.float32)


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_reaches_the_last_row(isa, case):
    assert (HUGE[2] - 1) * HUGE[3] * HUGE[1] > 2**31

    def node(step, shape):
        op, role, others = CASES[case](Window((1, 3), (step, 1)), shape)
        return Node("y", op, {name: name for name in (role, *others)}, ("y",)), role, others

    huge, role, others = node(STEP, HUGE)
    values = seeded({role: SMALL, **others})
    plan = lower(Graph((role,), others, (huge,), ("y",)), {role: HUGE}, Target(isa, 2, training=True))
    memory = {buffer: untouched(buffer.count) for step in plan.steps for buffer in step.buffers}
    for buffer in (buffer for buffer in memory if buffer.name in others):
        memory[buffer][:] = values[buffer.name].ravel()
    plan.inputs[role].indexed(memory[plan.inputs[role].buffer])[:, :, ::STEP] = values[role]
    scratch, libraries = (
        [allocate(plan.scratch_bytes) for _ in range(2)],
        [load_library(n, isa) for n in plan.kernel_sets],
    )
    Program(plan.steps, memory.get, scratch, libraries).run(HELPERS)
    y = plan.outputs["y"].indexed(memory[plan.outputs["y"].buffer])
    assert_close(y[:, :, ::STEP] if y.shape == HUGE else y, compute(node(1, SMALL)[0], values)["y"])
