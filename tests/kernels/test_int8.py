import platform
import re
from dataclasses import replace

import numpy as np
import pytest

from resrun.engine.lowering import Target, lower
from resrun.engine.lowering.int8 import winograd_safe_weights
from resrun.engine.reference import compute
from resrun.engine.verify import layer_error
from resrun.errors import ShapeError
from resrun.graph.graph import Builder
from resrun.graph.int8_ops import (
    MOST_FILTER_SIZE,
    MOST_RUN_SUM,
    MOST_WIDE_FILTER_SIZE,
    QUAD,
    RESULTS,
    RUN,
    Int8Conv,
    Int8GeluConv,
    Quantize,
    Requantize,
    Unfold,
    run_sums,
)
from resrun.graph.ops import MaxPool, Window
from resrun.kernels.int8_arguments import RUN_QUADS
from resrun.kernels.isa import INSTRUCTION_SETS, dot_products
from tests.graphs import run_guarded, seeded, single
from tests.kernels.foreign import compiled, emulate
from tests.shapes import MATRIX_LAYERS, random_pool

PATHS = {f"{name}-{dot}": replace(isa, dot=dot) for name, isa in INSTRUCTION_SETS.items() for dot in dot_products(name)}
PATHS |= {f"avx512-{dot}": replace(INSTRUCTION_SETS["avx512"], dot=dot) for dot in ("vnni", "amx")}


@pytest.fixture(params=PATHS)
def isa(request):
    """Every record, with every way of multiplying that this CPU has for it. VNNI and AMX are emulated if missing."""
    isa, ways = PATHS[request.param], dot_products("avx512")
    if isa.name == "avx512" and isa.for_int8.dot not in ways:
        emulate(["int8", "int8-winograd"], isa)
    if isa.dot == "amx" and "amx" not in ways:
        emulate(["int8-amx"], isa)
    return isa


def run_layer(isa, op, x, weight, residual=None, threads=1, ending=None, kernel=None):
    """Returns the last node, every value that it reads, and its result."""
    b, outputs = Builder(("x", "r") if residual else ("x",)), len(weight)
    inputs = {"x": b.add("codes", Quantize(), x="x", scale=b.parameter("x scale", x.shape[1]))}
    inputs |= {"weight": b.parameter("weight", *weight.shape)}
    inputs |= {role: b.parameter(role, outputs) for role in ("scale", "bias", *["residual_scale"] * bool(residual))}
    if isinstance(op, Int8GeluConv) and op.result == "codes":
        inputs |= {role: b.parameter(role, outputs) for role in ("output_scale", "output_bias")}
    if residual == "codes":
        inputs["residual"] = b.add("r codes", Quantize(), x="r", scale=b.parameter("r scale", outputs))
    elif residual:
        inputs["residual"] = "r"
    graph = b.finish(b.add("y", op, **inputs))
    values = seeded(graph.parameters) | {"weight": weight, "x scale": np.ones(x.shape[1], np.float32)} | (ending or {})
    given = {"x": x.astype(np.float32)}
    if residual:
        given["r"] = 100 * seeded({"r": op.shapes(x.shape, weight.shape, (outputs,), (outputs,))[0]})["r"]
    winograd_safe = winograd_safe_weights(graph, values)
    last = lower(
        graph, {name: x.shape for name, x in given.items()}, Target(isa, threads, winograd_safe=winograd_safe)
    ).steps[-1]
    assert kernel in (None, last.kernel)
    y = run_guarded(graph, given, values, isa, threads, winograd_safe=winograd_safe)["y"]
    values |= given
    for node in graph.nodes[:-1]:
        values |= run_guarded(graph.with_outputs([node.output]), given, values, isa)
        assert layer_error(node, values, values[node.output]) < 1e-6
    return graph.nodes[-1], values, y


