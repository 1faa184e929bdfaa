"""Classify images and train ResNet and ResNeXt models on ordinary CPUs.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from resrun.errors import BudgetError, DataError, Error, ImageError, ModelError, OutputError, ShapeError, UsageError

if TYPE_CHECKING:
    from resrun.models.model import Model, create, load
    from resrun.models.results import Prediction, Result

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "DataError",
    "Error",
    "ImageError",
    "Model",
    "ModelError",
    "OutputError",
    "Prediction",
    "Result",
    "ShapeError",
    "UsageError",
    "create",
    "load",
]

# Imported on first use, so that `--help` does not wait for NumPy.
_HOMES = {
    "Model": "models.model",
    "create": "models.model",
    "load": "models.model",
    "Prediction": "models.results",
    "Result": "models.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'resrun' has no attribute {name!r}")
    return getattr(import_module(f"resrun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
