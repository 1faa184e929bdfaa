"""Against float64 on operands that ml_dtypes has rounded, so that only the order of the sums differs."""

import platform
import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from resrun.engine.lowering import Target, lower
from resrun.engine.reference import compute
from resrun.graph.graph import Builder, Graph, Node
from resrun.graph.layer_ops import GatedConv
from resrun.graph.ops import Affine, Conv, MaxPool, Window
from resrun.graph.passes.bfloat16 import BFLOAT16
from resrun.graph.training_ops import InputGrad, WeightGrad
from resrun.kernels.isa import INSTRUCTION_SETS, bfloat16_dot_products, current_isa
from resrun.kernels.sets import KERNEL_SETS
from tests.graphs import assert_close, run_guarded, seeded, single
from tests.kernels.foreign import compiled, emulate
from tests.shapes import MATRIX_LAYERS, random_conv

ROUNDING = 2**-8
VECTOR_WAYS = [way for way in bfloat16_dot_products(current_isa().name) if way != "amx"]


@pytest.fixture(params=[*VECTOR_WAYS, "amx"])
def isa(request):
    """This CPU's record, with every way of multiplying that it has. AMX is emulated where it is missing."""
    isa = replace(
        INSTRUCTION_SETS["avx512"] if request.param == "amx" else current_isa().plain, bfloat16_dot=request.param
    )
    if isa.bfloat16_dot not in bfloat16_dot_products(isa.name):
        emulate([name for name in KERNEL_SETS if "bfloat16" in name and "depthwise" not in name], isa)
    return isa


def rounded(values):
    return {name: value.astype(bfloat16).astype(np.float32) for name, value in values.items()}


def assert_rounds(got, exact):
    """To one of the two nearest, since the sum before it may differ in its last bits."""
    np.testing.assert_array_equal(got, rounded({"y": got})["y"])
    assert (np.abs(got - exact) <= ROUNDING * np.abs(exact) + 1e-5 * np.abs(exact).max()).all()


def block(op, x, weight):
    """A ReLU, then a convolution with the whole epilogue."""
    b, (y,) = Builder(("x", "r")), op.shapes(x, weight)
    inputs = {"x": b.add("a", Affine(activation="relu"), x="x"), "residual": b.add("s", Affine(), x="r")}
    inputs |= {"weight": b.parameter("weight", *weight), "bias": b.parameter("bias", weight[0])}
    return b.finish(b.add("y", replace(op, activation="relu"), **inputs)), {"x": x, "r": y}


def run_block(isa, graph, shapes, threads=1, in_bfloat16="asy", **target):
    given, weights = rounded(seeded(shapes)), rounded(seeded(graph.parameters, 1))
    target, dtypes = target | {"bfloat16": True}, dict.fromkeys(in_bfloat16, BFLOAT16)
    exact = compute(graph.nodes[-1], weights | {"a": given["x"].clip(0), "s": given["r"]})["y"]
    kernels = {step.kernel for step in lower(graph, shapes, Target(isa, **target), dtypes).steps}
    return run_guarded(graph, given, weights, isa, threads, in_bfloat16=in_bfloat16, **target)["y"], exact, kernels


def test_values_round_to_the_nearest_or_the_even(isa):
    ties = 1 + np.arange(8) * 2.0**-8
    x = np.float32([*ties, *np.nextafter(np.float32(ties), 0), np.inf, -np.inf, np.nan, 3.4e38, -0.1, 1e-30, 0])
    x = np.append(x, np.uint32([0x7FFFFFFF, 0xFF800001]).view(np.float32)).reshape(1, -1, 1, 1)
    y = run_guarded(single(Affine()), {"x": x}, {}, isa, bfloat16=True, in_bfloat16="y")["y"]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, rounded({"x": x})["x"])


@pytest.mark.parametrize("seed", range(60))
def test_any_convolution(isa, seed):
    y, exact, _ = run_block(isa, *block(*random_conv(seed)), 1 + seed % 3, "asy" if seed % 4 else "as", winograd=False)
    (assert_rounds if seed % 4 else assert_close)(y, exact)


@pytest.mark.parametrize(
    ("op", "x", "weight", "kernel"),
    [
        (Conv(Window.square(7, 2, 3)), (2, 3, 21, 18), (40, 3, 7, 7), "ConvBf16"),
        (Conv(Window.square(3, 2)), (1, 1, 9, 9), (8, 1, 3, 3), "ConvBf16"),
        (Conv(Window.square(3, 1, 1)), (2, 300, 5, 4), (70, 300, 3, 3), "ConvBf16"),
        (Conv(Window.square(3, 1, 1), 8), (1, 32, 6, 5), (32, 4, 3, 3), "ConvBf16"),
        (Conv(Window.square(3, 1, 1)), (2, 64, 13, 14), (64, 64, 3, 3), "WinogradBf16"),
    ],
)
def test_stems_deep_sums_groups_and_winograd(isa, op, x, weight, kernel):
    y, exact, kernels = run_block(isa, *block(op, x, weight), threads=2)
    assert ("MatrixConvBf16" if isa.bfloat16_dot == "amx" else kernel) in kernels
    assert_rounds(y, exact)


@pytest.mark.parametrize("isa", ["amx"], indirect=True)
@pytest.mark.parametrize(("op", "x", "weight", "on_matrices"), MATRIX_LAYERS)
def test_amx_with_many_blocks_bands_and_tasks(isa, op, x, weight, on_matrices):
    y, exact, kernels = run_block(isa, *block(op, x, weight), threads=3)
    assert ("MatrixConvBf16" in kernels) == on_matrices
    assert_rounds(y, exact)
    np.testing.assert_array_equal(y, run_block(isa, *block(op, x, weight), threads=1)[0])
    assert_gradients(isa, op, x, weight, threads=1 + x[0] % 2 * 2)


