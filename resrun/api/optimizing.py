"""`optimize`: from a model and its images to a faster model."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from resrun.api.data import LabelledImages, with_data
from resrun.api.model import Model
from resrun.api.options import taking_options
from resrun.api.progress import Progress
from resrun.api.tables import Candidates
from resrun.api.training import PathLike, with_sessions
from resrun.jobs import optimize as job
from resrun.jobs.opening import runtime_of
from resrun.jobs.options import from_names
from resrun.jobs.requests import Optimize
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource
from resrun.models.sources import open_network
from resrun.runtime.session import Session

log = logging.getLogger("resrun")


@dataclass(frozen=True)
class OptimizationResult:
    model: Model | None  # None if no candidate qualifies
    candidates: Candidates = field(repr=False)  # the original comes first
    path: Path | None  # None if nothing was written
    finished: bool  # False if the time limit came first

    def to_pandas(self) -> Any:
        """The candidates, as a DataFrame."""
        return self.candidates.to_pandas()

    def _repr_html_(self) -> str:
        chosen = (f"Chosen: {each.description}." for each in self.candidates if each.verdict == "chosen")
        caption = next(chosen, "No faster model qualifies.") + f" Saved {self.path}." * bool(self.path)
        return self.candidates._html(caption + " The search stopped at its time limit." * (not self.finished))


@taking_options(Optimize, without="report cpu_memory backend")
def optimize(
    data: LabelledImages,
    model: Model | ModelSource = DEFAULT_MODEL,
    *,
    output: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> OptimizationResult:
    """What `resrun optimize` does, with its options as arguments. `time_limit` is seconds.

    `data`, `val`, `unlabelled` and `progress` are as in `train`. Without `output`, it writes no file, and cannot be
    resumed.
    """
    with ExitStack() as held:
        path = output or Path(held.enter_context(TemporaryDirectory()), "fast.safetensors")
        observer, options = Progress(progress), options | {"data": data, "model": model, "output": path}
        request = from_names(Optimize, with_sessions(with_data(options, observer)))
        findings, session = job.optimize(request, observer), None
        if findings.path:
            runtime, network = runtime_of(replace(request.resources, precision=None)), open_network(findings.path)
            session = Session(network if output else replace(network, weights=dict(network.weights)), runtime)
            del network  # which closes a temporary file
        else:
            log.warning("%s", findings.conclusion()[0])
    return OptimizationResult(
        Model(session) if session else None,
        Candidates(findings.candidates),
        findings.path if output else None,
        findings.finished,
    )
