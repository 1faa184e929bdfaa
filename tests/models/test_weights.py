import numpy as np
import pytest
from safetensors.numpy import save_file

from resrun.errors import ModelError
from resrun.models.sources import open_network
from tests.models.tiny import assert_same_weights, seeded_state


@pytest.fixture(params=["file", "state dict"])
def load(request, tmp_path):
    def load(state):
        if request.param == "state dict":
            return open_network(state).weights
        save_file(state, tmp_path / "m.safetensors")
        return open_network(tmp_path / "m.safetensors").weights

    return load


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats_become_float32(load, dtype):
    state = {name: tensor.astype(dtype) for name, tensor in seeded_state().items()}
    assert_same_weights(load(state), {name: state[name].astype(old.dtype) for name, old in seeded_state().items()})


def test_absent_counters_are_zero(load):
    state = {name: tensor for name, tensor in seeded_state().items() if tensor.ndim}
    assert_same_weights(load(state), dict.fromkeys(seeded_state(), np.zeros((), np.int64)) | state)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fc.bias", np.nan, "fc.bias holds NaN or infinity"),
        ("fc.bias", -np.inf, "fc.bias holds NaN or infinity"),
        ("fc.bias", 1e300, "fc.bias holds NaN or infinity"),
        ("bn1.running_var", -1, "bn1.running_var holds a negative variance"),
    ],
)
def test_a_damaged_tensor_is_named(load, name, value, message):
    state = seeded_state()
    state[name] = state[name].astype(np.float64)
    state[name][1] = value
    with pytest.raises(ModelError, match=message):
        load(state)[name]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layer2.0.bn1.bias", None, "lacks layer2.0.bn1.bias"),
        ("layer2.0.bn1.bias", np.zeros(5, np.float32), r"has shape \(5,\), where the network needs \(8,\)"),
        ("layer2.0.bn1.bias", np.zeros(8, np.int32), "holds int32"),
        ("conv1.scale", np.zeros(4, np.float32), "no layer uses: conv1.scale"),
        ("layer1.3.conv1.weight", np.zeros(4, np.float32), "no layer uses: layer1.3.conv1.weight"),
    ],
)
def test_layouts_are_checked_on_opening(load, name, tensor, message):
    state = {key: value for key, value in (seeded_state() | {name: tensor}).items() if value is not None}
    with pytest.raises(ModelError, match=message):
        load(state)


def test_a_state_dict_is_copied_whatever_its_strides():
    state = {name: tensor.copy(order="F") for name, tensor in seeded_state().items()}
    weights = open_network(state).weights
    for tensor in state.values():
        tensor.fill(0)
    assert_same_weights(weights, seeded_state())


@pytest.mark.pytorch
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_pytorch_tensors_are_copied(dtype):
    import torch

    state = {name: torch.from_numpy(tensor) for name, tensor in seeded_state().items()}
    state |= {
        name: torch.nn.Parameter(tensor.to(getattr(torch, dtype))) for name, tensor in state.items() if tensor.ndim
    }
    expected = {
        name: (tensor.detach().float() if tensor.ndim else tensor).numpy().copy() for name, tensor in state.items()
    }
    weights = open_network(state).weights
    state["fc.bias"].data.zero_()
    assert_same_weights(weights, expected)
