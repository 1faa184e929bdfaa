import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

import resrun
from tests.commands import call
from tests.models.test_input_statistics import STATE, pictures_of, statistics


def windows(x, side, stride):
    """Of channels-last images, without padding."""
    return sliding_window_view(x, (side, side), (1, 2))[:, ::stride, ::stride]


def trained(kernel, has_pool):
    state = STATE | {"conv1.weight": np.random.default_rng(0).standard_normal((32, 3, kernel, kernel))}
    x = pictures_of((0, 0, 0), 1.2).transpose(0, 2, 3, 1)
    y = np.tensordot(windows(x, kernel, 2 if kernel == 7 else 1), state["conv1.weight"], ([3, 4, 5], [1, 2, 3]))
    state |= statistics("bn1", y)
    x = np.maximum((y - y.mean((0, 1, 2))) / y.std((0, 1, 2)) * state["bn1.weight"] + state["bn1.bias"], 0)
    x = windows(x, 3, 2).max((4, 5)) if has_pool else x
    y = np.tensordot(windows(x, 3, 1), state["layer1.0.conv1.weight"], ([3, 4, 5], [1, 2, 3]))
    return state | statistics("layer1.0.bn1", y) | {"layer1.0.bn1.num_batches_tracked": np.array(1000)}


@pytest.mark.parametrize(("kernel", "has_pool"), [(7, True), (3, False)])
def test_a_usual_stem_needs_no_option(kernel, has_pool):
    assert len(resrun.load(trained(kernel, has_pool)).classes) == 3


def test_running_means_of_a_few_steps_show_nothing():
    state = trained(7, True) | {"layer1.0.bn1.num_batches_tracked": np.array(5)}
    state["layer1.0.bn1.running_mean"] *= 1 - 0.9**5
    assert len(resrun.load(state).classes) == 3


@pytest.mark.parametrize(("kernel", "has_pool", "word"), [(7, False, "no-max-pool"), (3, True, "max-pool")])
def test_a_missing_or_extra_pool_is_refused_until_the_variant_says_it(kernel, has_pool, word, pictures):
    save_file(trained(kernel, has_pool), "m.safetensors")
    with pytest.raises(resrun.Error, match=f"a stem {'with' if has_pool else 'without'} one.*--variant {word}"):
        resrun.load("m.safetensors")
    assert f"--variant {word}" in call("classify", pictures, "--model", "m.safetensors").err
    assert call("classify", pictures, "--model", "m.safetensors", "--variant", word).status == 0
    assert resrun.load("m.safetensors", variant=word).features(np.ones((1, 3, 32, 32)), "layer1").shape[2] == 16
