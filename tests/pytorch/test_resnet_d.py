import numpy as np
import pytest

import resrun
from tests.graphs import assert_close

pytestmark = pytest.mark.pytorch


def resnet_d(torch, twin, widths):
    """The twin, with timm's stem and shortcuts in place of its own."""
    nn, (first, second, third) = torch.nn, widths
    torch.manual_seed(0)
    net = twin.Twin("shallow", 10)
    net.conv1 = nn.Sequential(
        *(nn.Conv2d(3, first, 3, 2, 1, bias=False), nn.BatchNorm2d(first), nn.ReLU()),
        *(nn.Conv2d(first, second, 3, 1, 1, bias=False), nn.BatchNorm2d(second), nn.ReLU()),
        nn.Conv2d(second, third, 3, 1, 1, bias=False),
    )
    for block in (stage[0] for stage in (net.layer1, net.layer2, net.layer3, net.layer4) if stage[0].downsample):
        conv, norm = block.downsample
        pool = nn.Identity() if conv.stride == (1, 1) else nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)
        conv.stride = 1, 1
        block.downsample = nn.Sequential(pool, conv, norm)
    for norm in (layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.weight.data.uniform_(1, 2)
        norm.bias.data.uniform_(-0.2, 0.2)
    return net.eval()


@pytest.mark.parametrize(
    ("architecture", "widths"),
    [((False, (1, 2, 1, 1), 1, 64), (24, 32, 64)), ((True, (1, 1, 1, 1), 8, 4), (32, 32, 64))],
)
def test_logits_and_one_step_at_odd_sizes(torch, twin, monkeypatch, architecture, widths):
    monkeypatch.setitem(twin.ARCHS, "shallow", architecture)
    net, (photos, labels) = resnet_d(torch, twin, widths), twin.photos(2)
    model, labels = resrun.load(net.state_dict()), labels % 10
    for x in photos[:1], photos[:1, :, :197, :131], photos[:, :, :33, :1]:
        with torch.no_grad():
            assert_close(model(x), net(torch.from_numpy(x)).numpy(), 1e-4)
    x, before = photos[:, :, :67, :41], model.state_dict()
    loss = torch.nn.functional.cross_entropy(net(torch.from_numpy(x)), torch.from_numpy(labels))
    loss.backward()
    assert resrun.Trainer(model, lr=1, freeze_bn=True).step(x, labels) == pytest.approx(loss.item(), rel=1e-4)
    after = model.state_dict()
    assert after.keys() == net.state_dict().keys()
    for key, parameter in net.named_parameters():
        gradient = parameter.grad.numpy()
        assert np.linalg.norm(before[key] - after[key] - gradient) <= 1e-2 * np.linalg.norm(gradient), key
