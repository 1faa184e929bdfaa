from dataclasses import replace

import numpy as np
import pytest

import resrun
from resrun import UsageError, nn
from resrun.graph.layer_ops import GlobalResponseNorm, LayerNorm, LayerScale
from resrun.models.families.resnet import ResNetSpec
from resrun.models.families.table import MODELS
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


def test_steps_are_in_proportion_to_each_layers_weights():
    network = tiny_network()
    rates = Recipe.from_choices({"model": "m"}, 100).with_relative_rates(network).weight_rates
    for layer in "conv1", "layer1.0.bn2", "fc":
        assert rates[f"{layer}.weight"] == pytest.approx(np.sqrt(np.mean(network.weights[f"{layer}.weight"] ** 2)))
    assert rates["fc.bias"] == rates["fc.weight"]


def test_rates_fall_by_stage():
    rates = what_learns(tiny_network(), None, True, layer_decay=0.5).rates
    names = "layer2.0.conv1.weight", "layer2.0.bn1.bias", "layer1.1.conv3.weight", "conv1.weight", "fc.weight"
    assert [rates[name] for name in names] == [1, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("op", [LayerNorm(), LayerScale(), GlobalResponseNorm()])
def test_a_gain_learns_as_batch_norm_does_and_can_leave_its_first_value(op):
    network, layer = tiny_network(), "layer2.0.bn1"
    roles = ("x", "weight") if op == LayerScale() else ("x", "weight", "bias")
    nodes = tuple(
        replace(node, op=op, inputs={role: node.inputs[role] for role in roles}) if node.name == layer else node
        for node in network.graph.nodes
    )
    recipe, weight = Recipe.from_choices({"model": "m"}, 100), f"{layer}.weight"
    for value, size in (0, 0.1), (1e-6, 0.1), (0.02, 0.02):
        weights = {**network.weights, weight: np.full_like(network.weights[weight], value)}
        changed = replace(network, graph=replace(network.graph, nodes=nodes), weights=weights)
        assert recipe.with_relative_rates(changed).learning(changed).rates[weight] == pytest.approx(0.5 * size)


def test_a_separable_convolution_counts_once():
    def rate(*block):
        layers = [nn.Conv2d(4, 4, 1, groups=groups) for _ in range(40) for groups in block]
        net = nn.Sequential(nn.Conv2d(3, 4, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
        return Recipe.from_choices({"model": "m"}, 100).for_graph(resrun.create(net)._session.network.graph, {}).lr

    assert rate(4, 1) == rate(1) > rate(2, 1) == rate(1, 1)


def test_without_batch_norm_its_flag_changes_nothing(stripes):
    net = nn.Sequential(nn.Conv2d(3, 12, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 2))
    job = {"data": stripes, "model": resrun.create(net, image_size=32), "epochs": 1}
    resrun.train(**job, freeze_bn=False, time_limit=0)
    resumed = resrun.train(**job, freeze_bn=False, resume=True)
    assert resumed.path.read_bytes() == resrun.train(**job).path.read_bytes()
    assert resrun.train(**job, from_scratch=True, freeze_bn=True).finished


def suited(depths, **choices):
    graph = ResNetSpec("basic", depths, stem_width=4).graph(3)
    return Recipe.from_choices({"model": "m", **choices}, 500).for_graph(graph, choices)


def test_the_default_rate_falls_in_proportion_to_depth():
    assert suited((2, 2, 2, 2)).relative_lr == pytest.approx(2 * suited((2, 2, 12, 2)).relative_lr)


def test_a_users_rate_gives_plain_sgd_in_every_layer():
    usual, plain = suited((1, 1, 1, 1)), suited((1, 1, 1, 1), lr=0.1)
    assert (usual.frozen, plain.frozen, plain.relative_lr, plain.lr) == ("layer1", None, None, 0.1)
    assert suited((1, 1, 1, 1), freeze="none").frozen is suited((1, 1)).frozen is None
    with pytest.raises(UsageError, match="give one"):
        suited((1,), lr=0.1, relative_lr=0.1)


@pytest.mark.parametrize(
    ("epochs", "full", "sizes"),
    [(1, 224, [224]), (5, 224, [160, 160, 160, 192, 224]), (3, 300, [224, 256, 300]), (2, 64, [64, 64])],
)
def test_images_grow_to_their_full_size(epochs, full, sizes):
    assert [suited((1,), epochs=epochs).size_in(epoch, full) for epoch in range(epochs)] == sizes


def test_without_a_resnets_names_a_stage_starts_where_the_map_shrinks():
    convs = [nn.Conv2d(3, 3, 1, stride) for stride in (2, 1, 2, 1)]
    net = nn.Sequential(*convs, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3, 2))
    network = resrun.create(net)._session.network
    rates = what_learns(network, None, True, layer_decay=0.5).rates
    assert [rates[f"{layer}.weight"] for layer in (0, 1, 2, 3, 6)] == [0.5, 0.5, 1, 1, 0.0625]
    assert {name.partition(".")[0] for name in what_learns(network, "layer3", True).rates} == {"2", "3", "6"}
    with pytest.raises(UsageError, match="no stage layer1, only layer3, layer4"):
        what_learns(network, "layer1", True)


def test_the_blend_falls_as_there_is_more_to_learn():
    recipe = Recipe.from_choices({"model": "m", "relative_lr": 0.001}, 500)
    cases = (500, 5), (500, 50), (5000, 5), (100_000, 5)
    assert [recipe.with_blend(*case).blend for case in cases] == [0.25, 0.05, 0.05, 0]
    assert Recipe.from_choices({"model": "m", "lr": 0.1}, 500).with_blend(500, 5).blend == 0


def test_patience_is_not_spent_on_small_images():
    assert Recipe.from_choices({"model": "m"}, 500).progressive
    assert not Recipe.from_choices({"model": "m", "patience": 2}, 500).progressive


def test_random_weights_are_not_blended_in():
    with pytest.raises(UsageError, match="leave out --blend"):
        Recipe.from_choices({"model": "m", "from_scratch": True, "blend": 0.5}, 500)


@pytest.mark.parametrize(("images", "epochs"), [(50, 20), (500, 10), (660, 7), (10**6, 5)])
def test_a_default_run_is_at_most_5000_images_long_within_the_limits_on_epochs(images, epochs):
    assert Recipe.from_choices({"model": "m"}, images).epochs == epochs


@pytest.mark.parametrize(
    ("name", "frozen", "epochs"), [("convnext_atto", "layer2", [20, 4, 3]), ("efficientnet_b0", "layer1", [20, 10, 5])]
)
def test_a_convnext_gets_a_shorter_run_on_fewer_stages(name, frozen, epochs):
    graph, counts = MODELS[name].spec.graph(3), (50, 500, 50_000)
    recipes = [Recipe.from_choices({"model": name}, n).for_graph(graph, {}).with_epochs(graph, n) for n in counts]
    assert [(recipe.frozen, recipe.epochs) for recipe in recipes] == [(frozen, each) for each in epochs]
