import pytest

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.models.sources import open_network
from tests.models.tiny import TIMM_CONFIG, seeded_state, write_folder

TRANSFORMERS = {"model_type": "resnet", "id2label": {"2": "c", "0": "a", "1": "b"}}
HALVES = (0.5, 0.5, 0.5)


@pytest.fixture
def load(tmp_path):
    return lambda **configs: open_network(write_folder(tmp_path, seeded_state(), **configs))


def timm_with(**settings):
    return TIMM_CONFIG | {"pretrained_cfg": TIMM_CONFIG["pretrained_cfg"] | settings}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TIMM_CONFIG, Preprocessing(160, 168, "crop", "bicubic")),
        (timm_with(crop_mode="squash", crop_pct=1.0), Preprocessing(160, 160, "squash", "bicubic")),
        (timm_with(crop_mode="squash"), Preprocessing(160, 168, "squash-crop", "bicubic")),
        (timm_with(crop_mode="border"), Preprocessing(160, 168, "border", "bicubic")),
        (timm_with(mean=HALVES, std=HALVES), Preprocessing(160, 168, "crop", "bicubic", HALVES, HALVES)),
        ({"architecture": "resnet50", "input_size": [3, 224, 224], "interpolation": "bilinear"}, Preprocessing()),
    ],
)
def test_timm_preprocessing(load, config, expected):
    assert load(config=config).preprocessing == expected


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 224}, Preprocessing(224, 256, "crop", "bicubic", HALVES, HALVES)),
        (
            {"size": {"shortest_edge": 384}, "resample": 2},
            Preprocessing(384, 384, "squash", "bilinear", HALVES, HALVES),
        ),
        (
            {"size": 100, "crop_pct": 0.9, "do_normalize": False},
            Preprocessing(100, 111, "crop", "bicubic", (0, 0, 0), (1, 1, 1)),
        ),
    ],
)
def test_transformers_preprocessing(load, processor, expected):
    assert load(config=TRANSFORMERS, preprocessor_config=processor).preprocessing == expected


@pytest.mark.parametrize(
    "config",
    [
        TRANSFORMERS,
        {"architecture": "resnet18", "label_names": ["a", "b", "c"]},
        TIMM_CONFIG | {"label_names": ["a", "b", "c"], "label_descriptions": {"a": "the first letter"}},
        TIMM_CONFIG | {"label_names": ["a", "n00000001", "c"], "label_descriptions": {"n00000001": "b"}},
    ],
)
def test_class_names_come_from_the_config(load, config):
    assert load(config=config).classes == ("a", "b", "c")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TIMM_CONFIG | {"architecture": "skresnet18"}, "skresnet18"),
        (TIMM_CONFIG | {"architecture": "resnet50_gn"}, "it has BatchNorm"),
        (TIMM_CONFIG | {"architecture": "resnetv2_50d", "model_args": {"avg_down": False}}, "avg_down"),
        (TIMM_CONFIG | {"global_pool": "max"}, "global_pool"),
        (TIMM_CONFIG | {"model_args": {"act_layer": "mish"}}, "act_layer"),
        (TIMM_CONFIG | {"model_args": {"output_stride": 8}}, "output_stride"),
        (TIMM_CONFIG | {"model_args": {"aa_layer": "avg"}}, "aa_layer"),
        (TIMM_CONFIG | {"label_names": ["a"]}, "names 1 classes"),
        (timm_with(input_size=[3, 224, 112]), "input_size"),
        (timm_with(crop_pct="most"), "crop_pct"),
        (timm_with(std=[0, 1, 1]), "std"),
        (timm_with(interpolation=["bicubic"]), "interpolation"),
        (TRANSFORMERS | {"model_type": "vit"}, "model type is vit"),
        (TRANSFORMERS | {"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "detr", "dilation": True}, "dilation"),
        (TRANSFORMERS | {"downsample_in_first_stage": True}, "downsample_in_first_stage"),
        (TRANSFORMERS | {"id2label": {"0": "a", "1": "b", "5": "c"}}, "entry 2 of id2label"),
        ([], "not a JSON object"),
    ],
)
def test_what_only_the_config_tells_is_refused(load, config, message):
    with pytest.raises(ModelError, match=f"cannot load .*: .*{message}"):
        load(config=config)


@pytest.mark.parametrize("processor", [{"do_rescale": False}, {"image_processor_type": "ViTImageProcessor"}])
def test_other_processors_are_refused(load, processor):
    with pytest.raises(ModelError, match=r"do_rescale|ViTImageProcessor"):
        load(config=TRANSFORMERS, preprocessor_config=processor)


@pytest.mark.parametrize(
    "labels",
    [
        {"label_names": ["a", "b", "c"]},
        {"id2label": dict(enumerate("abc"))},
        {"id2label": dict(enumerate("abc")), "label_names": ["tench"] * 1000},
        {"id2label": {index: f"LABEL_{index}" for index in range(3)}, "label_names": ["a", "b", "c"]},
    ],
)
def test_timms_wrapper_in_transformers_keeps_its_sigmoids_and_names(tmp_path, labels):
    config = TIMM_CONFIG | labels | {"model_type": "timm_wrapper", "problem_type": "multi_label_classification"}
    state = {f"timm_model.{name}": tensor for name, tensor in seeded_state().items()}
    network = open_network(write_folder(tmp_path, state, config=config))
    assert (network.task.name, network.classes, network.preprocessing.size) == ("multi-label", ("a", "b", "c"), 160)


def test_training_settings_and_unrelated_configs_do_no_harm(load):
    assert load(config=TIMM_CONFIG | {"model_args": {"drop_path_rate": 0.1}}).preprocessing.size == 160
    assert load(config={"learning_rate": 0.1}).preprocessing == Preprocessing()


def test_a_non_commercial_licence_is_announced(load, caplog):
    load(config=timm_with(license="cc-by-nc-4.0"))
    assert "non-commercial" in caplog.text
