"""What `--teacher` and `--unlabelled` mean, for `train` and `optimize`."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from resrun.data import files
from resrun.data.lists.options import ListOptions
from resrun.data.lists.packed import PackedPaths
from resrun.data.objects.reading import Objects
from resrun.errors import DataError, UsageError
from resrun.evaluation.samples import Samples
from resrun.jobs.inputs import LIST_SUFFIXES, Images
from resrun.jobs.opening import open_model
from resrun.jobs.options import Inputs, Teaching
from resrun.models.families.table import TEACHER_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.network import Network
from resrun.models.overrides import NO_OVERRIDES
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime

MOST_UNLABELLED = 2_000_000
IN_MEMORY = "<in memory>"  # how a recipe records unlabelled images that have no path


def name_of(model: object) -> str | None:
    """How a recipe records a model."""
    return model if model is None else os.fspath(model) if isinstance(model, str | os.PathLike) else "in memory"


def teaching_choices(teaching: Teaching) -> dict[str, Any]:
    """The recipe's settings that the user gave."""
    choices: dict[str, Any] = {"teacher": name_of(teaching.teacher)} if teaching.teacher is not None else {}
    if given := teaching.unlabelled:
        choices["unlabelled"] = [IN_MEMORY] if isinstance(given, Objects) else list(map(os.fspath, given))
    return choices


def with_default_teacher(choices: dict[str, Any]) -> dict[str, Any]:
    return {"teacher": TEACHER_MODEL, **choices} if "unlabelled" in choices else choices


def open_teacher(source: Session | ModelSource, runtime: Runtime) -> Network:
    return source.network if isinstance(source, Session) else open_model(source, NO_OVERRIDES, runtime)


def find_unlabelled(given: Sequence[str], teaching: Teaching, lists: ListOptions) -> Sequence[str]:
    """The images in the files, folders and lists that a recipe names, or in the object that the request has."""
    in_memory: object = teaching.unlabelled
    if isinstance(in_memory, Objects):
        paths = in_memory.images(ListOptions(root=lists.root, path_column=lists.path_column))
    elif IN_MEMORY in given:
        raise UsageError("this run began with unlabelled images from Python. To resume it, give the same unlabelled=")
    else:
        paths = _images_in(given)
    if len(paths) > MOST_UNLABELLED:
        raise DataError(f"--unlabelled takes up to {MOST_UNLABELLED:,} images. Give a part of them")
    return paths


def _images_in(given: Iterable[str]) -> Sequence[str]:
    paths = PackedPaths()
    for each in given:
        is_list = files.is_file(each) and each.lower().endswith(LIST_SUFFIXES)
        images = Images.given("learn from", Inputs(list_file=each) if is_list else Inputs([each]))
        for path in islice(images, MOST_UNLABELLED + 1 - len(paths)):
            paths.append(path)
    return paths


def fingerprint_of(settings: object, *parts: Samples | None) -> str:
    """Names all that the files in a job's `work` folder depend on."""
    digest = hashlib.sha256(ascii(settings).encode())
    for each in filter(None, parts):
        assert each.digests is not None
        assert each.ids is not None
        digest.update(each.truth.tobytes() + each.digests.tobytes() + each.ids.tobytes())  # answers go by id
    return digest.hexdigest()
