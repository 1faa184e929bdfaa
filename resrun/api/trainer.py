"""`Trainer`: single SGD steps, for a training loop of the caller's own."""

import numpy as np
from numpy.typing import ArrayLike

from resrun.api.model import Model
from resrun.errors import TrainingError, UsageError, checked_count, checked_number
from resrun.runtime.arrays import checked_images
from resrun.system.signals import uninterrupted
from resrun.training.freezing import what_learns
from resrun.training.stepper import Sgd, Stepper, dropout_keys

LARGEST_FLOAT32 = np.finfo(np.float32).max


class Trainer:
    """torch.optim.SGD on mean cross-entropy. `lr`, `momentum` and `weight_decay` may be changed between steps.

    `seed` decides what Dropout drops.
    """

    def __init__(
        self,
        model: Model,
        lr: float = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
        label_smoothing: float = 0.0,
        freeze: str | None = None,
        freeze_bn: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"a Trainer takes a model from resrun.load or resrun.create, not {type(model).__name__}")
        self.model, self.lr, self.momentum, self.weight_decay = model, lr, momentum, weight_decay
        self._nesterov, self._smoothing = nesterov, checked_number("label_smoothing", label_smoothing, most=1)
        self._sgd()
        self._random = np.random.default_rng(checked_count("seed", seed, 0))
        self._stepper = Stepper(model._session, what_learns(model._session.network, freeze, freeze_bn))

    def _sgd(self) -> Sgd:
        lr, momentum = checked_number("lr", self.lr), checked_number("momentum", self.momentum, most=1)
        return Sgd(lr, momentum, checked_number("weight_decay", self.weight_decay), self._nesterov)

    def step(self, x: ArrayLike, labels: ArrayLike) -> float:
        """Update the model from normalised images (N, C, H, W) and their class indices. Returns the loss before.

        A multi-label model takes (N, classes) of 0s and 1s, and its loss is torch.nn.BCEWithLogitsLoss.
        If the loss is not finite, raises TrainingError and leaves the model as it was. Ctrl-C waits for the step.
        """
        x, labels, session = checked_images(x), np.asarray(labels), self._stepper.session
        task, classes = session.network.task, len(session.network.classes)
        task.check_labels(labels, x.shape, classes)
        if not (x.min(initial=0) >= -LARGEST_FLOAT32 and x.max(initial=0) <= LARGEST_FLOAT32):
            raise TrainingError("the images hold NaN or infinity, so no step was taken")
        targets = task.targets(labels, classes, self._smoothing, 1 / len(x))
        with session.turn.get():
            self._stepper.prepare(x.shape)
            with uninterrupted():
                return self._stepper.step(x, targets, dropout_keys(self._random, len(x)), self._sgd())[0]
