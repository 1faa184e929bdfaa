from dataclasses import replace

import numpy as np
import pytest

from resrun.training.freezing import what_learns
from resrun.training.recipe import Recipe
from tests.models.tiny import tiny_network


@pytest.mark.parametrize("updates", [1, 2, 7, 200])
def test_the_rate_rises_to_its_peak_then_falls_and_is_never_zero(updates):
    recipe = Recipe.from_choices({"model": "m", "lr": 0.5}, 100)
    rates = np.array([recipe.sgd(update, updates).lr for update in range(updates)])
    peak = rates.argmax()
    assert (rates[peak], rates.min() > 0, peak <= updates // 5) == (0.5, True, True)
    assert (np.diff(rates[: peak + 1]) > 0).all()
    assert (np.diff(rates[peak:]) < 0).all()


def test_the_default_rate_follows_the_square_of_the_weights_scale():
    network, recipe = tiny_network(), Recipe.from_choices({"model": "m"}, 100)
    smaller = replace(network, weights={name: tensor / 10 for name, tensor in network.weights.items()})
    assert recipe.with_rate_for(network).lr == pytest.approx(100 * recipe.with_rate_for(smaller).lr)


def test_rates_fall_by_stage():
    rates = what_learns(tiny_network().graph, None, True, layer_decay=0.5).rates
    names = "layer2.0.conv1.weight", "layer2.0.bn1.bias", "layer1.1.conv3.weight", "conv1.weight", "fc.weight"
    assert [rates[name] for name in names] == [1, 0.5, 0.5, 0.25, 0.25]