def test_amx_needs_little_scratch_at_a_large_dilation():
    op, x, weight = Conv(Window((3, 3), padding=(36,) * 4, dilation=(36, 36))), (1, 2048, 129, 129), (256, 2048, 3, 3)
    target = Target(replace(INSTRUCTION_SETS["avx512"], bfloat16_dot="amx"), 16, bfloat16=True)
    plan = lower(single(op, weight=weight), {"x": x}, target)
    assert plan.steps[-1].kernel == "MatrixConvBf16"
    assert plan.scratch_bytes < 3e6


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("width", [258, 272])
def test_large_groups_give_the_same_bits_at_any_batch(isa, width, bf16):
    graph = single(Conv(Window.square(1), 2), weight=(2 * width, width, 1, 1))
    x, weights = seeded({"x": (3, 2 * width, 7, 7)})["x"], seeded(graph.parameters)
    alone, among = (run_guarded(graph, {"x": x[:n]}, weights, isa, training=True, bfloat16=bf16) for n in (1, 3))
    np.testing.assert_array_equal(alone["y"], among["y"][:1])


@pytest.mark.parametrize("in_bfloat16", ["asy", "as"])
def test_a_gate_for_each_image(isa, in_bfloat16):
    b, op = Builder(("x", "r", "gate")), GatedConv(Window.square(1), activation="relu")
    inputs = {"x": b.add("a", Affine(), x="x"), "residual": b.add("s", Affine(), x="r"), "gate": "gate"}
    inputs |= {"weight": b.parameter("weight", 80, 32, 1, 1), "bias": b.parameter("bias", 80)}
    graph = b.finish(b.add("y", op, **inputs))
    given = rounded(seeded({"x": (5, 32, 3, 3), "r": (5, 80, 3, 3), "gate": (5, 80)}))
    weights = rounded(seeded(graph.parameters, 1))
    sums = np.einsum("nihw,oi->nohw", given["x"].astype(float), weights["weight"][..., 0, 0])
    exact = ((sums + weights["bias"][:, None, None]) * given["gate"][..., None, None] + given["r"]).clip(0)
    y = run_guarded(graph, given, weights, isa, bfloat16=True, in_bfloat16=in_bfloat16)["y"]
    (assert_rounds if "y" in in_bfloat16 else assert_close)(y, exact)


@pytest.mark.parametrize("isa", VECTOR_WAYS, indirect=True)
@pytest.mark.parametrize("in_bfloat16", ["asy", "a"])
@pytest.mark.parametrize(("channels", "size"), [(128, 1), (256, 3)])
def test_skipping_pairs_of_zeros_changes_no_bit(isa, channels, size, in_bfloat16):
    layer = block(Conv(Window.square(size, 1, size // 2)), (2, channels, 5, 4), (256, channels, size, size))
    skipped, exact, kernels = run_block(replace(isa, max_density=1), *layer, 2, in_bfloat16)
    assert "SparseConvBf16" in kernels
    np.testing.assert_array_equal(skipped, run_block(replace(isa, max_density=0), *layer, 1, in_bfloat16)[0])
    assert_close(skipped, exact, ROUNDING)


def test_a_max_pool(isa):
    graph, given = single(MaxPool(Window.square(3, 2, 1))), rounded(seeded({"x": (2, 37, 7, 8)}))
    y = run_guarded(graph, given, {}, isa, bfloat16=True, in_bfloat16="y")["y"]
    np.testing.assert_array_equal(y, compute(graph.nodes[0], given)["y"])


@pytest.mark.parametrize("seed", range(30))
def test_any_convolutions_gradients(isa, seed):
    assert_gradients(isa, *random_conv(seed), threads=1 + seed % 3)


@pytest.mark.parametrize(
    ("op", "x", "weight"),
    [
        (Conv(Window.square(7, 2, 3)), (2, 3, 61, 58), (40, 3, 7, 7)),
        (Conv(Window.square(3, 1, 1), 40), (2, 40, 25, 24), (40, 1, 3, 3)),
    ],
)
@pytest.mark.parametrize("isa", ["amx"], indirect=True)
def test_gradients_of_stems_and_depthwise_layers_over_several_chunks(isa, op, x, weight):
    assert_gradients(isa, op, x, weight, threads=2)


def assert_gradients(isa, op, x, weight, threads):
    given, weights = rounded(seeded({"x": x, "dy": op.shapes(x, weight)[0]})), rounded(seeded({"weight": weight}, 1))
    nodes = (
        Node("dx", InputGrad(op, x), {"dy": "dy", "weight": "weight"}, ("dx",)),
        Node("dw", WeightGrad(op, weight), {"x": "x", "dy": "dy"}, ("dw",)),
    )
    graph = Graph(("x", "dy"), {"weight": weight}, nodes, ("dx", "dw"))
    got = run_guarded(graph, given, weights, isa, threads, training=True, bfloat16=True)
    for node in nodes:
        assert_close(got[node.output], compute(node, given | weights)[node.output], label=node)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for another x86 CPU")
@pytest.mark.slow
def test_zen_4_gets_its_instructions():
    text = compiled("bfloat16", replace(INSTRUCTION_SETS["avx512"], bfloat16_dot="vdpbf16ps"), "znver4").decode()
    assert len(re.findall(r"vdpbf16ps.*zmm", text)) > 100
    assert "vcvtneps2bf16" in text
