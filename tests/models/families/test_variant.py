import logging

import numpy as np
import pytest
from safetensors.numpy import save_file

import resrun
from tests.graphs import assert_close
from tests.models.families.recorded import IMAGES, cases, state_of
from tests.models.tiny import TIMM_CONFIG, seeded_state, write_folder

CASES = cases()


def assert_is(model, name):
    assert_close(model(IMAGES), np.array(CASES[name]["logits"]), 1e-4)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("resnetblur", TIMM_CONFIG | {"architecture": "resnetblur50"}),
        ("resnetaa", TIMM_CONFIG | {"architecture": "seresnextaa101d_32x8d"}),
        ("resnet_gn", TIMM_CONFIG | {"architecture": "resnet50_gn"}),
        ("regnety_sgn", TIMM_CONFIG | {"architecture": "regnety_040_sgn"}),
        ("seresnet_silu", TIMM_CONFIG | {"model_args": {"act_layer": "silu"}}),
        ("transformers_resnet", {"model_type": "resnet", "downsample_in_bottleneck": True}),
        ("transformers_regnety", {"model_type": "regnet", "downsample_in_first_stage": True}),
    ],
)
def test_a_config_gives_the_variant(name, config, tmp_path, caplog):
    assert_is(resrun.load(write_folder(tmp_path / "m", state_of(CASES[name]), config=config)), name)
    assert not caplog.records


def test_a_files_name_gives_it_unless_the_option_does(tmp_path, caplog):
    save_file(state_of(CASES["resnetblur"]), path := tmp_path / "ResNetBlur50-84f4748f.safetensors")
    with caplog.at_level(logging.INFO, "resrun"):
        assert_is(resrun.load(path), "resnetblur")
        assert "by its name, it is the variant blur-pool" in caplog.text
        plain = resrun.load(state_of(CASES["resnetblur"]))
        assert "usual activation, strides and pools. --variant takes plain, silu, blur-pool" in caplog.text
    np.testing.assert_array_equal(resrun.load(path, variant="plain")(IMAGES), plain(IMAGES))


@pytest.mark.parametrize("name", ["resnet18_distilled_from_resnetblur50", "resnet18_gn0.1"])
def test_only_the_first_whole_name_counts(name, tmp_path):
    save_file(state_of(CASES["ecaresnet"]), path := tmp_path / f"{name}.safetensors")
    assert_is(resrun.load(path), "ecaresnet")


def test_a_guess_gets_a_warning(caplog):
    resrun.load(state_of(CASES["bit"]))
    assert "is taken for the variant bit" in caplog.text


@pytest.mark.parametrize(
    ("name", "variant", "message"),
    [
        ("resnet_gn", None, "as in --variant groups=32"),
        ("resnet_gn", "groups=7", "do not divide by 7"),
        ("regnetx", "groups=4", "it has BatchNorm"),
        ("regnetx", "blur-pool", "has no variant blur-pool. --variant takes plain, silu"),
        ("regnetx", "groups=0", "one or more of plain"),
        ("regnetx", "groups=N", "one or more of plain"),
        ("regnetx", "", "one or more of plain"),
        ("resnetaa", "avg-pool blur-pool", "contradict"),
    ],
)
def test_a_variant_that_cannot_be_is_refused(name, variant, message):
    with pytest.raises(resrun.Error, match=message):
        resrun.load(state_of(CASES[name]), variant=variant)


def test_a_saved_model_takes_none(tmp_path):
    resrun.load(seeded_state()).save(tmp_path / "m.safetensors")
    with pytest.raises(resrun.Error, match="describes its own layers"):
        resrun.load(tmp_path / "m.safetensors", variant="silu")


def test_a_detector_opens_as_its_backbone(tmp_path):
    body = {name: tensor for name, tensor in seeded_state().items() if not name.startswith("fc.")}
    rest = "model.encoder.layers.0.self_attn.k_proj", "model.query_position_embeddings", "bbox_predictor.layers.0"
    state = {f"model.backbone.conv_encoder.model.{name}": tensor for name, tensor in body.items()}
    state |= {f"{name}.weight": np.ones((4, 32), np.float32) for name in (*rest, "class_labels_classifier")}
    config = {"model_type": "detr", "backbone": "resnet50", "id2label": {"0": "N/A"}}
    model = resrun.load(write_folder(tmp_path / "detr", state, config=config))
    assert not model.classes
    np.testing.assert_array_equal(model.features(IMAGES, "layer2"), resrun.load(body).features(IMAGES, "layer2"))
