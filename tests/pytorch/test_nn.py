import numpy as np
import pytest

import resrun
from resrun.kernels import library
from tests.graphs import assert_close, seeded
from tests.nets import convnext_layers, every_layer, wide_dense

pytestmark = pytest.mark.pytorch


def torch_every_layer(torch):
    from tests.pytorch.modules import Residual

    return every_layer(torch.nn, Residual)


def torch_step(torch, net, x, labels, lr):
    loss = torch.nn.functional.cross_entropy(net.train()(x), torch.tensor(labels))
    loss.backward()
    torch.optim.SGD(net.parameters(), lr).step()
    return loss.item()


def test_a_custom_network_takes_pytorchs_checkpoint_and_its_step(torch, tmp_path):
    torch.manual_seed(0)
    net, x, labels = torch_every_layer(torch), seeded({"x": (6, 3, 20, 20)})["x"], [0, 1, 2, 3, 1, 2]
    torch.save(net.state_dict(), tmp_path / "net.pth")
    model = resrun.create(every_layer())
    model.load_state_dict(tmp_path / "net.pth")
    loss = torch_step(torch, net.double(), torch.tensor(x).double(), labels, 0.1)
    assert resrun.Trainer(model, lr=0.1).step(x, labels) == pytest.approx(loss, 1e-5)
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor, net.state_dict()[name].numpy(), 1e-4, 1e-6, err_msg=name)
    assert_close(model(x), net.eval()(torch.tensor(x).double()).detach().numpy(), 1e-4)


def test_the_wide_dense_network_runs_and_trains_on_the_kernels_that_every_model_uses(torch, monkeypatch):
    x, labels = seeded({"x": (128, 3, 224, 224)})["x"], np.arange(128) * 7
    resrun.Trainer(resrun.create("resnet18", 2)).step(x[:2, :, :32, :32], [0, 1])
    monkeypatch.setattr(library, "cache_file", None)  # any further compiling or loading would fail
    model = resrun.create(wide_dense(), seed=0)
    with torch.device("meta"):
        net = wide_dense(torch.nn)
    net.load_state_dict({name: torch.from_numpy(value) for name, value in model.state_dict().items()}, assign=True)
    with torch.no_grad():
        assert_close(model(x), net(torch.from_numpy(x)).numpy(), 1e-4)
    loss = torch_step(torch, net, torch.from_numpy(x), labels, 0.01)
    assert resrun.Trainer(model, lr=0.01).step(x, labels) == pytest.approx(loss, 1e-5)
    for name, tensor in model.state_dict().items():
        assert_close(tensor, net.state_dict()[name].numpy(), 1e-4, name)


def newer_layers(nn):
    activations = nn.ReLU6(), nn.LeakyReLU(0.2), nn.SiLU(), nn.GELU(), nn.Tanh(), nn.Hardswish(), nn.Sigmoid()
    body = [layer for each in activations for layer in (nn.Conv2d(6, 6, 3, padding=1), nn.GroupNorm(2, 6), each)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Hardsigmoid(), nn.Dropout(0), nn.Linear(6, 4)
    return nn.Sequential(nn.Conv2d(3, 6, 1), *body, *head)


def test_group_norm_and_the_activations_take_pytorchs_step(torch, tmp_path):
    torch.manual_seed(0)
    net, x, labels = newer_layers(torch.nn), seeded({"x": (3, 3, 9, 11)})["x"], [0, 1, 3]
    model = resrun.create(newer_layers(resrun.nn))
    model.load_state_dict(net.state_dict())
    wanted = net(torch.tensor(x)).detach().numpy()
    for name in "net.safetensors", "net.onnx":
        model.save(tmp_path / name)
        assert_close(resrun.load(tmp_path / name)(x), wanted, 1e-5)
    loss = torch_step(torch, net.double(), torch.tensor(x).double(), labels, 10)
    assert resrun.Trainer(model, lr=10).step(x, labels) == pytest.approx(loss, 1e-5)
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor, net.state_dict()[name].numpy(), 1e-4, 1e-5, err_msg=name)


def test_a_convnext_block_takes_pytorchs_step(torch):
    from tests.pytorch import modules

    torch.manual_seed(0)
    net, x, labels = convnext_layers(torch.nn, modules.Residual, modules), seeded({"x": (3, 3, 20, 28)})["x"], [0, 1, 3]
    model = resrun.create(convnext_layers())
    model.load_state_dict(net.state_dict())
    loss = torch_step(torch, net.double(), torch.tensor(x).double(), labels, 1)
    assert resrun.Trainer(model, lr=1).step(x, labels) == pytest.approx(loss, 1e-5)
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor, net.state_dict()[name].numpy(), 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_a_step_on_several_labels_is_pytorchs(torch, backend):
    torch.manual_seed(0)
    net, x = torch_every_layer(torch), seeded({"x": (6, 3, 20, 20)})["x"]
    labels = np.random.default_rng(0).random((6, 4)) < 0.4
    model = resrun.create(every_layer(), multi_label=True, backend=backend)
    model.load_state_dict(net.state_dict())
    loss = torch.nn.BCEWithLogitsLoss()(net.double()(torch.tensor(x).double()), torch.tensor(labels).double())
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    assert resrun.Trainer(model, lr=0.5).step(x, labels) == pytest.approx(loss.item(), 1e-5)
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor, net.state_dict()[name].numpy(), 1e-4, 1e-6, err_msg=name)
