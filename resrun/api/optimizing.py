"""`optimize`: from a model and its images to a faster model."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from resrun.api.model import Model
from resrun.api.options import taking_options
from resrun.api.training import PathLike, with_sessions
from resrun.jobs import optimize as job
from resrun.jobs.opening import runtime_of
from resrun.jobs.options import from_names
from resrun.jobs.requests import Optimize
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.sources import open_network
from resrun.optimization.findings import Candidate
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session

log = logging.getLogger("resrun")


@dataclass(frozen=True)
class OptimizationResult:
    model: Model | None  # None if no candidate qualifies
    candidates: tuple[Candidate, ...] = field(repr=False)  # the original comes first
    path: Path | None  # None if nothing was written
    finished: bool  # False if the time limit came first


@taking_options(Optimize, without="report cpu_memory backend")
def optimize(
    data: PathLike, model: Model | ModelSource = DEFAULT_MODEL, *, output: PathLike | None = None, **options: Any
) -> OptimizationResult:
    """What `resrun optimize` does, with its options as arguments. `time_limit` is seconds.

    Without `output`, it writes no file, and cannot be resumed.
    """
    with ExitStack() as held:
        path = output or Path(held.enter_context(TemporaryDirectory()), "fast.safetensors")
        request = from_names(Optimize, with_sessions(options | {"data": data, "model": model, "output": path}))
        findings, session = job.optimize(request, Observer()), None
        if findings.path:
            runtime, network = runtime_of(replace(request.resources, precision=None)), open_network(findings.path)
            session = Session(network if output else replace(network, weights=dict(network.weights)), runtime)
            del network  # which closes a temporary file
        else:
            log.warning("%s", findings.conclusion()[0])
    return OptimizationResult(
        Model(session) if session else None, findings.candidates, findings.path if output else None, findings.finished
    )
