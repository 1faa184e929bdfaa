"""int8 layers whose input comes from a LayerNorm or a GELU, as in ConvNeXt."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import resrun
from resrun import nn
from resrun.engine.verify import relative_error
from resrun.graph.int8_ops import Int8GeluConv
from resrun.graph.passes.fusion import for_inference
from resrun.quantization.ranges import SignedRanges
from tests.commands import call
from tests.models.families.recorded import seeded
from tests.quantization.lively import X, error_beside_spread, in_int8

HEAD = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)


def convnext(has_grn=False):
    """Four stages of one block, with timm's tensor names."""
    widths, scales = (16, 24, 32, 40), {}
    weights = {"stem.0": (16, 3, 4, 4), "stem.1": (16,), "head.norm": (40,), "head.fc": (10, 40)}
    for index, width in enumerate(widths):
        block = {"conv_dw": (width, 1, 7, 7), "norm": (width,), "mlp.fc1": (4 * width, width)}
        block |= {"mlp.fc2": (width, 4 * width)} | ({"mlp.grn": (4 * width,)} if has_grn else {})
        weights |= {f"stages.{index}.blocks.0.{name}": shape for name, shape in block.items()}
        scales |= {} if has_grn else {f"stages.{index}.blocks.0.gamma": (width,)}
        if index:
            weights[f"stages.{index}.downsample.0"] = (widths[index - 1],)
            weights[f"stages.{index}.downsample.1"] = width, widths[index - 1], 2, 2
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()} | biases | scales
    return resrun.load(seeded(shapes), image_size=32)


def gelu_results(model):
    return {n.op.result for n in for_inference(model._session.network.graph).nodes if isinstance(n.op, Int8GeluConv)}


@pytest.fixture(scope="module")
def small():
    return convnext().quantize(X[:16])


@pytest.mark.parametrize("has_grn", [False, True])
def test_convnext_stays_close_on_other_images(has_grn):
    model = convnext(has_grn)
    small = model.quantize(X[:16])
    assert len(in_int8(small)) == 3 + 4 * (1 if has_grn else 2)
    assert gelu_results(small) == {"floats" if has_grn else "codes"}
    assert 0 < error_beside_spread(small(X[16:]), model(X[16:])) < 0.1


def test_the_file_passes_verify_and_runs_unfused_and_in_bfloat16(small, tmp_path):
    small.save(path := tmp_path / "q.safetensors")
    np.testing.assert_array_equal(np.concatenate([resrun.load(path, threads=3)(x[None]) for x in X[:3]]), small(X)[:3])
    ending = call("verify", "--model", path)
    assert ending.status == 0
    assert "Int8GeluConv" in ending.out
    for options in {"backend": "Interpreter"}, {"precision": "bfloat16"}:
        assert error_beside_spread(resrun.load(path, **options)(X[16:]), small(X[16:])) < 0.1


def test_onnx_computes_the_same(small, tmp_path):
    small.save(tmp_path / "q.onnx")
    (y,) = ReferenceEvaluator(str(tmp_path / "q.onnx")).run(None, {"x": X[:1]})
    assert relative_error(y, small(X[:1])) < 2e-3  # a code may round the other way
    again = resrun.load(tmp_path / "q.onnx")
    assert in_int8(again) == in_int8(small)
    assert gelu_results(again) == {"codes"}
    np.testing.assert_array_equal(again(X), small(X))


def test_a_convnext_from_onnx_is_quantized_alike(small, tmp_path):
    convnext().save(tmp_path / "m.onnx")
    other = resrun.load(tmp_path / "m.onnx").quantize(X[:16])
    assert in_int8(other) == in_int8(small)
    assert error_beside_spread(other(X[16:]), convnext()(X[16:])) < 0.1


def test_either_layer_of_a_block_may_stay_in_float(small):
    model, (first, second) = convnext(), in_int8(small)[:2]
    for kept in first, second:
        mixed = model.quantize(X[:16], keep_float=kept)
        assert set(in_int8(small)) - set(in_int8(mixed)) == {kept}
        assert error_beside_spread(mixed(X[16:]), model(X[16:])) < 0.1


@pytest.mark.parametrize(
    ("layer", "is_int8"),
    [
        (nn.Conv2d(16, 16, 3, stride=2, groups=2), True),
        (nn.Conv2d(16, 16, 3, padding=1), False),
        (nn.Conv2d(16, 16, 1, padding=1), False),
        (nn.Conv2d(16, 16, 2, padding="same"), False),
    ],
)
def test_padding_is_never_read_as_a_zero_point(layer, is_int8):
    body = nn.Conv2d(3, 64, 3), nn.LayerNorm2d(64), nn.Conv2d(64, 16, 3), nn.GELU(), layer
    model = resrun.create(nn.Sequential(*body, *HEAD), image_size=32)
    small = model.quantize(X[:16])
    assert in_int8(small) == ["2", "4"][: 1 + is_int8]
    assert error_beside_spread(small(X[16:]), model(X[16:])) < 0.1


@pytest.mark.parametrize(("gain", "offset"), [(0, 0), (0, 1), (1e-8, 1), (1e-30, 0), (1, 50), (1, -50)])
@pytest.mark.parametrize("channels", [slice(None), slice(2)])
def test_constant_and_offset_channels(gain, offset, channels):
    block = nn.Residual(nn.Sequential(nn.LayerNorm2d(16), nn.Conv2d(16, 64, 1), nn.GELU(), nn.Conv2d(64, 16, 1)))
    model = resrun.create(nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), block, *HEAD), image_size=32)
    state = model.state_dict()
    state["1.body.0.weight"][channels], state["1.body.0.bias"][channels] = gain, offset
    model.load_state_dict(state)
    assert error_beside_spread(model.quantize(X[:16])(X[16:]), model(X[16:])) < 0.1


def test_signed_ranges_hold_what_was_seen_and_waste_little():
    x = np.random.default_rng(0).standard_normal((8, 3, 500), np.float32) + np.float32([[0], [40], [-40]])
    ranges, importance = SignedRanges(3), np.ones(3)
    for image in x:
        ranges.add(image)
    zero_points = ranges.zero_points(importance)
    codes = x / ranges.scales(importance)[:, None] + zero_points[:, None]
    assert (zero_points % 1 == 0).all()
    assert -0.5 <= codes.min() < codes.max() <= 255.5
    assert np.ptp(codes, (0, 2)).min() > 160


def test_a_channel_that_has_not_fired_gets_the_range_of_those_that_have():
    rng, ranges = np.random.default_rng(0), SignedRanges(400)
    for image in range(4):
        x = rng.uniform(-0.01, 0, (400, 49)).astype(np.float32)
        x[5 * image : 5 * image + 5, 0] = 4
        ranges.add(x)
    importance = np.ones(400)
    assert ((255 - ranges.zero_points(importance)) * ranges.scales(importance)).min() > 3
