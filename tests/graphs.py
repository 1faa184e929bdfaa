"""Small graphs with seeded values, and running them with a guard zone around every buffer."""

import numpy as np

from resrun.engine.backend import Schedule
from resrun.engine.lowering import Target, lower
from resrun.engine.plan import Storage
from resrun.engine.program import Program
from resrun.engine.reference import Interpreter, compute
from resrun.engine.verify import relative_error
from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.ops import BatchNorm, Conv
from resrun.graph.passes.bfloat16 import BFLOAT16
from resrun.graph.passes.fusion import for_inference
from resrun.kernels.library import load_library
from resrun.system.pool import Lane

GUARD = 256
HELPERS = Lane(64)


def seeded(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: (rng.uniform(0.5, 2, shape) if "variance" in name else rng.standard_normal(shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def add_conv(b, name, x, inputs, outputs, window, groups=1, bias=False):
    operands = {"weight": b.parameter(f"{name}.weight", outputs, inputs // groups, *window.kernel)}
    if bias:
        operands["bias"] = b.parameter(f"{name}.bias", outputs)
    return b.add(name, Conv(window, groups), x=x, **operands)


def add_batch_norm(b, name, x, channels):
    roles = "weight", "bias", "mean", "variance"
    return b.add(name, BatchNorm(), x=x, **{role: b.parameter(f"{name}.{role}", channels) for role in roles})


def single(op, **parameters):
    b = Builder()
    return b.finish(b.add("y", op, x="x", **{role: b.parameter(role, *shape) for role, shape in parameters.items()}))


class Guarded:
    """Buffers full of NaN, between zones of NaN: a stray read spoils the result, and a stray write is seen."""

    def __init__(self):
        self._blocks = {}

    def get(self, key, floats):
        if key not in self._blocks:
            self._blocks[key] = np.full(floats + 2 * GUARD, np.nan, np.float32)
        return self._blocks[key][GUARD:-GUARD]

    def check(self):
        for key, block in self._blocks.items():
            assert np.isnan(block[:GUARD]).all(), f"written before {key}"
            assert np.isnan(block[-GUARD:]).all(), f"written after {key}"


def run_guarded(graph, inputs, weights, isa, threads=1, training=False, in_bfloat16=(), **target):
    """The outputs of a graph that is ready to lower, and its parameters afterwards."""
    shapes, dtypes = {name: x.shape for name, x in inputs.items()}, dict.fromkeys(in_bfloat16, BFLOAT16)
    plan = lower(graph, shapes, Target(isa, threads, training=training, **target), dtypes)
    steps, guarded = (*plan.setup, *plan.steps), Guarded()

    def memory(buffer):
        return guarded.get(buffer, -(-buffer.size // 4)).view(buffer.dtype)[: buffer.count]

    def view(tensor):
        return tensor.indexed(memory(tensor.buffer))

    used = {buffer for step in steps for buffer in step.buffers}
    for buffer in used:
        if buffer.storage is Storage.PARAMETER:
            memory(buffer)[:] = weights[buffer.name].ravel()
        elif buffer.name == ":zeros":
            memory(buffer)[:] = 0
    for name, tensor in plan.inputs.items():
        view(tensor)[...] = inputs[name]
    libraries = [load_library(name, isa) for name in plan.kernel_sets]
    for index, step in enumerate(steps):
        scratch = [guarded.get((index, thread), -(-step.scratch_bytes // 4)) for thread in range(threads)]
        only_read = {buffer: memory(buffer).tobytes() for buffer in step.buffers if buffer not in step.written}
        Program([step], memory, scratch, libraries).run(HELPERS)
        assert all(memory(buffer).tobytes() == before for buffer, before in only_read.items()), step
    guarded.check()
    parameters = (buffer for buffer in used if buffer.storage is Storage.PARAMETER)
    after = {b.name: memory(b).reshape(graph.parameters[b.name]) for b in parameters}
    return {name: view(tensor) for name, tensor in plan.outputs.items()} | after


def assert_close(got, expected, tolerance=1e-5, label=""):
    assert got.shape == expected.shape, label
    assert relative_error(got, expected) <= tolerance, label


def assert_matches_reference(graph, isa, threads=1, seed=0, tolerance=1e-5, **shapes):
    inputs, weights = seeded(shapes, seed), seeded(graph.parameters, seed + 1)
    got = run_guarded(for_inference(graph), inputs, weights, isa, threads)
    expected = Interpreter(graph, weights).run(inputs, graph.outputs, Schedule())
    for name, value in zip(graph.outputs, expected, strict=True):
        assert_close(got[name], value, tolerance, label=f"{graph.nodes} on {shapes}")


def assert_op_matches_reference(op, isa, outputs=1, threads=1, tolerance=1e-5, **inputs):
    """One training op. Each input is an array, or a shape to fill with seeded values."""
    values = seeded({role: x for role, x in inputs.items() if isinstance(x, tuple)})
    values |= {role: x for role, x in inputs.items() if not isinstance(x, tuple)}
    weights = {role: values.pop(role) for role in ("weight", "gradient") if role in values}
    node = Node("op", op, {role: role for role in inputs}, tuple(f"out{index}" for index in range(outputs)))
    graph = Graph(tuple(values), {role: x.shape for role, x in weights.items()}, (node,), node.outputs)
    got = run_guarded(graph, values, weights, isa, threads, training=True)
    for name, expected in compute(node, values | weights).items():
        assert_close(got[name], expected, tolerance, f"{name} of {op} on {inputs}")
