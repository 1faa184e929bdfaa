"""Softmax, and cross-entropy with its gradient."""

import math

from resrun.kernels.arguments import SoftmaxArgs
from resrun.kernels.intrinsics.primitive import jit
from resrun.kernels.pointer import Floats
from resrun.kernels.training_arguments import CrossEntropyArgs


@jit
def _softmax_row(x: Floats, y: Floats, classes: int) -> float:
    """Set y = softmax(x), and return logsumexp(x)."""
    largest = x[0]
    for c in range(classes):
        if x[c] > largest:
            largest = x[c]
    total = 0.0
    for c in range(classes):
        y[c] = math.exp(x[c] - largest)
        total += y[c]
    for c in range(classes):
        y[c] /= total
    return largest + math.log(total)


@jit
def softmax(a: SoftmaxArgs, row: int, scratch: Floats) -> None:
    _softmax_row(a.x + row * a.classes, a.y + row * a.classes, a.classes)


@jit
def _sigmoid_losses(x: Floats, targets: Floats, dx: Floats, classes: int) -> float:
    """One row's binary cross-entropy, with its gradient in dx. `targets` are the positive weights, then negative."""
    loss = 0.0
    for c in range(classes):
        present, absent, logit = targets[c], targets[classes + c], 1.0 * x[c]
        above, below = logit if logit > 0 else 0.0, 0.0 if logit > 0 else -logit
        shared = math.log(1 + math.exp(-above - below))
        loss += present * (below + shared) + absent * (above + shared)
        dx[c] = absent * math.exp(-below - shared) - present * math.exp(-above - shared)
    return loss


@jit
def cross_entropy(a: CrossEntropyArgs, task: int, scratch: Floats) -> None:
    loss = 0.0
    for row in range(a.rows):
        x, targets, dx = a.x + row * a.classes, a.targets + row * a.classes, a.dx + row * a.classes
        if a.sigmoids:
            loss += _sigmoid_losses(x, targets + row * a.classes, dx, a.classes)
            continue
        log_total, weight = _softmax_row(x, dx, a.classes), 0.0
        for c in range(a.classes):
            weight += targets[c]
            loss += targets[c] * (log_total - x[c])
        for c in range(a.classes):
            dx[c] = dx[c] * weight - targets[c]
    a.loss[0] = loss
