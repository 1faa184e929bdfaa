"""What PyTorch's two exporters write, against PyTorch, and the model zoo's graphs against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest

import resrun
from resrun.models.sources import unread_network
from tests.graphs import assert_close
from tests.models.formats.onnx.building import ZOO, model_of, node, noise, saved, zoo_with_weights
from tests.models.formats.onnx.test_zoo import fused_ops
from tests.nets import convnext_layers

pytestmark = pytest.mark.pytorch


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "net.onnx"
    for file in tmp_path.iterdir():  # pytest would keep gigabytes
        file.unlink()


@pytest.fixture
def export(torch, path):
    def export(net, inputs, dynamo, dynamic=(), **how):
        """`dynamic` lists the axes that every input leaves open."""
        axes = {name: {axis: f"axis{axis}" for axis in dynamic} for name in inputs} if dynamic else None
        tensors = tuple(map(torch.from_numpy, inputs.values()))
        with warnings.catch_warnings(action="ignore"):
            how |= {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": dynamo, "verbose": False}
            torch.onnx.export(net.eval(), tensors, path, **how)
        return resrun.load(path)

    torch.manual_seed(0)
    return export


@pytest.fixture
def answer(torch):
    def answer(net, *inputs):
        with torch.no_grad():
            outputs = net(*map(torch.from_numpy, inputs))
        return [y.numpy() for y in outputs] if isinstance(outputs, tuple) else outputs.numpy()

    return answer


def test_resnext101_32x8d(twin, export, answer):
    net, x = twin.load("resnext101_32x8d"), twin.photos(2)[0]
    model = export(net, {"x": x[:1, :, :64, :64]}, dynamo=False)
    assert_close(model(x), answer(net, x), 1e-4)
    assert fused_ops(model._session.network.graph) == fused_ops(unread_network("resnext101_32x8d").graph)


@pytest.mark.parametrize(("dynamo", "dynamic"), [(False, ()), (False, (0, 2, 3)), (True, (0,))])
def test_a_resnext_keeps_its_names_and_learns(torch, twin, export, answer, monkeypatch, dynamo, dynamic):
    monkeypatch.setitem(twin.ARCHS, "short", (True, (1, 1, 1, 1), 4, 4))
    net, x = twin.Twin("short", 10), noise(3, 3, 48, 40)
    net(torch.from_numpy(x))  # moves BatchNorm's statistics
    model = export(net, {"x": noise(2, 3, 32, 32)}, dynamo, dynamic)
    assert_close(model(x), answer(net, x), 1e-4)
    assert fused_ops(model._session.network.graph) == fused_ops(resrun.load(net.state_dict())._session.network.graph)
    assert {
        "conv1.weight",
        "layer3.0.conv2.weight",
        "layer4.0.downsample.0.weight",
        "fc.bias",
    } <= model.state_dict().keys()
    trainer = resrun.Trainer(model, lr=0.01, freeze="layer2")
    assert trainer.step(x, [1, 2, 3]) > trainer.step(x, [1, 2, 3])


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 13), (False, 20), (True, 18), (True, 20)])
def test_a_convnext_block_fuses_and_learns_as_one_of_resruns_own(torch, export, answer, dynamo, opset):
    from tests.pytorch import modules

    net, x, labels = convnext_layers(torch.nn, modules.Residual, modules), noise(3, 3, 20, 28), [0, 1, 3]
    net[2].body[2], net[2].body[5] = modules.PixelLinear(8, 32), modules.PixelLinear(32, 8)
    model, own = (
        export(net, {"x": noise(2, 3, 32, 32)}, dynamo, [0], opset_version=opset),
        resrun.create(convnext_layers()),
    )
    assert_close(model(x), answer(net, x), 1e-4)
    own.load_state_dict({k: v.numpy().reshape(own.state_dict()[k].shape) for k, v in net.state_dict().items()})
    ours, theirs = ([op for op in fused_ops(m._session.network.graph) if op != "Reshape"] for m in (model, own))
    assert ours == theirs
    for each in model, own:
        resrun.Trainer(each, lr=0.1).step(x, labels)
    assert_close(model(x), own(x), 1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_alexnet_like_net(torch, export, answer, dynamo):
    nn = torch.nn
    net = nn.Sequential(
        *(
            nn.Conv2d(3, 8, 5, stride=2),
            nn.ReLU(),
            nn.LocalResponseNorm(5, alpha=1),
            nn.MaxPool2d(3, 2, ceil_mode=True),
        ),
        *(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(8, 8, 3, groups=2), nn.ReLU6(), nn.AvgPool2d(3, 1, 1)),
        *(nn.ReflectionPad2d((1, 1, 1, 0)), nn.Conv2d(8, 8, 4, padding="same"), nn.Hardswish()),
        *(nn.Flatten(), nn.Dropout(), nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 5), nn.LogSoftmax(1)),
    ).eval()
    x = noise(3, 3, 36, 36)
    expected = answer(net, x)
    model = export(net, {"x": x[:2]}, dynamo, [0], output_names=["scores"])
    assert len(model.classes) == 5
    assert_close(model.run({"x": x})["scores"], expected, 1e-4)


def modulated(torch, channels):
    """StyleGAN2's modulated convolution, plain and upsampling, with a group for each image."""
    functional = torch.nn.functional

    class Modulated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(1, channels, channels, 3, 3))
            self.modulation = torch.nn.Linear(channels, channels)

        def forward(self, x, style):
            batch, (height, width) = len(style), x.shape[2:]
            weight = (9 * channels) ** -0.5 * self.weight * self.modulation(style).view(batch, 1, channels, 1, 1)
            weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(batch, channels, 1, 1, 1)
            x, shape = x.view(1, batch * channels, height, width), (batch * channels, channels, 3, 3)
            same = functional.conv2d(x, weight.view(shape), padding=1, groups=batch)
            larger = functional.conv_transpose2d(x, weight.transpose(1, 2).reshape(shape), stride=2, groups=batch)
            return same.view(batch, channels, height, width), larger.view(batch, channels, *larger.shape[2:])

    return Modulated()


