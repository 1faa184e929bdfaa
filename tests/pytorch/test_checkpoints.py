import argparse

import numpy as np
import pytest

import resrun
from resrun.models.formats.table import open_tensors
from tests.graphs import assert_close
from tests.models.formats.torch.writer import FORMATS
from tests.models.tiny import seeded_state

pytestmark = pytest.mark.pytorch


@pytest.fixture(params=["zip", "legacy"])
def save(request, torch, tmp_path):
    def save(value, **options):
        torch.save(value, tmp_path / "m.pth", _use_new_zipfile_serialization=request.param == "zip", **options)
        return tmp_path / "m.pth"

    yield save
    (tmp_path / "m.pth").unlink(missing_ok=True)


def assert_holds(tensors, state):
    assert list(tensors.layouts) == list(state)
    for name, tensor in state.items():
        assert tensors.layouts[name].dtype == str(tensor.dtype).removeprefix("torch.")
        np.testing.assert_array_equal(tensors.read(name).astype(float), tensor.detach().double().numpy(), strict=True)


@pytest.fixture(scope="module")
def wsl(torch, twin):
    """torch.hub's resnext101_32x8d_wsl is this architecture. Its weights here are seeded."""
    net, x = twin.load("resnext101_32x8d"), twin.photos(1)[0]
    with torch.no_grad():
        return net.state_dict(), x, net(torch.from_numpy(x)).numpy()


def test_the_wsl_resnext(save, wsl):
    state, x, expected = wsl
    assert state["layer1.0.conv2.weight"].shape == (256, 8, 3, 3)
    logits = resrun.load(save(state))(x)
    print(f"largest difference {abs(logits - expected).max():.1e}, largest logit {abs(expected).max():.1f}")
    assert_close(logits, expected, 1e-4)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


class Tagged:
    """Stands for a class of the user's own."""


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_kind_of_tensor(torch, save, protocol):
    flat, annotated = torch.randn(700_000), torch.randn(3)
    annotated.tag = Tagged()
    types = "half", "bfloat16", "double", "int32", "uint8", "bool", "uint16", "float8_e4m3fn"
    state = {name: (torch.rand(2, 3) * 9).to(getattr(torch, name)) for name in types} | {
        "weight": torch.nn.Parameter(torch.randn(4, 5).t()),
        "channels_last": torch.randn(300, 200, 3, 3).to(memory_format=torch.channels_last),
        "slice": flat[11:35].view(2, 3, 4),
        "column": flat.view(700, 1000)[5:, 3::400],
        "expanded": flat[:3].expand(2, 3),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(7),
        "annotated": annotated,
    }
    assert_holds(open_tensors(save(state, pickle_protocol=protocol)), state)


def test_a_training_checkpoint(torch, save):
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    average, optimiser = torch.optim.swa_utils.AveragedModel(net), torch.optim.Adam(net.parameters())
    net(torch.randn(5, 3)).square().sum().backward()
    optimiser.step()
    checkpoint = {
        "model_ema": average.state_dict(),
        "model": torch.nn.DataParallel(net).state_dict(),
        "optimizer": optimiser.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimiser, [3]),
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(4)).state_dict(),
        "whole": net,
        "args": argparse.Namespace(device=torch.device("cpu"), dtype=torch.half, best=np.float32(1), own=Tagged()),
        "random": (np.random.get_state(), torch.get_rng_state()),
        "sparse": torch.eye(3).to_sparse(),
    }
    assert_holds(open_tensors(path := save(checkpoint)), net.state_dict())
    assert_holds(open_tensors(checkpoint), net.state_dict())
    assert_holds(open_tensors(f"{path}#model_ema"), average.module.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_programs_say_how_to_export_their_weights(torch, save):
    net = torch.nn.Linear(3, 4)
    with pytest.raises(resrun.Error, match="whole pickled model"):
        resrun.load(path := save(net))
    torch.jit.script(net).save(path)
    with pytest.raises(resrun.Error, match="TorchScript"):
        resrun.load(path)
    assert_holds(open_tensors(save(torch.jit.load(path).state_dict())), net.state_dict())


@pytest.mark.parametrize("name", FORMATS)
def test_pytorch_reads_what_the_other_tests_write(torch, tmp_path, name):
    (tmp_path / "m.pth").write_bytes(FORMATS[name](seeded_state()))
    assert_holds(open_tensors(tmp_path / "m.pth"), torch.load(tmp_path / "m.pth", "cpu", weights_only=False))
