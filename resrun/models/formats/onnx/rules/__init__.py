"""A rule for each ONNX op. Importing this package fills `RULES`."""

from resrun.models.formats.onnx.rules import (
    constants,
    elementwise,
    layers,
    layout,
    norms,
    own_int8,
    quantized,
    reductions,
    resize,
    windows,
)
from resrun.models.formats.onnx.rules.table import RULES

__all__ = [
    "RULES",
    "constants",
    "elementwise",
    "layers",
    "layout",
    "norms",
    "own_int8",
    "quantized",
    "reductions",
    "resize",
    "windows",
]