@pytest.mark.parametrize("dynamo", [False, True])
def test_modulated_convolution(torch, export, answer, dynamo):
    net, inputs = modulated(torch, 512), {"x": noise(8, 512, 4, 4), "style": noise(8, 512)}
    outputs = export(net, inputs, dynamo, output_names=["same", "larger"]).run(inputs)
    for name, expected in zip(["same", "larger"], answer(net, *inputs.values()), strict=True):
        assert_close(outputs[name], expected, 1e-4)


def test_modulated_convolution_with_computed_shapes(torch, answer, path):
    net, style = modulated(torch, 6), noise(2, 6)
    with warnings.catch_warnings(action="ignore"):
        examples = torch.zeros(2, 6, 4, 4), torch.from_numpy(style)
        axes = {"x": {2: "height", 3: "width"}}
        torch.onnx.export(net, examples, path, input_names=["x", "style"], dynamic_axes=axes, dynamo=False)
    assert {"Shape", "Gather", "Unsqueeze", "Concat"} <= {node.op_type for node in onnx.load(path).graph.node}
    model = resrun.load(path)
    for x in noise(2, 6, 4, 4), noise(2, 6, 7, 3):
        for got, expected in zip(model.run({"x": x, "style": style}).values(), answer(net, x, style), strict=True):
            assert_close(got, expected, 1e-4)


def test_weights_as_inputs(torch, export, answer):
    class Pair(torch.nn.Module):
        def forward(self, x, weight):
            functional = torch.nn.functional
            return (
                functional.conv2d(x, weight, padding=1, groups=8),
                functional.conv_transpose2d(x, weight, stride=2, groups=8),
            )

    inputs = {"x": noise(1, 4096, 4, 4), "weight": noise(4096, 512, 3, 3)}
    outputs = export(Pair(), inputs, dynamo=False).run(inputs)
    for got, expected in zip(outputs.values(), answer(Pair(), *inputs.values()), strict=True):
        assert_close(got, expected, 1e-4)


