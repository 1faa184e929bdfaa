"""ConvNeXt's and the mobile networks' layers, as exporters write them, and what only looks like them."""

import math

import numpy as np
import pytest

import resrun
from resrun.graph.layer_ops import Gate, GlobalResponseNorm, LayerNorm, LayerScale
from resrun.graph.ops import Add, Conv, Dense, GlobalAvgPool, Window
from resrun.graph.tensor_ops import Reshape, Transpose, Unary
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved

X = 3 * noise(2, 3, 4, 4)  # its feature maps are (2, 4, 4, 4), so a vector fits any axis
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "root": math.sqrt(2), "eps": 1e-3}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "stem.weight": noise(4, 3, 1, 1),
    "n.weight": noise(4),
    "n.bias": noise(4, seed=1),
    "n.gamma": noise(4, 1, 1),
    "n.beta": noise(4, 1, 1, seed=1),
    "matrix": noise(4, 4),
}
ATTRIBUTES = {
    "ToLast": ("Transpose", {"perm": [0, 2, 3, 1]}),
    "ToFirst": ("Transpose", {"perm": [0, 3, 1, 2]}),
    "HardSigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "KerasSigmoid": ("HardSigmoid", {}),
    "TanhGelu": ("Gelu", {"approximate": "tanh"}),
    "Norm": ("LayerNormalization", {"epsilon": 1e-3}),
    "WholeNorm": ("LayerNormalization", {"axis": 1}),
    "Concat": ("Concat", {"axis": 0}),
    "Halving": ("Conv", {"strides": [2, 2]}),
}
AXES = {"c": [1], "h": [2], "last": [-1], "hw": [2, 3], "middle": [1, 2]}


def nodes_of(text):
    """Lines such as `b = Mul a half`, with semicolons between them."""
    for output, _, op, *inputs in map(str.split, text.split(";")):
        op, attributes = ATTRIBUTES.get(op, (op, {}))
        yield node(op, " ".join(inputs), output, **attributes)


@pytest.fixture
def imported(tmp_path):
    def imported(text):
        """The ops that a classifier has for the layers from `a` to `z`, once its answer is checked."""
        head = "p = GlobalAveragePool z; f = Flatten p; y = MatMul f matrix"
        nodes = list(nodes_of(f"a = Conv x stem.weight; {text}; {head}"))
        file = model_of(nodes, {"x": X.shape}, "y", CONSTANTS | AXES, opset=20)
        model = resrun.load(saved(file, tmp_path / "m.onnx"), mean=0, std=1)
        assert_close(model(X), reference(file, x=X)["y"], 1e-4)
        return [each.op for each in model._session.network.graph.nodes[1:-2]]

    return imported


ERF = "b = Div a root; e = Erf b; g = Add e one"


def normalised(x, axes, weight, bias):
    return (
        f"m = ReduceMean {x} {axes}; d = Sub {x} m; s = Pow d two; v = ReduceMean s {axes}; e = Add v eps; "
        f"r = Sqrt e; q = Div d r; w = Mul q {weight}; n = Add w {bias}"
    )


def response(x, pixels, channels, weight, bias, shortcut=None):
    return (
        f"g = ReduceL2 {x} {pixels}; m = ReduceMean g {channels}; e = Add m eps; q = Div g e; s = Mul {x} q; "
        f"w = Mul {weight} s; b = Add {bias} w; n = Add {shortcut or x} b"
    )


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("z = Gelu a", [Unary("gelu")]),
        (f"{ERF}; m = Mul a g; z = Mul m half", [Unary("gelu")]),
        (f"{ERF}; m = Mul half g; z = Mul a m", [Unary("gelu")]),
        (f"{ERF}; m = Mul a half; z = Mul g m", [Unary("gelu")]),
        ("s = Sigmoid a; z = Mul s a", [Unary("silu")]),
        ("t = ToLast a; s = Sigmoid t; m = Mul t s; z = ToFirst m", [Unary("silu")]),
        ("z = HardSwish a", [Unary("hardswish")]),
        ("s = HardSigmoid a; z = Mul a s", [Unary("hardswish")]),
        ("b = Add a three; s = Clip b zero six; m = Mul a s; z = Div m six", [Unary("hardswish")]),
        ("z = Clip a zero six", [Unary("clip", 0, 6)]),
        ("t = ToLast a; n = Norm t n.weight n.bias; z = ToFirst n", [LayerNorm(1e-3)]),
        ("t = ToLast a; n = Norm t n.weight; z = ToFirst n", [LayerNorm(1e-3)]),
        (f"t = ToLast a; {normalised('t', 'last', 'n.weight', 'n.bias')}; z = ToFirst n", [LayerNorm(1e-3)]),
        (f"{normalised('a', 'c', 'n.gamma', 'n.beta')}; z = Identity n", [LayerNorm(1e-3)]),
        (f"{response('a', 'hw', 'c', 'n.gamma', 'n.beta')}; z = Identity n", [GlobalResponseNorm(1e-3)]),
        (
            f"t = ToLast a; {response('t', 'middle', 'last', 'n.weight', 'n.bias')}; z = ToFirst n",
            [GlobalResponseNorm(1e-3)],
        ),
        (
            "t = ToLast a; m = MatMul t matrix; b = Add n.bias m; s = Mul b n.weight; u = ToFirst s; z = Add u a",
            [Conv(Window((1, 1))), LayerScale(), Add()],
        ),
        (
            "t = ToLast a; m = ReduceMean t middle; d = MatMul m matrix; g = Mul t d; z = ToFirst g",
            [GlobalAvgPool(), Dense(), Gate()],
        ),
    ],
)
def test_an_idiom_becomes_its_op(imported, text, ops):
    assert imported(text) == ops


