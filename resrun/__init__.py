"""Classify images and train ResNet and ResNeXt models on ordinary CPUs.

The names in `__all__` are the public interface. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from resrun.errors import (
    BudgetError,
    DataError,
    Error,
    ImageError,
    ModelError,
    OutputError,
    ShapeError,
    TrainingError,
    UsageError,
)

if TYPE_CHECKING:
    from resrun import functional, nn
    from resrun.api.model import Model, create, load
    from resrun.api.trainer import Trainer
    from resrun.evaluation.scoring import ClassScore, Evaluation, evaluate
    from resrun.models.results import Prediction, Result
    from resrun.training.history import Epoch
    from resrun.training.start import TrainingResult, train

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "ClassScore",
    "DataError",
    "Epoch",
    "Error",
    "Evaluation",
    "ImageError",
    "Model",
    "ModelError",
    "OutputError",
    "Prediction",
    "Result",
    "ShapeError",
    "Trainer",
    "TrainingError",
    "TrainingResult",
    "UsageError",
    "create",
    "evaluate",
    "functional",
    "load",
    "nn",
    "train",
]

# Imported on first use, so that `--help` does not wait for NumPy.
_HOMES = {
    "Model": "api.model",
    "create": "api.model",
    "load": "api.model",
    "Prediction": "models.results",
    "Result": "models.results",
    "Epoch": "training.history",
    "ClassScore": "evaluation.scoring",
    "Evaluation": "evaluation.scoring",
    "evaluate": "evaluation.scoring",
    "TrainingResult": "training.start",
    "train": "training.start",
    "Trainer": "api.trainer",
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "nn"):
        return import_module(f"resrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'resrun' has no attribute {name!r}")
    return getattr(import_module(f"resrun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
