"""The record of a run, one row for each time that it was scored."""

import csv
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from resrun.errors import writing
from resrun.system.atomic import replacing
from resrun.system.text import counted


@dataclass(frozen=True)
class Epoch:
    """Epoch 0 is the model before fine-tuning. A fraction is an epoch that the time limit cut short."""

    epoch: float
    lr: float | None
    train_loss: float | None  # on augmented images with smoothed labels, while the weights were moving
    train_top1: float | None
    val_loss: float
    val_top1: float
    val_top5: float
    seconds: float  # of training
    kept: bool  # whether these weights were the best so far
    val_map: float | None = None  # the mean average precision of a multi-label model

    @property
    def accuracy(self) -> float:
        """The metric that selects the best epoch: top-1, or mean average precision if multi-label."""
        return self.val_top1 if self.val_map is None else self.val_map

    @property
    def measure(self) -> str:
        return "top-1" if self.val_map is None else "mAP"


def write_history(path: Path, history: Sequence[Epoch]) -> None:
    with writing(path), replacing(path) as draft, draft.open("w", newline="") as file:
        rows, end = csv.writer(file), -1 if history[0].val_map is None else None
        rows.writerow(column.name for column in fields(Epoch)[:end])
        rows.writerows([f"{v:.6g}" if isinstance(v, float) else v for v in astuple(epoch)[:end]] for epoch in history)


def is_worth_keeping(top1: float, images: int, history: Sequence[Epoch], slack: float = 0, errors: float = 1) -> bool:
    """Whether `top1`, measured on `images` images, is the best so far or ties with it.

    A tie is within `errors` standard errors of the difference, plus `slack`. The later epoch wins it.
    """
    best = max((epoch.accuracy for epoch in history if epoch.kept), default=0)
    return top1 >= best - slack - errors * math.sqrt((best * (1 - best) + top1 * (1 - top1)) / images)


def epochs_since_best(history: Sequence[Epoch]) -> float:
    return history[-1].epoch - max(history, key=lambda epoch: epoch.accuracy).epoch


def saved_epoch(history: Sequence[Epoch]) -> Epoch:
    """The last epoch whose weights were saved as the best so far."""
    return next(epoch for epoch in reversed(history) if epoch.kept)


def why_saved(history: Sequence[Epoch], images: int, is_unseen: bool) -> str:
    """Why the saved epoch was chosen over one that scored higher on these `images`. Empty if none did."""
    saved, best = saved_epoch(history), max(history, key=lambda epoch: epoch.accuracy)
    if saved.accuracy >= best.accuracy:
        return ""
    choice = f"Epoch {saved.epoch:.4g} is saved, though epoch {best.epoch:.4g} scored higher"
    if not is_unseen:
        return f"{choice}: scores on training images cannot choose an epoch, so only a collapse rules one out."
    return (
        f"{choice} ({best.measure} {best.accuracy:.1%} against {saved.accuracy:.1%}): on {counted(images, 'image')} "
        "that gap is within the noise, and the later epoch has trained longer."
    )