@pytest.mark.parametrize(
    "text",
    [
        "z = TanhGelu a",
        f"{ERF}; z = Mul a g",
        "e = Erf a; g = Add e one; m = Mul a g; z = Mul m half",
        f"{ERF}; t = Add a one; m = Mul t g; z = Mul m half",
        "b = Mul a two; s = Sigmoid b; z = Mul s a",
        "b = Abs a; s = Sigmoid b; z = Mul s a",
        "s = KerasSigmoid a; z = Mul a s",
        "b = Add a two; s = Clip b zero six; m = Mul a s; z = Div m six",
        "z = WholeNorm a n.gamma n.beta",
        f"{normalised('a', 'hw', 'n.gamma', 'n.beta')}; z = Identity n",
        f"{normalised('a', 'h', 'n.gamma', 'n.beta')}; z = Identity n",
        f"{normalised('a', 'c', 'n.weight', 'n.bias')}; z = Identity n",
        f"{response('a', 'h', 'c', 'n.gamma', 'n.beta')}; z = Identity n",
        f"{response('a', 'hw', 'c', 'n.weight', 'n.bias')}; z = Identity n",
        f"t = Abs a; {response('a', 'hw', 'c', 'n.gamma', 'n.beta', 't')}; z = Identity n",
        "m = Mul a n.gamma; z = Add m n.beta",  # a frozen BatchNorm, which must stay frozen
    ],
)
def test_what_only_looks_like_one_keeps_its_arithmetic(imported, text):
    fused = LayerNorm(1e-3), GlobalResponseNorm(1e-3), LayerScale(), *map(Unary, ("gelu", "silu", "hardswish"))
    assert not set(imported(text)).intersection(fused)


def test_a_norm_over_the_width_is_not_one_over_the_channels(imported):
    assert imported("z = Norm a n.weight n.bias") == [Transpose((0, 3, 1, 2)), LayerNorm(1e-3), Transpose((0, 2, 3, 1))]


def test_the_dynamo_exporters_copy_of_the_pooled_features_leaves_no_node(tmp_path):
    text = "a = Conv x stem.weight; m = ReduceMean a hw; r = Reshape m last; g = Gather r all; t = ToLast g; "
    text += "n = Norm t n.weight n.bias; u = ToFirst n; f = Flatten u; y = MatMul f matrix"
    constants = CONSTANTS | AXES | {"all": np.arange(8).reshape(2, 4, 1, 1)}
    file = model_of(list(nodes_of(text)), {"x": X.shape}, "y", constants)
    model = resrun.load(saved(file, tmp_path / "m.onnx"))
    assert_close(model(X[:1]), reference(file, x=X)["y"][:1])
    assert not any(isinstance(each.op, Reshape | Transpose) for each in model._session.network.graph.nodes)


@pytest.mark.parametrize("ending", ["Norm d n.weight n.bias", "HardSwish d"])
def test_features_are_not_taken_for_scores(tmp_path, pictures, ending):
    text = f"a = Conv x stem.weight; p = GlobalAveragePool a; f = Flatten p; d = MatMul f matrix; y = {ending}"
    path = saved(model_of(list(nodes_of(text)), {"x": X.shape}, "y", CONSTANTS), tmp_path / "m.onnx")
    with pytest.raises(resrun.Error, match=r"--scores|scores="):
        resrun.load(path).classify(pictures)
    assert resrun.load(path, scores="logits").classify(pictures)


# A 3x3 window of stride 2 needs one more pixel after an even size, and one on each side of an odd size.
COMPUTED = "s = Shape x; o = Mod s twos; b = Mul o sides; pads = Concat b sides"


def padded(pads, size):
    text = f"{pads}; q = Pad x pads; a = Halving q filters; p = GlobalAveragePool a; f = Flatten p; y = MatMul f matrix"
    constants = {
        "twos": [2] * 4,
        "sides": [0, 0, 1, 1],
        "after": [0, 0, 0, 0, 0, 0, 1, 1],
        "filters": noise(4, 3, 3, 3),
    }
    return model_of(list(nodes_of(text)), {"x": ("n", 3, size, size)}, "y", CONSTANTS | constants)


@pytest.mark.parametrize(
    ("pads", "size", "like"),
    [
        (COMPUTED, "side", COMPUTED),
        (COMPUTED, 8, COMPUTED),
        ("pads = Identity after", 8, COMPUTED),
        ("pads = Identity after", "side", "pads = Identity after"),
    ],
)
def test_tensorflows_padding_is_right_at_odd_sizes_too(tmp_path, pads, size, like):
    model = resrun.load(saved(padded(pads, size), tmp_path / "m.onnx"))
    assert [type(each.op) for each in model._session.network.graph.nodes] == [Conv, GlobalAvgPool, Dense]
    for x in noise(2, 3, 8, 8), noise(2, 3, 9, 9):
        assert_close(model(x), reference(padded(like, "side"), x=x)["y"])
