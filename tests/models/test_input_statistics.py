import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

import resrun
from resrun.data.images.preprocessing import Preprocessing
from resrun.models.families.resnet import ResNetSpec
from resrun.models.input_statistics import input_statistics
from resrun.models.sources import open_network
from tests.commands import call
from tests.hub_models import HUB_MODELS, pretrained
from tests.models.tiny import seeded_state

USUAL, BYTE = Preprocessing(), 1 / 255
STATE = seeded_state(ResNetSpec("basic", (1,), stem_width=32))
CONVENTIONS = {"0 to 1": (0, 1), "-1 to 1": (0.5, 0.5), "0 to 255": (0, BYTE)}


def pictures_of(colour, deviation):
    """Smooth, as photos are, with this mean colour and deviation. (N, 3, H, W)."""
    random = np.random.default_rng(0)
    field = (
        (random.standard_normal((24, 1, 32, 32)) + 0.3 * random.standard_normal((24, 3, 32, 32))).cumsum(2).cumsum(3)
    )
    field -= field.mean((0, 2, 3), keepdims=True)
    return field / field.std() * deviation + np.reshape(colour, (3, 1, 1))


def trained_on(pixels, mean, std, bgr=False):
    """With the statistics that BatchNorm would gather."""
    x = ((pixels - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1)))[:, :: -1 if bgr else 1]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (3, 3), (3, 3)], "edge"), (7, 7), (2, 3))
    y = np.tensordot(windows, STATE["conv1.weight"].astype(np.float64), ([1, 4, 5], [1, 2, 3]))
    return STATE | statistics("bn1", y)


def statistics(norm, y):
    return {f"{norm}.running_mean": y.mean((0, 1, 2)), f"{norm}.running_var": y.var((0, 1, 2))}


@pytest.mark.parametrize(
    ("colour", "deviation"),
    [
        (USUAL.mean, 0.27),
        ((0.08, 0.07, 0.06), 0.06),
        ((0.23, 0.22, 0.2), 0.13),
        ((0.88, 0.87, 0.85), 0.08),
        ((0.76, 0.55, 0.57), 0.15),
        ((0.5, 0.5, 0.5), 0.09),
    ],
    ids=["photos", "night", "dark", "bright", "skin", "flat grey"],
)
def test_a_fine_tune_keeps_torchvisions_preprocessing(colour, deviation):
    assert open_network(trained_on(pictures_of(colour, deviation), USUAL.mean, USUAL.std)).preprocessing == USUAL


def test_fresh_weights_show_nothing():
    for state in resrun.create("resnet18").state_dict(), STATE:
        network = open_network(state)
        assert (input_statistics(network.graph, network.weights), network.preprocessing) == (None, USUAL)


@pytest.mark.parametrize("name", HUB_MODELS)
def test_real_weights_show_imagenets_photos(name):
    network = pretrained(name)
    seen = input_statistics(network.graph, network.weights)
    assert (*seen.mean, seen.deviation) == pytest.approx((0, 0, 0, 1.2), abs=0.1)
    assert open_network(dict(network.weights)).preprocessing == USUAL


@pytest.mark.parametrize("name", HUB_MODELS[:2])
def test_a_new_stem_under_old_statistics_shows_nothing(name):
    state, random = dict(pretrained(name).weights), np.random.default_rng(0)
    stems = [random.uniform(-0.14, 0.14, (64, *shape)) for shape in ((1, 7, 7), (3, 3, 3))]
    for stem in *stems, state["conv1.weight"].sum(1, keepdims=True), state["conv1.weight"][..., 2:5, 2:5]:
        network = open_network(state | {"conv1.weight": stem})
        assert input_statistics(network.graph, network.weights) is None


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_imagenets_colours_settle_another_range(convention, caplog):
    caplog.set_level("INFO", "resrun")
    mean, std = CONVENTIONS[convention]
    found = open_network(trained_on(pictures_of(USUAL.mean, 0.27), mean, std)).preprocessing
    assert (found.mean, found.std, found.bgr) == ((mean,) * 3, (std,) * 3, False)
    assert f"shows pixels from {convention}" in caplog.text


@pytest.mark.parametrize(
    ("words", "mean", "std", "bgr"),
    [(words, *values, False) for words, values in CONVENTIONS.items()]
    + [("as in Caffe", (0.485, 0.458, 0.408), BYTE, True)],
)
def test_other_colours_are_refused_with_the_options_for_each_reading(words, mean, std, bgr, pictures):
    save_file(trained_on(pictures_of((0.58, 0.45, 0.3), 0.25), mean, std, bgr), "m.safetensors")
    with pytest.raises(resrun.Error, match="--mean"):
        resrun.load("m.safetensors")
    resrun.load("m.safetensors", mean=mean, std=std, bgr=bgr).save("python.safetensors")
    advice = re.search(f"{words}, give ([^;\n]*)", call("classify", pictures, "--model", "m.safetensors").err)[1]
    assert call("export", "--model", "m.safetensors", *advice.split(), "--output", "command.safetensors").status == 0
    for name in "python.safetensors", "command.safetensors":
        found = open_network(name).preprocessing
        assert (*found.mean, *found.std, found.bgr) == pytest.approx((*np.resize(mean, 3), std, std, std, bgr), 1e-5)


def test_the_order_of_the_channels_settles_caffes():
    state = trained_on(pictures_of(USUAL.mean, 0.27), (0.485, 0.458, 0.408), BYTE, bgr=True)
    found = resrun.load(state, bgr=True)._session.network.preprocessing
    assert (found.mean, found.std, found.bgr) == ((0.485, 0.458, 0.408), (BYTE,) * 3, True)
