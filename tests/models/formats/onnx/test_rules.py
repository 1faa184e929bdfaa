"""What the onnx package's node tests leave out: old opsets, constant operands, and shape arithmetic."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import resrun
from resrun.graph.tensor_ops import Reshape, Unary
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved

X = noise(2, 4, 5, 6)
C = noise(4)


@pytest.fixture
def run(tmp_path):
    def run(nodes, constants=None, opset=19):
        file = model_of(nodes, {"x": X.shape}, "y", constants, opset)
        return resrun.load(saved(file, tmp_path / "m.onnx"))(X), file

    return run


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("opset", "layer", "expected"),
    [
        (3, node("Add", "x c", "y", broadcast=1, axis=1), X + C[:, None, None]),
        (3, node("Reshape", "x", "y", shape=[0, -1, 3], consumed_inputs=[0]), X.reshape(2, -1, 3)),
        (3, node("Concat", "x x", "y"), np.concatenate([X, X], 1)),
        (3, node("Dropout", "x", "y mask", ratio=0.5, is_test=1), X),
        (3, node("PRelu", "x c", "y"), np.where(X < 0, X * C[:, None, None], X)),
        (3, node("Gemm", "x w c", "y", transB=1, broadcast=1), X.reshape(2, -1) @ noise(4, 120).T + C),
        (7, node("Clip", "x", "y", min=-0.5, max=0.25), X.clip(-0.5, 0.25)),
        (7, node("Softmax", "x", "y"), softmax(X.reshape(2, -1)).reshape(X.shape)),
        (7, node("Softmax", "x", "y", axis=2), softmax(X.reshape(8, -1)).reshape(X.shape)),
        (9, node("Slice", "x", "y", starts=[1], ends=[-1], axes=[3]), X[..., 1:-1]),
        (9, node("Split", "x", "y rest", axis=1, split=[3, 1]), X[:, :3]),
        (9, node("Unsqueeze", "x", "y", axes=[1]), X[:, None]),
        (9, node("ReduceMean", "x", "y", axes=[-1, -2], keepdims=0), X.mean((2, 3))),
        (9, node("Pad", "x", "y", pads=[0, 0, 0, 1, 0, 0, 0, 0], value=2.0), np.insert(X, 0, 2, 3)),
    ],
)
def test_old_opsets(run, opset, layer, expected):
    y, _ = run([layer], {"c": C, "w": noise(4, 120)}, opset)
    assert y.shape == expected.shape
    assert_close(y, expected)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"])
@pytest.mark.parametrize("operands", ["size k", "k size"])
@pytest.mark.parametrize("shape", [(), (1, 1, 1, 1, 1), (4, 1, 1)])
def test_a_constant_on_either_side(run, op, operands, shape):
    y, file = run([node("Exp", "x", "size"), node(op, operands, "y")], {"k": 0.5 + np.abs(noise(*shape))})
    np.testing.assert_allclose(y, reference(file, x=X)["y"], 1e-4, 1e-6, strict=True)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_that_copies(run, mode):
    y, _ = run([node("Pad", "x pads", "y", mode=mode)], {"pads": [0, 0, 2, -1, 0, 1, 3, 2]})
    np.testing.assert_array_equal(y, np.pad(X[..., 1:], [(0, 0), (0, 1), (2, 3), (0, 2)], mode))


def test_shape_arithmetic_leaves_no_node(tmp_path):
    def branch(name):
        result = helper.make_tensor_value_info(f"{name}!", TensorProto.INT64, None)
        return helper.make_graph([node("Identity", name, f"{name}!")], name, [], [result])

    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        node("Unsqueeze", "batch axis", "first"),
        node("Slice", "shape one far", "rest"),
        node("ReduceProd", "rest", "count"),
        node("Div", "count two", "half"),
        node("Concat", "first two half", "halves", axis=0),
        node("Equal", "first two", "is_pair"),
        node("If", "is_pair", "sizes", then_branch=branch("halves"), else_branch=branch("shape")),
        node("Reshape", "x sizes", "shaped"),
        node("Sqrt", "nine", "three"),
        node("Mul", "three shaped", "y"),
    ]
    constants = {"zero": 0, "axis": [0], "one": [1], "two": [2], "far": [2**63 - 1], "nine": np.float32(9)}
    model = resrun.load(saved(model_of(nodes, {"x": ("n", 4, 5, 6)}, "y", constants), tmp_path / "m.onnx"))
    assert_close(model(X), 3 * X.reshape(2, 2, 60))
    (ready,) = model._runner._kept
    assert [node.op for node in ready.specialised.graph.nodes] == [Reshape((0, 2, 60)), Unary("linear", 3)]
    assert model(X[:1]).shape == (1, 4, 5, 6)


def test_a_constant_image_meets_a_computed_weight(run):
    nodes = [node("Conv", "start x", "a", pads=[2, 2, 2, 2]), node("ConvTranspose", "a x", "y", strides=[2, 1])]
    y, file = run(nodes, {"start": noise(1, 4, 3, 4)})
    assert_close(y, reference(file, x=X)["y"])
