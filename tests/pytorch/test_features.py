import numpy as np
import pytest

import resrun
from tests.graphs import assert_close

pytestmark = pytest.mark.pytorch


@pytest.mark.parametrize("form", ["checkpoint", "onnx"])
def test_each_stage_is_pytorchs_on_pytorchs_input(torch, twin, shared_data, form):
    paths = sorted((shared_data / "photos" / "113").iterdir())[:2]
    x, net, expected = np.stack([twin.preprocess(path) for path in paths]), twin.load("resnet18"), {}
    if form == "onnx":
        torch.onnx.export(net, (torch.from_numpy(x),), "m.onnx", dynamo=False)
    for stage in "layer1", "layer2", "layer3", "layer4":
        getattr(net, stage).register_forward_hook(lambda _, __, y, stage=stage: expected.update({stage: y.numpy()}))
    net.layer1.register_forward_pre_hook(lambda _, given: expected.update(stem=given[0].numpy()))
    with torch.no_grad():
        net(torch.from_numpy(x))
    assert_close(resrun.load("resnet18").preprocess(paths, exact_jpeg=True), x)
    model = resrun.load("m.onnx" if form == "onnx" else "resnet18")
    assert len(expected) == 5
    for stage, y in expected.items():
        assert_close(model.features(x, stage), y, 1e-4, stage)
