import re
from argparse import Namespace
from dataclasses import replace
from enum import Enum

import numpy as np
import pytest
from safetensors.numpy import save_file

import resrun
from resrun.data.images.preprocessing import Preprocessing
from resrun.models.sources import open_network
from tests.commands import call
from tests.models.test_checkpoints import STATE, saved

USUAL, HALVES = Preprocessing(), (0.5,) * 3
TIMM = dict.fromkeys(("img_size", "input_size", "crop_pct", "mean", "std", "gp", "bce_pos_weight"))
TIMM |= {"model": "resnet18", "interpolation": "", "train_interpolation": "random", "class_map": ""}
InterpolationMode = Enum("InterpolationMode", {"BICUBIC": "bicubic"}, module=__name__)


def timm(**arguments):
    return {"args": Namespace(**TIMM | arguments)}


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        (timm(), Preprocessing(224, 235, "crop", "bicubic")),
        (timm(model="resnet18.tv_in1k"), USUAL),
        (timm(model="resnet26t"), Preprocessing(256, 272, "crop", "bicubic")),
        (timm(img_size=288), Preprocessing(288, 303, "crop", "bicubic")),
        (timm(img_size=64, input_size=[3, 96, 96], crop_pct=1.0), Preprocessing(96, 96, "crop", "bicubic")),
        (
            timm(mean=[0.5], std=[0.5], interpolation="bilinear", crop_mode="squash"),
            Preprocessing(224, 235, "squash-crop", "bilinear", HALVES, HALVES),
        ),
        (
            {"args": Namespace(val_resize_size=232, val_crop_size=224, train_crop_size=176, interpolation="bicubic")},
            Preprocessing(224, 232, "crop", "bicubic"),
        ),
        ({"arch": "resnet18", "best_acc1": 70.0}, USUAL),
        ({"hyper_parameters": {"image_size": (112, 112)}}, Preprocessing(112, 128)),
        ({"hyper_parameters": {"image_size": 160, "crop_size": 128}}, Preprocessing(128, 160)),
        ({"hyper_parameters": {"input_size": 2048, "resize": True}}, USUAL),
        ({"cfg": {"data": {"resize": 64}}}, Preprocessing(64, 64)),
        ({"hparams": {"interpolation": InterpolationMode.BICUBIC}}, replace(USUAL, interpolation="bicubic")),
        ({"mean": [0.5, 0.4, 0.3], "std": (0.2, 0.2, 1)}, replace(USUAL, mean=(0.5, 0.4, 0.3), std=(0.2, 0.2, 1))),
        ({"args": {"mean": 0.5, "std": 0.25}}, replace(USUAL, mean=HALVES, std=(0.25,) * 3)),
        ({"mean": [127.5] * 3, "std": [127.5] * 3}, replace(USUAL, mean=HALVES, std=HALVES)),
        (
            {"mean": [104, 117, 123], "std": [1, 1, 1]},
            replace(USUAL, mean=(123 / 255, 117 / 255, 104 / 255), std=(1 / 255,) * 3, bgr=True),
        ),
        ({"mean": 0.93, "std": 0.01}, USUAL),
        ({"args": {"mean": 0.0, "std": 0.1}}, USUAL),
    ],
)
def test_a_scripts_arguments_are_used(beside, expected):
    assert open_network(saved(STATE, **beside)).preprocessing == expected
    assert open_network({"model": STATE, **beside}).preprocessing == expected


def test_arrays_and_metadata_are_read_too():
    expected = Preprocessing(112, 128, mean=HALVES, std=HALVES)
    save_file(STATE, "m.safetensors", {"img_size": "112", "mean": "[0.5, 0.5, 0.5]", "std": "(0.5, 0.5, 0.5)"})
    assert open_network("m.safetensors").preprocessing == expected
    arguments = {"img_size": 112, "mean": np.full((3, 1, 1), 0.5), "std": np.full(3, 0.5)}
    assert open_network({"model": STATE, "args": arguments}).preprocessing == expected


@pytest.mark.parametrize(
    ("beside", "advice", "options"),
    [
        ({"args": {"img_size": [256, 128]}}, "--image-size", {"image_size": 128}),
        ({"args": {"img_size": 64, "image_size": 96}}, "--image-size", {"image_size": 64}),
        ({"args": {"resize": 232}}, "--image-size 232 --resize 232", {"image_size": 232, "resize": 232}),
        ({"mean": [90, 100, 140], "std": [50, 50, 50]}, "--mean and --std", {"mean": 0.4, "std": 0.2}),
        ({"mean": 0.6, "std": 0.2}, "--mean and --std", {"mean": 0.6, "std": 0.2}),
    ],
)
def test_what_is_not_clear_is_refused_until_an_option_says_it(beside, advice, options, pictures):
    with pytest.raises(resrun.Error, match=re.escape(advice)):
        resrun.load(source := saved(STATE, **beside))
    assert len(resrun.load(source, **options).classify(pictures)) == 5
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert advice in call("classify", pictures, "--model", source).err
    assert call("classify", pictures, "--model", source, *flags).status == 0


@pytest.mark.parametrize("arguments", [{"gp": "max"}, {"model_kwargs": {"output_stride": 8}}])
def test_layers_that_we_do_not_build_are_refused(arguments):
    with pytest.raises(resrun.Error, match=r"does not build.*ONNX"):
        resrun.load(saved(STATE, **timm(**arguments)))