def test_kernels_settle_after_the_run_that_the_format_bounds():
    assert RUN_QUADS * QUAD == RUN
    assert 255 * MOST_RUN_SUM < 2**15
    assert 255 * MOST_RUN_SUM * 2 * (MOST_FILTER_SIZE // RUN) < 2**31


@pytest.mark.parametrize("seed", range(40))
def test_seeded_layers_match_the_reference(isa, seed):
    rng = np.random.default_rng(seed)
    groups = int(rng.choice([1, 1, 2, 3, 8]))
    inputs = int(rng.choice([4, 12, 32, 44, 100] if groups == 1 else [4, 8, 16, 32, 64]))
    outputs = groups * int(rng.choice([4, 8, 12, 16, 68]))
    kernel, stride, dilation = (tuple(rng.integers(1, most, 2).tolist()) for most in (4, 3, 3))
    window = Window(kernel, stride, tuple(rng.integers(0, 3, 4).tolist()), dilation)
    x = rng.uniform(-50, 300, (rng.integers(1, 4), groups * inputs, *rng.integers(5, 10, 2)))
    weight = rng.integers(-8, 9, (outputs, inputs, *kernel), np.int8)
    ending = {"scale": rng.uniform(-0.03, 0.03, outputs).astype(np.float32)}
    op, residual = Int8Conv(window, groups, RESULTS[seed % 3]), (None, "codes", "floats")[seed // 3 % 3]
    assert layer_error(*run_layer(isa, op, x, weight, residual, 1 + seed % 2 * 2, ending)) < 1e-6


@pytest.mark.parametrize("isa", ["avx512-amx"], indirect=True)
@pytest.mark.parametrize(("op", "x", "weight", "on_matrices"), MATRIX_LAYERS)
def test_amx_with_many_blocks_bands_and_tasks(isa, op, x, weight, on_matrices):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, x), rng.integers(-128, 128, weight, np.int8)
    op, kernel = Int8Conv(op.window, op.groups, "codes", wide=True), "Int8MatrixConv" if on_matrices else "Int8Conv"
    ending = {"scale": np.full(len(weight), 0.01 / weight[0].size ** 0.5, np.float32)}
    assert layer_error(*run_layer(isa, op, x, weight, "codes", 3, ending, kernel)) < 1e-6


@pytest.mark.parametrize("result", ["floats", "codes"])
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(96, 384, 1), (20, 76, 1), (12, 4, 2), (32, 64, 3)])
def test_gelu_in_the_epilogue(isa, inputs, outputs, size, result):
    """The last shape takes Winograd's algorithm, where the path has it."""
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (2, inputs, 14, 13)), rng.integers(-8, 9, (outputs, inputs, size, size), np.int8)
    ending = {
        "scale": np.full(outputs, 0.003 / weight[0].size ** 0.5, np.float32),
        "output_scale": rng.uniform(20, 200, outputs).astype(np.float32),
        "output_bias": rng.integers(0, 40, outputs).astype(np.float32),
    }
    op = Int8GeluConv(Window.square(size), result=result)
    assert layer_error(*run_layer(isa, op, x, weight, threads=2, ending=ending)) < 1e-6


