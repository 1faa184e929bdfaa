"""Checking the arrays that a caller gives a model."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from resrun.engine.backend import Array
from resrun.errors import ShapeError, UsageError


def require_inputs(given: object, names: Collection[str]) -> None:
    listed = ", ".join(map(repr, names)) or "none"
    if not isinstance(given, Mapping):
        raise UsageError(f"run takes a dict of arrays, not {type(given).__name__}. The model's inputs are: {listed}")
    faults = [f"{name!r} is missing" for name in names if name not in given]
    faults += [f"{name!r} is not an input" for name in given if name not in names]
    if faults:
        raise UsageError(f"{', '.join(faults)}. The model's inputs are: {listed}")


def checked_images(x: ArrayLike, takes_integers: bool = False) -> Array:
    try:
        x = np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"the input must be an array of floats: {error}") from None
    if takes_integers and x.dtype.kind in "iu":
        x = x.astype(np.float32)
    if x.dtype.kind != "f":
        raise UsageError(f"the input must be normalised floats, not {x.dtype}; `classify` takes plain pictures")
    if x.ndim != 4:
        raise ShapeError(f"the input must be (N, C, H, W), not {x.shape}")
    return x
