"""A call to train, the same from Python and from the command."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from resrun.api.model import Model, ModelSource
from resrun.data.lists.reading import ListOptions
from resrun.models.overrides import Overrides
from resrun.training.recipe import Recipe

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """What the user asked for. `choices` holds the recipe's settings that they gave."""

    data: PathLike
    model: Model | ModelSource | None
    val: PathLike | None
    output: PathLike | None
    overwrite: bool
    resume: bool
    time_limit: float | None
    lists: ListOptions
    choices: Mapping[str, Any]
    overrides: Overrides

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request":
        """From arguments named as `train`'s."""
        given = {s.name: arguments[s.name] for s in fields(Recipe) if arguments.get(s.name) is not None}
        if "model" in given:
            given["model"] = os.fspath(given["model"]) if isinstance(given["model"], str | os.PathLike) else "in memory"
        lists = ListOptions(
            arguments["root"] and os.fspath(arguments["root"]), arguments["path_column"], arguments["label_column"]
        )
        plain = {
            name: arguments[name] for name in ("data", "model", "val", "output", "overwrite", "resume", "time_limit")
        }
        return cls(**plain, lists=lists, choices=given, overrides=Overrides.among(arguments))
