import pytest

import resrun
from resrun import nn
from resrun.graph.int8_ops import parameter_bytes
from tests.commands import call
from tests.quantization.lively import X


def inverted_residual(activation):
    depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64)
    return nn.Residual(nn.Sequential(nn.Conv2d(16, 64, 1), activation(), depthwise, activation(), nn.Conv2d(64, 16, 1)))


def mobile(*activations):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    body = nn.Conv2d(3, 16, 3, stride=2), *map(inverted_residual, activations)
    return resrun.create(nn.Sequential(*body, *head), image_size=32)


def size(model):
    return parameter_bytes(model._session.network.graph)


@pytest.mark.parametrize(
    ("activations", "message"),
    [
        ([nn.SiLU] * 4, "has no layer to put in int8"),
        ([nn.ReLU, *[nn.Hardswish] * 3], "only 13% of its multiply-adds and 13% of its weights"),
    ],
)
def test_no_gain_is_refused_before_any_image_is_read(activations, message, tmp_path):
    model = mobile(*activations)
    with pytest.raises(resrun.ModelError, match=message):
        model.quantize([b"not an image"])
    model.save(tmp_path / "m.safetensors")
    (tmp_path / "bad.png").write_text("not an image")
    output = tmp_path / "q.safetensors"
    ending = call("quantize", tmp_path / "bad.png", "--model", tmp_path / "m.safetensors", "--output", output)
    assert ending.status != 0
    assert message in " ".join(ending.err.split())
    assert not output.exists()


def test_the_advice_gives_a_smaller_model(stripes):
    with pytest.raises(resrun.ModelError, match="train a ResNet, such as resnet18, and quantize that"):
        mobile(nn.SiLU).quantize(X)
    model = resrun.train(stripes, resrun.create("resnet18", image_size=32), epochs=0).model
    assert size(model.quantize(X[:2])) < 0.3 * size(model)


def test_a_share_of_the_work_or_of_the_weights_is_enough():
    def network(*layers):
        return resrun.create(nn.Sequential(*layers), image_size=32)

    first = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()
    wide_head = network(*first, nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(14400, 8))
    slow = nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.ReLU()
    heavy_end = network(*first, *slow, nn.MaxPool2d(8), nn.Conv2d(16, 64, 4), nn.Flatten(), nn.Linear(64, 2))
    for model in wide_head, heavy_end, mobile(nn.ReLU6, nn.ReLU6):
        assert size(model.quantize(X[:2])) < size(model)
