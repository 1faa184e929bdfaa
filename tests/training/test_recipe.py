from dataclasses import replace

import numpy as np
import pytest

import resrun
from resrun import UsageError, nn
from resrun.models.families.resnet import ResNetSpec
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
    assert recipe.with_rate_for(network, 10).lr == pytest.approx(100 * recipe.with_rate_for(smaller, 10).lr)


def test_rates_fall_by_stage():
    rates = what_learns(tiny_network(), None, True, layer_decay=0.5).rates
    names = "layer2.0.conv1.weight", "layer2.0.bn1.bias", "layer1.1.conv3.weight", "conv1.weight", "fc.weight"
    assert [rates[name] for name in names] == [1, 0.5, 0.5, 0.25, 0.25]


def test_the_default_rate_falls_as_a_sharp_head_grows():
    network, recipe = tiny_network(), Recipe.from_choices({"model": "m"}, 100)
    weights = (network.weights | {"fc.weight": scale * network.weights["fc.weight"]} for scale in (0, 0.1, 100, 1000))
    flat, gentle, sharp, sharper = (recipe.with_rate_for(replace(network, weights=each), 10).lr for each in weights)
    assert flat == gentle > sharp == pytest.approx(100 * sharper)


def test_a_larger_batch_does_not_raise_the_default_rate_and_a_short_run_lowers_it():
    def rate(steps, **choices):
        return Recipe.from_choices({"model": "m", "epochs": 10, **choices}, 100).with_rate_for(tiny_network(), steps).lr

    assert rate(20) == rate(20, batch_size=128) == rate(2000) > 3 * rate(1)


def test_the_default_rate_falls_in_proportion_to_depth():
    def rate(blocks):
        graph = ResNetSpec("basic", (blocks,), stem_width=4).graph(3)
        weights = {name: np.ones(shape, np.float32) for name, shape in graph.parameters.items()}
        network = replace(tiny_network(), graph=graph, weights=weights)
        return Recipe.from_choices({"model": "m"}, 100).with_rate_for(network, 10).lr

    assert rate(4) == rate(9) == pytest.approx(rate(37) * 75 / 20)


def test_a_convolution_with_no_batch_norm_learns_at_a_rate_for_its_scale():
    layers = nn.Conv2d(3, 2, 1), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1), nn.Flatten()
    network, recipe = (
        resrun.create(nn.Sequential(*layers), image_size=1)._session.network,
        Recipe.from_choices({"model": "m"}, 100),
    )
    for name, value in ("0.weight", 1), ("1.weight", 2), ("3.weight", 6):
        network.weights[name].fill(value)
    assert recipe.with_weight_rates_for(network).weight_rates == pytest.approx({"0.weight": 3 / 72, "3.weight": 1})
    assert recipe.with_weight_rates_for(tiny_network()).weight_rates == {}


def test_without_a_resnets_names_a_stage_starts_where_the_map_shrinks():
    convs = [nn.Conv2d(3, 3, 1, stride) for stride in (2, 1, 2, 1)]
    net = nn.Sequential(*convs, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3, 2))
    network = resrun.create(net)._session.network
    rates = what_learns(network, None, True, layer_decay=0.5).rates
    assert [rates[f"{layer}.weight"] for layer in (0, 1, 2, 3, 6)] == [0.5, 0.5, 1, 1, 0.0625]
    assert {name.partition(".")[0] for name in what_learns(network, "layer3", True).rates} == {"2", "3", "6"}
    with pytest.raises(UsageError, match="no stage layer1, only layer3, layer4"):
        what_learns(network, "layer1", True)
