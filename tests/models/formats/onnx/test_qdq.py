"""int8 exports, run by onnx's reference evaluator."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import resrun
from resrun.engine.reference import compute
from resrun.engine.verify import relative_error
from resrun.graph.int8_ops import UINT8, Int8Conv, value_types
from resrun.graph.passes import int8
from resrun.models.families.resnet import ResNetSpec
from resrun.models.formats.onnx.export import save_onnx
from resrun.models.formats.onnx.qdq import LEAST_FUSED_ADD
from tests.models.tiny import DEEP, GROUPED
from tests.quantization.lively import X, error_beside_spread, in_int8, lively_state

WIDE = ResNetSpec("basic", (2, 2), stem_width=16)


@pytest.fixture(scope="module")
def original():
    return resrun.load(lively_state(WIDE), image_size=32)


@pytest.fixture(scope="module")
def small(original):
    return original.quantize(X[:16])


def evaluated(model, x):
    model.save("q.onnx")
    onnx.checker.check_model("q.onnx", full_check=True)
    return ReferenceEvaluator("q.onnx").run(None, {"x": x})[0]


def assert_each_layer_agrees(model, x):
    """With resrun's NumPy reference, on the file's own inputs to that layer, so that roundings do not add up."""
    model.save("q.onnx")
    network, got = model._session.network, ReferenceEvaluator("q.onnx").run(None, {"x": x}, intermediate=True)
    values, types, compared = {"x": x, **network.weights}, value_types(network.graph), 0
    for node in network.graph.nodes:
        expected = compute(node, values)[node.output]
        values[node.output] = y = got.get(node.output, expected)
        compared += node.output in got
        if types[node.output] != UINT8:
            assert relative_error(y, expected) < 1e-4, node.name
        elif types[node.inputs.get("residual")] == UINT8 and y.shape[1] >= LEAST_FUSED_ADD:
            unit = np.maximum(values[node.inputs["residual_scale"]], 1)[:, None, None]
            assert (np.abs(y - expected) <= 1.1 * unit + 1).all(), node.name
            assert abs(np.mean((y - expected) / unit)) < 0.1, node.name
        else:  # the int32 bias is rounded, so a code may round the other way
            assert np.abs(y - expected).max() <= 1, node.name
            assert np.mean(y != expected) < 0.02, node.name
    assert compared >= len(in_int8(model))


@pytest.mark.parametrize(
    ("spec", "keep_float"), [(WIDE, None), (WIDE, "layer1.0.conv2"), (GROUPED, "layer1.0.conv3"), (DEEP, None)]
)
def test_the_file_computes_each_layer_and_loads_back_exactly(spec, keep_float):
    small = resrun.load(lively_state(spec)).quantize(X[:16], keep_float=keep_float)
    assert_each_layer_agrees(small, X[16:19, :, :29, :31])
    np.testing.assert_array_equal(resrun.load("q.onnx")(X), small(X))


@pytest.mark.parametrize("least_uint8_shortcut", [1, int8.LEAST_UINT8_SHORTCUT])
def test_fused_adds_cost_less_accuracy_than_quantizing_did(original, least_uint8_shortcut, monkeypatch):
    monkeypatch.setattr(int8, "LEAST_UINT8_SHORTCUT", least_uint8_shortcut)
    small, x = original.quantize(X[:16]), X[16:]
    assert error_beside_spread(evaluated(small, x), small(x)) < error_beside_spread(small(x), original(x))
    assert_each_layer_agrees(small, x[:2])
    np.testing.assert_equal(resrun.load("q.onnx").state_dict(), small.state_dict())


def test_no_pair_of_int8_weights_can_saturate_16_bits(small):
    small.save("q.onnx")
    file = onnx.load("q.onnx")
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in file.graph.initializer}
    makers = {node.output[0]: node for node in file.graph.node}
    products = [node for node in file.graph.node if node.op_type in ("Conv", "MatMul")]
    stem, *weights = (tensors[makers[node.input[1]].input[0]] for node in products)
    assert stem.dtype == np.uint8
    assert len(weights) >= len(in_int8(small))
    for weight in (weight.astype(int) for weight in weights if weight.shape[1] > 1):
        rows = weight.T if weight.ndim == 2 else weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        pairs = rows.reshape(len(rows), -1, 2)
        assert 255 * max(pairs.clip(min=0).sum(2).max(), -pairs.clip(max=0).sum(2).min()) < 2**15


def test_a_dead_filter_keeps_its_bias(small):
    network = small._session.network
    layer = next(node for node in network.graph.nodes[3:] if isinstance(node.op, Int8Conv)).inputs
    weights = small.state_dict()
    weights[layer["scale"]][:8], weights[layer["bias"]][:8] = 1e-37, 200
    save_onnx(replace(network, weights=weights), "dead.onnx")
    assert_each_layer_agrees(resrun.load("dead.onnx"), X[16:18])


def test_a_file_that_another_tool_changed_is_read_as_it_stands(small):
    small.save("q.onnx")
    file = onnx.load("q.onnx")
    (bias,) = [
        each for each in file.graph.initializer if each.data_type == each.INT32 and each.name.startswith("conv1")
    ][:1]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 30_000, bias.name))
    onnx.save(file, "q.onnx")
    expected = ReferenceEvaluator(file).run(None, {"x": X[16:]})[0]
    assert error_beside_spread(resrun.load("q.onnx")(X[16:]), expected) < 0.02
    assert error_beside_spread(small(X[16:]), expected) > 0.2


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"tensors":{"', '"tensors":{"-')])
def test_a_damaged_embedded_graph_is_refused(small, damage):
    small.save("q.onnx")
    file = onnx.load("q.onnx")
    file.metadata_props[1].value = damage(file.metadata_props[1].value)
    onnx.save(file, "q.onnx")
    with pytest.raises(resrun.Error, match="damaged"):
        resrun.load("q.onnx")
