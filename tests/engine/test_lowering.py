from dataclasses import replace

import pytest

from resrun.engine.lowering import Target, kernel_sets, lower
from resrun.graph.graph import Builder
from resrun.graph.ops import Affine, AvgPool, Conv, Window
from resrun.graph.passes.bfloat16 import bfloat16_dtypes
from resrun.kernels.isa import INSTRUCTION_SETS

AVX512 = INSTRUCTION_SETS["avx512"]
AMX = replace(AVX512, bfloat16_dot="amx")
SHAPES = {"x": (1, 128, 16, 16)}


def after_relu(op, *weight):
    net = Builder()
    inputs = {"weight": net.parameter("weight", *weight)} if weight else {}
    return net.finish(net.add("y", op, x=net.add("relu", Affine(activation="relu"), x="x"), **inputs))


def planned(graph, target):
    return lower(graph, SHAPES, target, bfloat16_dtypes(graph, SHAPES, ()) if target.bfloat16 else {})


@pytest.mark.parametrize(
    ("target", "side", "outputs", "kernels"),
    [
        (Target(AVX512), 3, 128, ["Winograd"]),
        (Target(AVX512, winograd=False), 3, 128, ["CountZeros", "SparseConv", "Conv"]),
        (Target(AVX512), 1, 64, ["Conv"]),
        (Target(AVX512, bfloat16=True), 3, 128, ["WinogradBf16"]),
        (Target(AVX512, bfloat16=True), 1, 128, ["CountZerosBf16", "SparseConvBf16", "ConvBf16"]),
        (Target(AMX, bfloat16=True), 3, 128, ["MatrixConvBf16"]),
        (Target(AMX), 3, 128, ["Winograd"]),
    ],
)
def test_each_algorithm_is_chosen_and_its_kernel_sets_are_foreseen(target, side, outputs, kernels):
    graph = after_relu(Conv(Window.square(side, 1, side // 2)), outputs, 128, side, side)
    plan = planned(graph, target)
    assert [step.kernel for step in plan.steps if step.layer == "y" and step.kernel != "CastBf16"] == kernels
    assert set(plan.kernel_sets) <= set(kernel_sets(graph, target))


def test_casts_surround_a_kernel_that_has_no_bfloat16_build():
    plan = planned(after_relu(AvgPool(Window((2, 2)))), Target(AVX512, bfloat16=True))
    steps = [
        ("float32" if s.arguments.to_float32 else "bfloat16") if s.kernel == "CastBf16" else s.kernel
        for s in plan.steps
    ]
    assert steps == ["bfloat16", "AffineBf16", "float32", "AvgPool", "bfloat16", "float32"]