def test_the_wide_dense_layer(torch, export, answer):
    nn = torch.nn
    net = nn.Sequential(
        nn.Conv2d(3, 64, 11, stride=4), nn.ReLU(), nn.MaxPool2d(5, 1, 2), nn.Flatten(), nn.Linear(186624, 1008)
    )
    x = noise(3, 3, 224, 224)
    assert_close(export(net, {"x": x[:2]}, dynamo=True)(x), answer(net, x), 1e-4)


@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"zfnet512", "vgg19"}))  # those have AlexNet's ops, and 900 MB
def test_the_zoo(torch, path, name):
    import onnxruntime

    file, x = zoo_with_weights(name), np.concatenate([noise(1, 3, 224, 224), 1 + noise(1, 3, 224, 224) / 4])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(saved(file, path), options)
    source = session.get_inputs()[0].name
    expected = np.concatenate([session.run(None, {source: image[None]})[0] for image in x])
    (got,) = resrun.load(path).run({source: x}).values()
    assert np.abs(expected[0] - expected[1]).max() > 0.01 * expected.max()  # the image matters
    assert_close(got, expected, 1e-4)


@pytest.mark.parametrize(
    ("op", "opset", "attributes"),
    [
        *(
            (op, opset, {"mode": mode})
            for op, opset in [("Upsample", 9), ("Resize", 10)]
            for mode in ("nearest", "linear")
        ),
        ("Resize", 11, {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}),
        ("Resize", 13, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        ("Resize", 13, {"coordinate_transformation_mode": "align_corners", "mode": "linear"}),
        ("Resize", 13, {"coordinate_transformation_mode": "pytorch_half_pixel", "mode": "cubic"}),
    ],
)
def test_resizing_in_old_opsets(torch, path, op, opset, attributes):
    import onnxruntime

    x = noise(2, 3, 10, 20)
    for scales in (2, 3), (1.5, 2.25), *[(0.5, 0.75), (0.7, 0.35)] * (op == "Resize"):
        constants = {"scales": np.float32([1, 1, *scales])} | ({"roi": np.float32([])} if opset > 10 else {})
        file = model_of(
            [node(op, "x roi scales" if opset > 10 else "x scales", "y", **attributes)],
            {"x": x.shape},
            "y",
            constants,
            opset,
        )
        file.ir_version = 8
        (expected,) = onnxruntime.InferenceSession(saved(file, path)).run(None, {"x": x})
        np.testing.assert_allclose(resrun.load(path)(x), expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("form", ["normalises", "by channel", "uint8", "Caffe", "transform_input"])
def test_a_file_that_prepares_its_own_pixels(torch, twin, export, path, form, dynamo):
    import onnxruntime

    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
    normalised, (m, s) = twin.photos(2)[0], torch.from_numpy(np.stack([mean, std]))
    pictures = np.rint(255 * (normalised * std + mean)).astype(np.uint8).transpose(0, 2, 3, 1)
    unit = pictures.transpose(0, 3, 1, 2).astype(np.float32) / 255

    def by_channel(x, gain, offset):
        return torch.cat([x[:, i].unsqueeze(1) * gain[i].item() + offset[i].item() for i in range(3)], 1)

    x, prepare = {
        "normalises": (unit, lambda x: (x - m) / s),
        "by channel": (255 * unit, lambda x: by_channel(x, 1 / (255 * std), -mean / std)),
        "uint8": (pictures, lambda x: (x.permute(0, 3, 1, 2).float() / 255 - m) / s),
        "Caffe": (255 * unit[:, ::-1], lambda x: (x[:, [2, 1, 0]] - 255 * m) / (255 * s)),
        "transform_input": ((unit - mean) / std, lambda x: by_channel(x, std / 0.5, (mean - 0.5) / 0.5)),
    }[form]
    outer, x = torch.nn.Module(), np.ascontiguousarray(x)
    outer.net, outer.forward = twin.load("resnet18"), lambda x: outer.net(prepare(x)).softmax(1)
    model = export(outer, {"x": x}, dynamo, output_names=["p"])
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert_close(model.run({"x": x})["p"], expected, 1e-4)
    best = [result.predictions[0].probability for result in resrun.load(path, resize=224).classify(pictures)]
    assert_close(np.array(best), expected.max(1), 1e-4)
