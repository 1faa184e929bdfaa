from dataclasses import replace

import pytest

from resrun.report.curves import HEIGHT, MOST_EPOCHS, WIDTH, charts, thinned
from resrun.training.history import Epoch


def history(losses, kept=0):
    return [
        Epoch(number, 0.1, loss if number else None, 1.0 if number else None, loss, 1.0, 1.0, 1.0, number <= kept)
        for number, loss in enumerate(losses)
    ]


def test_a_long_run_keeps_its_ends_and_its_saved_epoch():
    epochs = [epoch.epoch for epoch in thinned(history([1.0] * 50_000, kept=31_337))]
    assert MOST_EPOCHS <= len(epochs) <= MOST_EPOCHS + 2
    assert {0, 31_337, 49_999} <= set(epochs)


def test_points_lie_where_the_axes_say():
    loss, _ = charts(history([2.0, 1.0, 0.5, 0.0, 1.5], kept=3))
    ys, xs = ({label: place for place, label in ticks} for ticks in (loss.y_ticks, loss.x_ticks))
    expected = [(xs[str(epoch)], ys[value]) for epoch, value in enumerate(["2", "1", "0.5", "0", "1.5"])]
    assert [(point.x, point.y) for point in loss.lines["scored"]] == expected
    assert [(point.x, point.y) for point in loss.lines["training"]] == expected[1:]
    assert (loss.saved_x, ys["0"], ys["2"]) == (xs["3"], HEIGHT, 0)


@pytest.mark.parametrize("losses", [[0.0], [0.0, 0.0], [0.7], [1e-30, 2e-30], [3e38, 1e-9], [1.0, 1.00001]])
def test_flat_and_extreme_runs_stay_inside_the_plot(losses):
    for chart in charts(history(losses)):
        assert 2 <= len(chart.y_ticks) <= 7
        assert all(0 <= p.x <= WIDTH and 0 <= p.y <= HEIGHT for line in chart.lines.values() for p in line)


def test_several_labels_draw_the_measure_that_chooses_the_epoch():
    epochs = [replace(epoch, val_map=share) for epoch, share in zip(history([2, 1]), (0.6, 0.75), strict=True)]
    _, chart = charts(epochs)
    assert chart.title == "Mean average precision"
    assert [point.text for point in chart.lines["scored"]] == ["Epoch 0: 60%", "Epoch 1: 75%"]
