"""A training run's history, laid out as charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from resrun.system.counting import ceil_div
from resrun.training.history import Epoch, saved_epoch

MOST_EPOCHS = 200
WIDTH, HEIGHT = 460, 200  # of the plot, inside its labels


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]  # "training" and "scored"
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    saved_x: float


def thinned(history: Sequence[Epoch]) -> list[Epoch]:
    """Evenly spaced epochs, with the first, the last and the saved one."""
    spaced = history[:: ceil_div(len(history), MOST_EPOCHS)]
    return sorted({*spaced, history[-1], saved_epoch(history)}, key=lambda epoch: epoch.epoch)


def charts(epochs: Sequence[Epoch]) -> list[Chart]:
    losses, shares = [(e.train_loss, e.val_loss) for e in epochs], [(e.train_top1, e.val_top1) for e in epochs]
    if epochs[0].val_map is None:
        return [_chart("Loss", epochs, losses, 1, ""), _chart("Top-1 accuracy", epochs, shares, 100, "%")]
    precisions = [(None, e.accuracy) for e in epochs]
    return [_chart("Loss", epochs, losses, 1, ""), _chart("Mean average precision", epochs, precisions, 100, "%")]


def _chart(
    title: str, epochs: Sequence[Epoch], rows: Sequence[tuple[float | None, float]], scale: int, unit: str
) -> Chart:
    series = {
        name: [(e.epoch, scale * value) for e, value in zip(epochs, column, strict=True) if value is not None]
        for name, column in zip(("training", "scored"), zip(*rows, strict=True), strict=True)
    }
    values = [value for points in series.values() for _, value in points]
    least, most = min(values), max(values)
    least, most = (least, most) if most - least > 1e-6 * max(most, 1) else (0, most or scale)
    ys = ticks(least, most, least_step=scale / 100)  # more digits would not fit beside the axis
    last = epochs[-1].epoch or 1
    xs = [tick for tick in ticks(0, last, least_step=1) if tick <= last]

    def x(epoch: float) -> float:
        return round(WIDTH * epoch / last, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (ys[-1] - value) / (ys[-1] - ys[0]), 1)

    lines = {
        name: [Point(x(epoch), y(value), f"Epoch {epoch:g}: {value:.4g}{unit}") for epoch, value in points]
        for name, points in series.items()
    }
    x_ticks, y_ticks = [(x(tick), f"{tick:,.0f}") for tick in xs], [(y(tick), f"{tick:g}{unit}") for tick in ys]
    return Chart(title, lines, x_ticks, y_ticks, x(saved_epoch(epochs).epoch))


def ticks(least: float, most: float, least_step: float = 0) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((most - least) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    first, last = math.floor(round(least / step, 6)), math.ceil(round(most / step, 6))
    return [number * step for number in range(first, max(last, first + 1) + 1)]
