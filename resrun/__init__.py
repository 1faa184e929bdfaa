"""Classify images and train ResNet, ConvNeXt and their relatives on ordinary CPUs.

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
from resrun.version import __version__ as __version__

if TYPE_CHECKING:
    from resrun import functional, nn
    from resrun.api.evaluation import audit, evaluate
    from resrun.api.model import Model, create, load
    from resrun.api.optimizing import OptimizationResult, optimize
    from resrun.api.trainer import Trainer
    from resrun.api.training import TrainingResult, train
    from resrun.models.results import Changes, ClassScore, Evaluation, Finding, Prediction, Result
    from resrun.optimization.findings import Candidate
    from resrun.training.history import Epoch

__all__ = [
    "BudgetError",
    "Candidate",
    "Changes",
    "ClassScore",
    "DataError",
    "Epoch",
    "Error",
    "Evaluation",
    "Finding",
    "ImageError",
    "Model",
    "ModelError",
    "OptimizationResult",
    "OutputError",
    "Prediction",
    "Result",
    "ShapeError",
    "Trainer",
    "TrainingError",
    "TrainingResult",
    "UsageError",
    "audit",
    "create",
    "evaluate",
    "functional",
    "load",
    "nn",
    "optimize",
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
    "Changes": "models.results",
    "ClassScore": "models.results",
    "Evaluation": "models.results",
    "Finding": "models.results",
    "audit": "api.evaluation",
    "evaluate": "api.evaluation",
    "TrainingResult": "api.training",
    "train": "api.training",
    "Candidate": "optimization.findings",
    "OptimizationResult": "api.optimizing",
    "optimize": "api.optimizing",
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
