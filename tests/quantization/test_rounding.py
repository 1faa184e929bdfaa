import numpy as np
import pytest

from resrun.graph.int8_ops import MOST_RUN_SUM, run_sums
from resrun.quantization.ranges import Ranges
from resrun.quantization.rounding import Moments, rounded


def carries_for(x, groups=1):
    moments = Moments(groups)
    for part in np.array_split(x, 3, axis=1):
        moments.add(part)
    np.testing.assert_allclose(moments.mean, x.mean(1), rtol=1e-4)
    return moments.feedback(np.ones(len(x)))


def test_run_sums_against_plain_loops():
    weight = np.random.default_rng(0).integers(-128, 128, (3, 44, 2, 1), np.int8)
    expected = np.zeros((3, 2, 2, 2, 2), int)
    for (output, channel, tap, _), value in np.ndenumerate(weight):
        expected[output, channel // 32, channel % 4 // 2, tap, int(value > 0)] += abs(int(value))
    assert run_sums(weight).tolist() == expected.max((1, 2, 3, 4)).tolist()


@pytest.mark.parametrize("kind", ["normal", "positive", "negative", "equal", "spikes", "zeros"])
@pytest.mark.parametrize(("groups", "inputs"), [(1, 12), (1, 300), (4, 4), (2, 288)])
def test_no_weights_round_past_the_bound(kind, groups, inputs):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((8, inputs, 2, 3))
    kinds = {"normal": w, "positive": abs(w), "negative": -abs(w), "equal": w * 0 + 3, "spikes": w**9, "zeros": w * 0}
    weight = kinds[kind].astype(np.float32)
    integers, scale = rounded(
        weight, groups, carries_for(rng.uniform(0, 255, (groups * inputs, 900)).astype("f"), groups)
    )
    assert run_sums(integers).max() <= MOST_RUN_SUM
    assert np.linalg.norm(integers * scale[:, None, None, None] - weight) <= 0.15 * np.linalg.norm(weight)


def test_errors_cancel_on_inputs_that_go_together():
    rng = np.random.default_rng(0)
    x = (100 + rng.standard_normal((64, 6)) @ rng.standard_normal((6, 2000)) * 10).astype(np.float32)
    weight = rng.standard_normal((16, 64, 1, 1)).astype(np.float32)
    integers, scale = rounded(weight, 1, carries_for(x[:, :1000]))
    unseen, exact = x[:, 1000:] - 100, weight[..., 0, 0] / scale[:, None]
    ours, nearest = (np.linalg.norm((each - exact) @ unseen) for each in (integers[..., 0, 0], np.rint(exact)))
    assert ours < nearest / 2


def steps_for(images):
    ranges = Ranges(images.shape[1])
    for image in images:
        ranges.add(image.astype(np.float32))
    return ranges.scales(np.ones(images.shape[1]))


def test_steady_channels_get_their_own_ranges():
    sizes = np.geomspace(1, 100, 16)
    images = np.random.default_rng(0).uniform(0, 1, (20, 16, 3000)) * sizes[:, None]
    np.testing.assert_allclose(255 * steps_for(images), sizes, rtol=0.01)


def test_channels_that_seldom_fire_get_room_for_what_was_not_seen():
    rng = np.random.default_rng(0)
    images = np.maximum(rng.standard_normal((30, 200, 1)) - 1.8, 0) * rng.uniform(0.5, 1, (30, 200, 49))
    assert (255 * steps_for(images) >= np.quantile(images.max((0, 2)), 0.75)).all()


def test_an_activation_of_zeros_has_steps():
    assert (steps_for(np.zeros((2, 4, 5))) > 0).all()
