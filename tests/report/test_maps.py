from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun import nn
from resrun.engine.reference import compute
from resrun.report.maps import activation_maps, before_neck, map_source
from tests.commands import call
from tests.graphs import assert_close
from tests.models.families.recorded import IMAGES, cases, state_of
from tests.report.pages import Page, write_blotches, write_list

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def patch_network(*ending):
    """Each pixel of its feature map reads a 4x4 patch of its own, which a reshape and a product can redo."""
    return nn.Sequential(nn.Conv2d(3, 6, 4, stride=4), nn.ReLU(), *ending)


POOLED = nn.AdaptiveAvgPool2d(1), nn.Flatten()


def square_of(path, fit):
    picture = Image.open(path)
    if fit == "squash":
        return np.asarray(picture.resize((32, 32), Image.Resampling.BILINEAR))
    width, height = (40 * side // min(picture.size) for side in picture.size)
    left, top = round((width - 32) / 2), round((height - 32) / 2)
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))[top : top + 32, left : left + 32]


@pytest.mark.parametrize(
    ("head", "file", "fit", "backend"),
    [
        ([nn.Linear(6, 4)], "m.safetensors", "crop", "CPU"),
        ([nn.Linear(6, 4)], "m.onnx", "squash", "CPU"),
        ([], "m.safetensors", "crop", "Interpreter"),
    ],
)
def test_maps_and_thumbnails_against_float64(tmp_path, head, file, fit, backend):
    model = resrun.create(patch_network(*POOLED, *head), image_size=32)
    model.save(file)
    state = {name: tensor.astype(np.float64) for name, tensor in model.state_dict().items()}
    weight, bias = state.get("4.weight", np.eye(6)), state.get("4.bias", 0)
    images = write_blotches(tmp_path / "images", 8)
    data = write_list(Path("list.txt"), images, [number % len(weight) for number in range(8)])
    flags = "--fit", fit, "--resize=40", "--backend", backend
    assert call("evaluate", data, "--model", file, *flags, "--report=r.html").status == 0
    cards = Page(Path("r.html")).cards
    assert {len(card.maps) for card in cards} == {1, 2}
    for number, (image, card) in enumerate(zip(images, cards, strict=True)):
        square = square_of(image, fit)
        patches = ((square / 255 - MEAN) / STD).reshape(8, 4, 8, 4, 3)
        features = np.maximum(
            np.einsum("yixjc,fcij->fyx", patches, state["0.weight"]) + state["0.bias"][:, None, None], 0
        )
        evidence = np.einsum("fyx,kf->kyx", features, weight)
        powers = np.exp(evidence.mean((1, 2)) + bias)
        best = powers.argmax()
        assert (card["predicted"], card["confidence"]) == (best, pytest.approx(powers[best] / powers.sum(), abs=1e-5))
        scaled = (255 * (evidence - evidence[best].min()) / np.ptp(evidence[best])).clip(0, 255)
        np.testing.assert_allclose(card.maps, scaled[list(dict.fromkeys([best, number % len(weight)]))], atol=0.51)
        assert np.abs(np.asarray(card.picture, float) - square).mean() < 4  # JPEG's loss


@pytest.mark.parametrize(
    ("ending", "size", "reason"),
    [
        ([nn.Flatten(), nn.Linear(384, 4)], 32, "does not end in global average pooling"),
        ([nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1, groups=2), nn.Flatten(), nn.Linear(6, 4)], 32, "more than one"),
        ([*POOLED, nn.Linear(6, 4)], 4, "is a single pixel"),
    ],
)
def test_other_networks_get_pictures_and_the_reason(pictures, ending, size, reason):
    resrun.create(patch_network(*ending), image_size=size).save("m.safetensors")
    assert call("classify", pictures, "--model=m.safetensors", "--report=r.html").status == 0
    page = Page(Path("r.html"))
    assert reason in page.by_id["no-maps"]
    assert [(card.picture.size, card.maps) for card in page.cards] == [((size, size), [])] * 5
    assert "Activation maps" not in page.text


def test_a_large_map_is_averaged_down_and_a_flat_one_is_dark():
    features = np.random.default_rng(0).random((3, 64, 32), np.float32)
    means = features[1].astype(np.float64).reshape(16, 4, 16, 2).mean((1, 3))
    (small,) = activation_maps(features, [np.float32([0, 1, 0])])
    np.testing.assert_allclose(small, 255 * (means - means.min()) / np.ptp(means), atol=0.51)
    assert not activation_maps(features, [np.zeros(3, np.float32)]).any()


@pytest.mark.parametrize("name", ["convnext", "convnext_ols", "mobilenetv3", "mobilenetv4"])
def test_rows_pass_through_the_layers_after_the_pool(name, pictures):
    case = cases()[name]
    model = resrun.load(state := state_of(case), variant=case["variant"], image_size=64)
    graph = model._session.network.graph
    source, features = map_source(graph, (3, 64, 64)), model.features(IMAGES[:1], "layer4")[0]
    rows = before_neck(state[source.weight], source.neck, state, features[None].mean((2, 3), np.float64))

    def logits(pooled):
        values = state | {"avgpool": pooled[None]}
        for node in (*source.neck, graph.nodes[-1]):
            values |= compute(node, values)
        return values[graph.outputs[0]][0]

    pooled = features.mean((1, 2), np.float64)
    steps = np.random.default_rng(0).standard_normal((5, len(pooled)))
    if name.startswith("convnext"):  # steps that keep the LayerNorm's deviation
        centred = pooled - pooled.mean()
        steps -= np.outer(steps @ centred / (centred @ centred), centred)
    slopes = [(logits(pooled + 1e-5 * step) - logits(pooled - 1e-5 * step)) / 2e-5 for step in steps]
    assert_close(steps @ rows.T, np.array(slopes), 1e-4)
    model.save("m.safetensors")
    assert call("classify", pictures, "--model=m.safetensors", "--report=r.html").status == 0
    assert all(np.ptp(card.maps[0]) == 255 for card in Page(Path("r.html")).cards)