def at_the_bound(rng, shape, sign):
    """Every 16-bit sum holds all that it may of one sign: in one weight, in a pair, or spread over the run."""
    outputs, inputs, *kernel = shape
    terms = min(inputs, RUN) // 2
    sums = np.zeros((outputs, *kernel, inputs // (2 * terms), 2, terms), np.int64)
    for place in np.ndindex(sums.shape[:-1]):
        count = rng.choice([2, terms])
        shares = rng.choice([1, 64, 127, MOST_RUN_SUM if sign < 0 else 127])
        values = [shares, MOST_RUN_SUM - shares] if count == 2 else [MOST_RUN_SUM // terms] * terms
        sums[place] = np.roll(np.pad(values, (0, terms - count)), rng.integers(terms))
    quads = sums.reshape(*sums.shape[:-1], -1, 2).swapaxes(-2, -3)
    return np.ascontiguousarray(sign * np.moveaxis(quads.reshape(outputs, *kernel, inputs), -1, 1), np.int8)


def exact_sums(isa, op, x, weight, kernel=None):
    ending = {"scale": np.ones(len(weight), np.float32), "bias": np.zeros(len(weight), np.float32)}
    node, values, y = run_layer(isa, op, x, weight, ending=ending, kernel=kernel)
    np.testing.assert_array_equal(y, compute(node, values)["y"].astype(np.float32))
    return y


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(1, 128, 20), (1, 16, 8), (8, 4, 32), (4, 16, 16), (3, 64, 12)]
)
def test_the_largest_codes_and_weights_do_not_saturate(isa, groups, inputs, outputs, sign):
    weight = at_the_bound(np.random.default_rng(0), (outputs, inputs, 3, 3), sign)
    assert (run_sums(weight) == MOST_RUN_SUM).all()
    y = exact_sums(isa, Int8Conv(Window.square(3, padding=1), groups), np.full((1, groups * inputs, 3, 4), 255), weight)
    assert (y[0, :, 1, 1] == sign * 255 * MOST_RUN_SUM * 9 * 2 * max(1, inputs // RUN)).all()


def test_both_signs_at_the_bound_in_one_sum(isa):
    weight = np.zeros((4, 64, 1, 1), np.int8)
    weight[:, 0::32], weight[:, 1::32], weight[:, 4::32], weight[:, 2::32], weight[:, 3::32] = 127, -128, 1, 64, 64
    x = 255 * np.random.default_rng(0).integers(0, 2, (1, 64, 16, 16))
    x[0, :, 0, 0], x[0, :, 0, 1] = 255 * (weight[0].ravel() > 0), 255 * (weight[0].ravel() < 0)
    assert exact_sums(isa, Int8Conv(Window.square(1)), x, weight).max() == 4 * 255 * MOST_RUN_SUM


def test_the_largest_filter_fits_in_32_bits(isa):
    weight = np.full((4, MOST_FILTER_SIZE // 1024, 32, 32), 2 * MOST_RUN_SUM // RUN, np.int8)
    weight[2:] *= -1
    y = exact_sums(isa, Int8Conv(Window.square(32)), np.full((1, *weight.shape[1:]), 255), weight)
    assert y.max() == -y.min() > 0.99 * 2**31


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(1, 132, 20), (1, 4, 8), (8, 4, 32), (4, 16, 16), (3, 64, 12)]
)
def test_wide_weights_are_exact_at_the_extremes(isa, groups, inputs, outputs):
    rng = np.random.default_rng(0)
    weight = rng.choice(np.int8([-128, -127, -1, 1, 127]), (outputs, inputs, 3, 3))
    weight[0], weight[1] = -128, 127
    x = rng.choice([0, 1, 128, 255], (2, groups * inputs, 3, 4))
    x[0] = 255
    y = exact_sums(isa, Int8Conv(Window.square(3, padding=1), groups, wide=True), x, weight)
    assert y.min() == -128 * 255 * 9 * inputs


@pytest.mark.parametrize("isa", [name for name, isa in PATHS.items() if isa.dot != "amx"], indirect=True)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("inputs", "size"), [(32, 1), (100, 1), (640, 1), (68, 3)])
def test_wide_weights_are_exact_on_both_sides_of_what_16_bits_hold(isa, inputs, size, sign):
    """Codes in proportion to the weights reach the bound. Each run has weights of its own size."""
    rng = np.random.default_rng(0)
    levels = rng.integers(9, 128, (-(-inputs // RUN), size, size)).repeat(RUN, 0)[:inputs]
    weight = rng.integers(-8, 9, (20, inputs, size, size), np.int8)
    weight[3], weight[18] = sign * levels, sign * levels * (np.arange(inputs) % 4 > 1)[:, None, None]
    most = (2**15 - 1) // (RUN // 2 * levels)
    x = np.stack([most + more for more in (-1, 0, 1, 2) for _ in range(6)] + [most + more for more in (0, 1) * 6])
    exact_sums(isa, Int8Conv(Window.square(size), wide=True), x, weight, "Int8Conv")


@pytest.mark.parametrize("pair", [0, 2, 28, 30])
def test_one_large_pair_does_not_saturate(isa, pair):
    weight, x = np.zeros((4, RUN, 1, 1), np.int8), np.zeros((12, RUN, 1, 1))
    weight[1, pair : pair + 2], x[:6, pair : pair + 2], x[11, pair : pair + 2] = 127, 129, 130
    assert exact_sums(isa, Int8Conv(Window.square(1), wide=True), x, weight).max() == 2 * 127 * 130


def test_the_largest_wide_filter_fits_in_32_bits(isa):
    weight = np.full((4, MOST_WIDE_FILTER_SIZE // 1024, 32, 32), -128, np.int8)
    op = Int8Conv(Window.square(32), wide=True)
    assert exact_sums(isa, op, np.full((1, *weight.shape[1:]), 255), weight).min() < -0.99 * 2**31
    with pytest.raises(ShapeError, match="filters of this shape"):
        op.shapes((1, 96, 32, 32), (4, 96, 32, 32), (4,), (4,))


@pytest.mark.parametrize("result", ["floats", "codes"])
@pytest.mark.parametrize(("x", "residual"), [("x", None), ("codes", "x"), ("x", "codes"), ("codes", "codes")])
def test_recoding_matches_the_reference(isa, x, residual, result):
    b = Builder()
    b.add("codes", Quantize(), x="x", scale=b.parameter("x scale", 76))
    inputs = {role: b.parameter(role, 76) for role in ("scale", "bias", *["residual_scale"] * bool(residual))}
    graph = b.finish(b.add("y", Requantize(result), x=x, **inputs, **({"residual": residual} if residual else {})))
    values, given = seeded(graph.parameters), {"x": 200 * seeded({"x": (2, 76, 3, 5)})["x"]}
    y = run_guarded(graph, given, values, isa)["y"]
    values |= given | run_guarded(graph.with_outputs(["codes"]), given, values, isa)
    assert layer_error(graph.nodes[-1], values, y) < 1e-6


@pytest.mark.parametrize("seed", range(12))
def test_unfolding_matches_the_reference(isa, seed):
    rng = np.random.default_rng(seed)
    channels, width, stride = (int(rng.integers(*ends)) for ends in ((1, 5), (4, 12), (1, 4)))
    graph = single(Unfold(Window((1, width), (1, stride), tuple(rng.integers(0, 4, 4).tolist()))), scale=(channels,))
    given = seeded({"x": (2, channels, int(rng.integers(1, 6)), int(rng.integers(12, 90)))}, seed)
    values = {"scale": rng.uniform(20, 90, channels).astype(np.float32)}
    y = run_guarded(graph, given, values, isa, threads=1 + seed % 2)["y"]
    assert layer_error(graph.nodes[0], given | values, y) < 1e-6


@pytest.mark.parametrize("seed", range(1, 16, 2))
def test_a_max_pool_takes_codes(isa, seed):
    (op, shape), b = random_pool(seed), Builder()
    assert isinstance(op, MaxPool)
    x = np.random.default_rng(seed).integers(0, 256, (shape[0], QUAD * shape[1], *shape[2:])).astype(np.float32)
    graph = b.finish(b.add("y", op, x=b.add("codes", Quantize(), x="x", scale=b.parameter("scale", x.shape[1]))))
    y = run_guarded(graph, {"x": x}, {"scale": np.ones(x.shape[1], np.float32)}, isa, threads=2)["y"]
    np.testing.assert_array_equal(y, compute(graph.nodes[1], {"codes": x})["y"].clip(0))


def test_codes_round_to_even_and_clip(isa):
    b = Builder()
    graph = b.finish(b.add("y", Quantize(), x="x", scale=b.parameter("scale", 12)))
    x = np.float32([-np.inf, -1e30, -0.6, 0.5, 1.5, 2.5, 254.5, 255.5, 256, 70000, 1e30, np.inf]).reshape(1, 12, 1, 1)
    y = run_guarded(graph, {"x": x}, {"scale": np.ones(12, np.float32)}, isa)["y"]
    assert y.ravel().tolist() == [0, 0, 0, 0, 2, 2, 254, 255, 255, 255, 255, 255]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 CPUs")
@pytest.mark.parametrize(
    ("record", "dot", "cpu", "instruction"),
    [
        ("avx512", "vnni", "cascadelake", r"\tvpdpbusd.*zmm"),
        ("avx512", "pairs", "skylake-avx512", r"\tvpmaddubsw.*zmm"),
        ("avx2", "vnni", "alderlake", r"{vex}\s+vpdpbusd.*ymm"),
    ],
)
@pytest.mark.slow
def test_other_cpus_get_their_instruction(record, dot, cpu, instruction):
    isa = replace(INSTRUCTION_SETS[record], dot=dot)
    found = re.findall(instruction, compiled("int8", isa, cpu).decode())
    assert len(found) >= RUN_QUADS * isa.tile_rows * isa.tile_vectors


SHORTS = [name for name, isa in PATHS.items() if isa.has_fast_int16]


@pytest.mark.parametrize("isa", SHORTS, indirect=True)
@pytest.mark.parametrize("seed", range(9))
def test_winograd_with_any_size_padding_and_ending(isa, seed, monkeypatch):
    monkeypatch.setattr("resrun.engine.lowering.int8.SHARED_WINOGRAD_PIXELS", 0)  # so that threads share small maps
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.choice([32, 96, 128]), rng.choice([64, 128])
    op = Int8Conv(Window((3, 3), padding=tuple(rng.integers(0, 3, 4).tolist())), 1, RESULTS[seed % 3])
    x = rng.uniform(-50, 300, (rng.integers(1, 4), inputs, *rng.integers(11, 18, 2)))
    weight = rng.integers(-8, 9, (outputs, inputs, 3, 3), np.int8)
    ending = {"scale": rng.uniform(-0.003, 0.003, outputs).astype(np.float32)}
    residual = (None, "codes", "floats")[seed // 3]
    assert layer_error(*run_layer(isa, op, x, weight, residual, 1 + seed % 4, ending, "Int8Winograd")) < 1e-6


@pytest.mark.parametrize("isa", SHORTS, indirect=True)
@pytest.mark.parametrize(("inputs", "kernel"), [(96, "Int8Winograd"), (128, "Int8Conv")])
def test_winograd_is_exact_on_the_largest_values_that_it_takes(isa, inputs, kernel):
    rng = np.random.default_rng(0)
    x = 255 * rng.integers(0, 2, (1, 1, 24, 24)).repeat(inputs, 1)
    x[..., :6, :6], x[..., 7:13, 7:13] = 255, 255 * (np.outer(*[[0, 1, 1, -1, -1, 0]] * 2) > 0)  # the largest transform
    weight = rng.choice(np.array([-128, 127], np.int8), (64, 1, 3, 3)).repeat(inputs, 1)
    weight[0], weight[1] = -128, 127
    y = exact_sums(isa, Int8Conv(Window.square(3, 1, 1), wide=True), x, weight, kernel)
    assert y.min() == -128 * 255 * 9 * inputs


@pytest.mark.parametrize("isa", [name for name in SHORTS if PATHS[name].dot == "pairs"], indirect=True)
@pytest.mark.parametrize(("level", "kernel"), [(57, "Int8Winograd"), (58, "Int8Conv")])
def test_winograd_takes_many_wide_weights_while_their_values_allow(isa, level, kernel):
    weight = np.full((64, 256, 3, 3), 3, np.int8)
    weight[0], weight[1] = -level, level
    y = exact_sums(isa, Int8Conv(Window.square(3, 1, 1), wide=True), np.full((1, 256, 12, 12), 255), weight, kernel)
    assert y.max() == level * 255 * 9 * 256
