import logging
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError, UsageError
from resrun.models.families.table import MODELS
from resrun.models.formats import hub
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from tests.hub_models import pretrained
from tests.models.formats.torch.writer import zip_format
from tests.models.tiny import TIMM_CONFIG, assert_same_weights, seeded_state, tiny_network, write_folder


def test_a_bare_state_dict_gets_torchvisions_preprocessing(caplog):
    caplog.set_level(logging.INFO, "resrun")
    network = open_network(seeded_state())
    assert (network.classes, network.preprocessing) == (("0", "1", "2"), Preprocessing())
    assert "torchvision's" in caplog.text
    assert open_network(seeded_state(classes=1000)).classes[892] == "wall clock"


def test_a_config_of_another_network_applies_to_model_safetensors_only(tmp_path):
    write_folder(tmp_path, seeded_state(), config=TIMM_CONFIG)
    save_file(seeded_state(), tmp_path / "other.safetensors")
    sizes = [
        open_network(tmp_path / name).preprocessing.size for name in ("", "model.safetensors", "other.safetensors")
    ]
    assert sizes == [160, 160, 224]
    save_network(tiny_network(), tmp_path / "model.safetensors")
    assert open_network(tmp_path).preprocessing.size == 32


@pytest.mark.parametrize(
    ("config", "fits"),
    [
        (TIMM_CONFIG | {"label_names": ["a", "b", "c"]}, True),
        (TIMM_CONFIG | {"label_names": ["a", "b"]}, False),
        (TIMM_CONFIG | {"num_classes": 1000}, False),
        (TIMM_CONFIG | {"architecture": "resnet34"}, False),
        (TIMM_CONFIG | {"architecture": "regnety_004"}, False),
        (TIMM_CONFIG | {"architecture": "vit_base_patch16_224"}, False),
        ({"model_type": "resnet", "depths": [2, 2, 2, 2], "id2label": dict(enumerate("abc"))}, True),
        ({"model_type": "resnet", "depths": [3, 4, 6, 3], "id2label": dict(enumerate("abc"))}, False),
        ({"model_type": "bert"}, False),
        ([], False),
    ],
)
def test_a_config_beside_renamed_weights_is_used_if_it_fits(tmp_path, config, fits):
    folder = write_folder(tmp_path / "run", resnet18_state(), config=config, preprocessor_config={"size": 160})
    network = open_network((folder / "model.safetensors").rename(folder / "best.safetensors"))
    assert (network.classes, network.preprocessing.size) == ((tuple("abc"), 160) if fits else (tuple("012"), 224))


@cache
def resnet18_state():
    return seeded_state(MODELS["resnet18"].spec)


def test_a_folder_falls_back_on_pytorch_model_bin(tmp_path):
    write_folder(tmp_path, seeded_state(), config=TIMM_CONFIG | {"architecture": "resnext50d_32x4d"})
    (tmp_path / "pytorch_model.bin").write_bytes(zip_format(seeded_state(seed=1)))
    assert_same_weights(open_network(tmp_path).weights, seeded_state())
    (tmp_path / "model.safetensors").unlink()
    assert_same_weights(open_network(tmp_path).weights, seeded_state(seed=1))
    assert open_network(tmp_path).preprocessing.size == 160


def test_a_key_follows_a_relative_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.pth").write_bytes(zip_format({"model": seeded_state(), "ema": seeded_state(seed=1)}))
    assert_same_weights(open_network("run.pth#ema").weights, seeded_state(seed=1))


def test_a_local_folder_comes_before_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    write_folder(tmp_path / "runs/best", seeded_state())
    assert_same_weights(open_network("runs/best").weights, seeded_state())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("resnet51", "Did you mean"),
        ("", "no model is named"),
        ("model.safetensors", "No such file"),
        ("runs/model.safetensors", "No such file"),
        ("./resnet50", "No such file"),
        (".", "has no model.safetensors.*it holds best.pth"),
        ({"state_dict": {}, "epoch": 3}, "no state dict: its keys are epoch, state_dict"),
    ],
)
def test_a_wrong_source_needs_no_network(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(hub, "fetch")
    (tmp_path / "best.pth").touch()
    with pytest.raises(ModelError, match=message):
        open_network(source)


def test_a_wrong_type_is_the_callers_mistake():
    with pytest.raises(UsageError, match="not int"):
        open_network(50)


def test_a_local_model_imports_no_hub_client(tmp_path):
    script = """
import sys
from resrun.models.sources import open_network
open_network(sys.argv[1])
assert not {"huggingface_hub", "ml_dtypes", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, write_folder(tmp_path, seeded_state())], check=True)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_timm_weights(name):
    network = pretrained(name)
    assert (network.name, network.classes[892]) == (name, "wall clock")
    assert network.preprocessing == Preprocessing(224, 235, "crop", "bicubic")
    assert network.graph == MODELS[name].spec.graph(1000)
    assert_same_weights(network.weights, load_file(hub.fetch(MODELS[name].hub_id, "model.safetensors")))


def test_transformers_weights():
    network = pretrained("microsoft/resnet-50")
    assert network.classes[0] == "tench, Tinca tinca"
    assert network.preprocessing == Preprocessing(224, 256, "crop", "bicubic")
    assert network.graph == MODELS["resnet50"].spec.graph(1000)
    stored = load_file(hub.fetch("microsoft/resnet-50", "model.safetensors"))
    expected = stored["resnet.encoder.stages.2.layers.4.layer.1.convolution.weight"]
    np.testing.assert_array_equal(network.weights["layer3.4.conv2.weight"], expected)
