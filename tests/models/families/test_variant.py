import logging
from argparse import Namespace
from statistics import NormalDist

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
        ("convnext", TIMM_CONFIG | {"architecture": "convnext_tiny", "model_args": {"act_layer": "gelu"}}),
        ("convnext", TIMM_CONFIG | {"architecture": "convnext_tiny", "model_args": {"head_init_scale": 0.001}}),
        ("efficientnet", TIMM_CONFIG | {"architecture": "tinynet_e"}),
        ("tf_efficientnet_lite", TIMM_CONFIG | {"architecture": "tf_efficientnet_lite2"}),
        ("transformers_convnextv2", {"model_type": "convnextv2", "hidden_act": "gelu", "layer_norm_eps": 1e-12}),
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


def test_the_variant_that_the_tensors_imply_is_logged(caplog):
    caplog.set_level(logging.INFO, "resrun")
    resrun.load(state_of(CASES["bit"]))
    assert "by its tensors, it is the variant bit" in caplog.text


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


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("resnetblur", {"arch": "resnetblur50"}),
        ("resnetblur", {"args": Namespace(model="hf-hub:timm/resnetblur50.bt_in1k")}),
        ("resnetaa", {"hyper_parameters": {"model_name": "resnetaa50"}}),
        ("resnet_gn", {"args": {"arch": "resnet50_gn"}}),
        ("seresnet_silu", {"args": Namespace(model="seresnet50", model_kwargs={"act_layer": "silu"})}),
        ("transformers_resnet", {"meta": {"cfg": "backbone=dict(type='ResNet', style='caffe')"}}),
        ("ecaresnet", {"arch": "my_network"}),
        ("tf_efficientnetv2", {"args": Namespace(model="tf_efficientnetv2_s.in21k", bn_eps=1e-3)}),
        ("torchvision_mobilenetv2", {"arch": "student_of_tf_efficientnet_b0"}),
        ("mobilenetv4", {"arch": "tf_efficientnet_b4_to_mobilenetv4_conv_small"}),
    ],
)
def test_a_checkpoints_arguments_give_it(name, beside):
    assert_is(resrun.load({"state_dict": state_of(CASES[name]), **beside}), name)


@pytest.mark.parametrize(("kernel", "word", "side"), [(7, "no-max-pool", 16), (3, "max-pool", 16)])
def test_a_max_pool_may_be_missing_or_extra(kernel, word, side, tmp_path):
    state = seeded_state() | {"conv1.weight": np.random.default_rng(0).standard_normal((4, 3, kernel, kernel), "f")}
    x, setting = np.ones((1, 3, 32, 32), np.float32), {"maxpool1": word == "max-pool"}
    assert resrun.load(state).features(x, "layer1").shape[2] != side
    for model in (
        resrun.load(state, variant=word),
        resrun.load({"state_dict": state, "hyper_parameters": setting}),
        resrun.load(write_folder(tmp_path / "m", state, config=TIMM_CONFIG | {"model_args": setting})),
    ):
        assert model.features(x, "layer1").shape[2] == side


@pytest.mark.parametrize(
    ("name", "architecture", "setting"),
    [
        ("efficientnet", "efficientnet_b0", {"act_layer": "relu"}),
        ("efficientnet", "efficientnet_b0", {"bn_eps": 1e-3}),
        ("efficientnet", "efficientnet_b0", {"pad_type": "same"}),
        ("convnext", "convnext_tiny", {"act_layer": "relu"}),
        ("convnext", "convnext_tiny", {"norm_eps": 1e-5}),
    ],
)
def test_a_setting_that_is_not_built_is_refused(name, architecture, setting, tmp_path):
    state, config = state_of(CASES[name]), TIMM_CONFIG | {"architecture": architecture, "model_args": setting}
    for source in write_folder(tmp_path / "m", state, config=config), {"model": state, "arch": architecture} | setting:
        with pytest.raises(resrun.Error, match=rf"{next(iter(setting))}.*torch\.onnx\.export"):
            resrun.load(source)


def test_a_convnexts_hidden_layer_keeps_its_gelu():
    state = {key: tensor for key, tensor in state_of(CASES["convnext"]).items() if not key.startswith("head.fc")}
    features = resrun.load(state, variant="silu").features(IMAGES).mean((2, 3), np.float64)
    normal = (features - features.mean(1, keepdims=True)) / np.sqrt(features.var(1, keepdims=True) + 1e-6)
    hidden = normal * state["head.norm.weight"] + state["head.norm.bias"]
    state |= {f"head.{name}.weight": np.eye(hidden.shape[1], dtype=np.float32) for name in ("pre_logits.fc", "fc")}
    assert_close(resrun.load(state, variant="silu")(IMAGES), hidden * np.vectorize(NormalDist().cdf)(hidden), 1e-4)


def test_an_unclear_efficientnet_is_offered_every_reading():
    with pytest.raises(resrun.Error, match=r"--variant plain .* --variant tensorflow .* --variant blur-pool"):
        resrun.load(state_of(CASES["efficientnet"]))
    assert resrun.load(state_of(CASES["efficientnet"]), variant="blur-pool")(IMAGES).shape == (4, 3)


def test_a_config_beside_another_design_is_not_used(tmp_path):
    config = TIMM_CONFIG | {"architecture": "tf_efficientnet_b0", "num_classes": 3}
    folder = write_folder(tmp_path / "m", state_of(CASES["efficientnet"]), config=config)
    save_file(state_of(CASES["mobilenetv4"]), folder / "other.safetensors")
    assert_is(resrun.load(folder / "other.safetensors"), "mobilenetv4")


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
