"""How a classifier's file names and shapes its input and its result, for `Model.run`."""

from dataclasses import dataclass

import numpy as np

from resrun.engine.backend import Array


@dataclass(frozen=True)
class Signature:
    """What `Model.run` calls a classifier's images and its result, and what that result has beyond the logits."""

    input: str
    output: str
    ending: str = ""  # or the ONNX op that was taken off the end: Softmax, LogSoftmax or Sigmoid
    extra_axes: int = 0  # of size 1

    def result(self, y: Array) -> Array:
        """From logits, which it overwrites."""
        if self.ending == "Sigmoid":
            y = np.exp(-np.logaddexp(0, -y))
        elif self.ending:
            y -= y.max(1, keepdims=True)
            y -= np.log(np.exp(y).sum(1, keepdims=True))
            y = np.exp(y) if self.ending == "Softmax" else y
        return y.reshape(y.shape + (1,) * self.extra_axes)
