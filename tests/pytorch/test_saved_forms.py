"""Networks that are not torchvision's to the letter give what PyTorch gives."""

import warnings

import numpy as np
import pytest
from PIL import Image

import resrun
from tests.graphs import assert_close

pytestmark = pytest.mark.pytorch


def pruned(torch, channels=3, kernel=7, bottleneck=False):
    """Five stages, no two widths alike, a bias in the stem and none in the head, with pytorch-cifar's names."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, inputs, inner, outputs, stride):
            super().__init__()
            self.convs = [(inputs, inner, 3, stride, 1), (inner, outputs, 3, 1, 1)]
            if bottleneck:
                self.convs = [(inputs, 2 * inner, 1), (2 * inner, 6, 3, stride, 1, 1, 2), (6, outputs, 1)]
            for number, sizes in enumerate(self.convs, 1):
                self.add_module(f"conv{number}", nn.Conv2d(*sizes, bias=False))
                self.add_module(f"bn{number}", nn.BatchNorm2d(sizes[1]))
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.shortcut = nn.Sequential(*(projection if inputs != outputs else ()))

        def forward(self, x):
            y = x
            for number in range(1, len(self.convs) + 1):
                y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu() if number > 1 else y))
            return (y + self.shortcut(x)).relu()

    torch.manual_seed(0)
    net, widths = nn.Sequential(), (5, 7, 9, 13, 10, 17)
    net.conv1 = nn.Conv2d(channels, 5, kernel, 2 if kernel == 7 else 1, kernel // 2)
    net.bn1, net.relu = nn.BatchNorm2d(5), nn.ReLU()
    net.maxpool = nn.MaxPool2d(3, 2, 1) if kernel == 7 else nn.Identity()
    for stage in range(1, 6):
        inputs, width = widths[stage - 1 : stage + 1]
        blocks = Block(inputs, stage + 2, width, min(stage, 2)), Block(width, stage + 5, width, 1)
        net.add_module(f"layer{stage}", nn.Sequential(*blocks))
    net.pool, net.flatten, net.linear = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(17, 4, bias=False)
    return net.eval()


def noise(channels):
    return np.random.default_rng(0).standard_normal((4, channels, 64, 64), np.float32)


@pytest.mark.parametrize("how", [{}, {"bottleneck": True}, {"channels": 1}, {"channels": 6}, {"kernel": 3}], ids=str)
def test_any_widths_and_stems_run_and_train(torch, how):
    net, x = pruned(torch, **how), noise(how.get("channels", 3))
    torch.save(net.state_dict(), "m.pth")
    model = resrun.load("m.pth")
    assert_close(model(x), net(torch.from_numpy(x)).detach().numpy(), 1e-4)
    torch.nn.functional.cross_entropy(net(torch.from_numpy(x)), torch.arange(4)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    resrun.Trainer(model, 0.1, freeze_bn=True).step(x, np.arange(4))
    model.save("m.safetensors")
    assert_close(resrun.load("m.safetensors")(x), net(torch.from_numpy(x)).detach().numpy(), 1e-4)


def test_a_grey_network_classifies_pictures(torch, pictures):
    net, picture = pruned(torch, channels=1), Image.open(pictures / "a.png").resize((64, 64))
    x = (torch.from_numpy(np.array(picture.convert("L"))) / 255 - 0.449) / 0.226
    (result,) = resrun.load(net.state_dict(), image_size=64, resize=64).classify(picture)
    assert result.predictions[0].probability == pytest.approx(net(x[None, None]).softmax(1).max().item(), abs=1e-4)


def test_a_head_of_several_layers_classifies_through_onnx(torch):
    nn, x = torch.nn, torch.from_numpy(noise(3))
    body = nn.Sequential(*list(pruned(torch).children())[:-1])
    net = nn.Sequential(body, nn.Sequential(nn.Linear(17, 8), nn.Tanh(), nn.Linear(8, 3)))
    model = resrun.load(net.state_dict())
    assert_close(model.features(x.numpy(), "layer4"), body[:8](x).detach().numpy(), 1e-4)
    with pytest.raises(
        resrun.Error, match=r"several layers.*torch\.onnx\.export\(net\.eval\(\), \(x,\), 'net\.onnx'\)"
    ):
        model(x.numpy())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), (x,), "net.onnx", dynamo=False)
    assert_close(resrun.load("net.onnx")(x.numpy()), net(x).detach().numpy(), 1e-4)
