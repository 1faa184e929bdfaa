import numpy as np
import pytest

import resrun
from resrun import nn
from tests.graphs import assert_close, seeded
from tests.nets import convnext_layers, every_layer

X = seeded({"x": (5, 3, 20, 20)})["x"]
LABELS = [0, 1, 2, 3, 1]


def test_tensors_have_pytorchs_names():
    body = nn.Sequential({"conv": nn.Conv2d(3, 4, 1, bias=False), "norm": nn.BatchNorm2d(4)})
    model = resrun.create(nn.Sequential(nn.Residual(body, nn.Conv2d(3, 4, 1)), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    norm = [f"0.body.norm.{n}" for n in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")]
    assert set(model.state_dict()) == {"0.body.conv.weight", *norm, "0.shortcut.weight", "0.shortcut.bias"}
    assert model.classes == ("0", "1", "2", "3")


def test_the_kernels_run_and_train_it_as_the_reference_does():
    fast, plain = (resrun.create(every_layer(), seed=1, backend=backend) for backend in ("CPU", "Interpreter"))
    for model in fast, plain:
        resrun.Trainer(model, lr=0.05).step(X, LABELS)
    assert_close(fast(X), plain(X), 1e-4)
    assert not np.allclose(fast(X), resrun.create(every_layer(), seed=1)(X), atol=1e-2)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_it_is_saved_whole(tmp_path, pictures, suffix):
    model = resrun.create(every_layer(), classes=list("abcd"), image_size=20)
    resrun.Trainer(model).step(X, LABELS)
    model.save(tmp_path / f"net{suffix}")
    loaded = resrun.load(tmp_path / f"net{suffix}")
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.classify(pictures) == model.classify(pictures)


def test_weights_are_loaded_all_or_not_at_all(tmp_path):
    source, model = (resrun.create(every_layer(), seed=seed) for seed in (1, 2))
    before, state = model(X), source.state_dict()
    last = list(state)[-3]
    with pytest.raises(resrun.ModelError, match="NaN"):
        model.load_state_dict(state | {"0.weight": state["0.weight"] + 1, "13.bias": state["13.bias"] * np.nan})
    with pytest.raises(resrun.ModelError, match=r"lacks 0\.bias"):
        model.load_state_dict({name: value for name, value in state.items() if name not in ("0.bias", last)})
    np.testing.assert_array_equal(model(X), before)
    source.save(tmp_path / "net.safetensors")
    model.load_state_dict(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(model(X), source(X))


def small(channels, features):
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(features, 3))


def test_pictures_are_made_to_fit_a_grey_network_with_a_fixed_size():
    model, picture = resrun.create(small(1, 2 * 13 * 13)), np.full((50, 70, 3), (200, 100, 0), np.uint8)
    logits = model(np.full((1, 1, 28, 28), ((0.299 * 200 + 0.587 * 100) / 255 - 0.449) / 0.226))[0]
    assert model.classify(picture)[0].predictions[0].probability == pytest.approx(
        1 / np.exp(logits - logits.max()).sum(), 1e-4
    )


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_network_for_rectangles_of_five_channels_runs_and_is_saved(tmp_path, pictures, suffix):
    model, x = resrun.create(small(5, 2 * 3 * 7)), seeded({"x": (2, 5, 8, 16)})["x"]
    model.save(tmp_path / f"net{suffix}")
    np.testing.assert_array_equal(resrun.load(tmp_path / f"net{suffix}")(x), model(x))
    with pytest.raises(resrun.Error):
        model.classify(pictures)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: resrun.create(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sequential(nn.ReLU(), nn.Conv2d(4, 8, 3)))),
            r"layer 1\.1 \(Conv\) got x \(1, 8, 222, 222\), weight \(8, 4, 3, 3\).*must have 4 channels",
        ),
        (lambda: resrun.create(nn.Residual(nn.Conv2d(3, 8, 1))), "layer add .*must have one shape"),
        (lambda: resrun.create(small(3, 8), image_size=32), r"layer 3 .*x \(1, 450\).*must have 8 features"),
        (lambda: resrun.create(small(3, 8))(X), r"layer 3 .*x \(5, 162\).*must have 8 features"),
        (lambda: resrun.create(small(3, 8), classes=4), "has 3 outputs"),
        (lambda: resrun.create(nn.Conv2d(3, 8, 1)), r"must end in \(N, classes\)"),
        (lambda: resrun.create(nn.Sequential()), "needs a Conv2d"),
        (lambda: resrun.create(small(3, 10**13)), "weights take"),
        (lambda: resrun.create([nn.ReLU()]), "not builtins.list"),
        (lambda: nn.Conv2d(3, 8, 3, groups=2), r"Conv2d\(in_channels=3.*divide into 2 groups"),
        (lambda: nn.LayerNorm((8, 4, 4)), r"one axis only.*nn\.GroupNorm\(1, C\)"),
        (lambda: nn.LayerNorm(8, bias=False), "must be True"),
        (lambda: nn.LayerNorm(8, eps=0), "eps must be"),
        (lambda: nn.LayerNorm2d(0), "num_channels must be"),
        (lambda: nn.Linear(0, 3), "in_features must be"),
        (lambda: nn.MaxPool2d(2, padding=2), "at most half"),
        (lambda: nn.AdaptiveAvgPool2d(7), "must be 1"),
        (lambda: nn.Sequential(nn.ReLU), r"as in nn\.ReLU\(\)"),
        (lambda: nn.Sequential({"a.b": nn.ReLU()}), "without '.'"),
        (lambda: nn.Residual(abs), "expected a layer"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(resrun.Error, match=message):
        call()


@pytest.mark.parametrize("name", ["net", "model", "module"])
def test_a_layer_may_have_a_wrappers_name(name):
    source, model = (resrun.create(nn.Sequential({name: every_layer()}), seed=seed) for seed in (1, 2))
    model.load_state_dict(source.state_dict())
    np.testing.assert_array_equal(model(X), source(X))


def test_layer_norm_never_takes_the_channels_for_the_last_axis():
    def create(*layers):
        return resrun.create(nn.Sequential(nn.Conv2d(3, 4, 5, 5), *layers, nn.Flatten()), image_size=20)

    with pytest.raises(resrun.ShapeError, match=r"layer 1 .*nn\.LayerNorm2d.*nn\.Flatten"):
        create(nn.LayerNorm(4))
    np.testing.assert_allclose(create(nn.LayerNorm2d(4))(X).reshape(5, 4, 16).std(1), 1, 1e-3)
    assert_close(create(nn.Flatten(), nn.LayerNorm(64))(X), create(nn.GroupNorm(1, 4))(X))


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_convnext_block_is_saved_with_its_ops_and_names(tmp_path, suffix):
    model = resrun.create(convnext_layers())
    model.load_state_dict(state := seeded({name: value.shape for name, value in model.state_dict().items()}))
    model.save(tmp_path / f"net{suffix}")
    loaded = resrun.load(tmp_path / f"net{suffix}")
    np.testing.assert_array_equal(loaded(X), model(X))
    np.testing.assert_equal(dict(loaded.state_dict()), state)


def test_a_single_value_leaves_the_running_statistics_alone():
    model = resrun.create(every_layer())
    resrun.Trainer(model).step(X[:1], [0])
    np.testing.assert_array_equal(model.state_dict()["11.running_var"], 1)


def dropping(share):
    """Its logits are its images' means, so the loss shows what was kept."""
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Dropout(share), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_dropout_acts_only_in_training_and_by_the_seed():
    x, labels = np.abs(seeded({"x": (4, 3, 64, 64)})["x"]), [0, 1, 2, 3]
    np.testing.assert_array_equal(resrun.create(dropping(0.3))(x), resrun.create(dropping(0))(x))

    def losses(share, seed=0, **options):
        trainer = resrun.Trainer(model := resrun.create(dropping(share), **options), lr=0.1, seed=seed)
        return [trainer.step(x, labels), trainer.step(x, labels), *model.state_dict()["0.weight"].ravel()]

    assert losses(0.3) == losses(0.3) != losses(0.3, seed=1)
    assert losses(0.3) == pytest.approx(losses(0.3, backend="Interpreter"), abs=1e-5)
    assert losses(0.3) == pytest.approx(losses(0), abs=0.03)  # what stays is scaled up
    assert losses(1)[0] == pytest.approx(np.log(4))


def test_gates_blur_and_standardised_filters_train_as_the_reference_does():
    gates = nn.SqueezeExcite(20, 3, nn.SiLU()), nn.ECA(5), nn.BlurPool2d()
    net = nn.Sequential(nn.StdConv2d(3, 20, 3), *gates, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 2))
    x, models = seeded({"x": (2, 3, 13, 10)})["x"], [resrun.create(net, backend=b) for b in ("CPU", "Interpreter")]
    for model in models:
        resrun.Trainer(model, lr=1).step(x, [0, 1])
    fast, plain = (model.state_dict() for model in models)
    assert list(fast)[:5] == ["0.weight", "0.bias", "1.fc1.weight", "1.fc1.bias", "1.fc2.weight"]
    for name in fast:
        np.testing.assert_allclose(fast[name], plain[name], atol=1e-5, err_msg=name)
