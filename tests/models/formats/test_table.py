import numpy as np
import pytest
from safetensors.numpy import save, save_file

from resrun.errors import ModelError, UsageError
from resrun.models.formats.table import open_tensors
from resrun.models.sources import open_network
from resrun.models.weights import TensorLayout
from tests.models.formats.torch.writer import zip_format
from tests.models.tiny import assert_same_weights, seeded_state

STATE = {"module.0.weight": np.arange(6, dtype=np.float16).reshape(2, 3)}


def test_every_source_gives_plain_names(tmp_path):
    (tmp_path / "a.bin").write_bytes(save(STATE))
    (tmp_path / "run#2").write_bytes(zip_format({"net": STATE}))
    for source in {"epoch": np.int64(1), "state_dict": STATE}, tmp_path / "a.bin", f"{tmp_path}/run#2#net":
        tensors = open_tensors(source)
        assert tensors.layouts == {"0.weight": TensorLayout((2, 3), "float16")}
        np.testing.assert_array_equal(tensors.read("0.weight"), STATE["module.0.weight"], strict=True)


def test_a_resnet_under_a_prefix_loads_from_memory_and_safetensors(tmp_path):
    state = {f"_orig_mod.{name}": tensor for name, tensor in seeded_state().items()}
    save_file(state, tmp_path / "m.safetensors")
    for source in {"model": state, "epoch": 3}, tmp_path / "m.safetensors":
        assert_same_weights(open_network(source).weights, seeded_state())


def test_wrong_sources(tmp_path):
    with pytest.raises(UsageError, match="not int"):
        open_tensors(3)
    for source, message in (tmp_path, "not a regular file"), (tmp_path / "m.pth", "No such file"):
        with pytest.raises(ModelError, match=message):
            open_tensors(source)
