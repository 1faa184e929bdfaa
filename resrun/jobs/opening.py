"""Opening the model that a request names, on every rank that will run its images."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from resrun.data.images.loader import ImageSource
from resrun.errors import ModelError, UsageError, checked_number
from resrun.jobs.options import ModelChoice, Resources
from resrun.models.formats.table import ModelSource
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network
from resrun.runtime.predictor import PredictOrder
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime, is_faster_in_bfloat16
from resrun.system.checksums import checksums
from resrun.system.ranks import OTHER_MODEL

log = logging.getLogger("resrun")


def memory_limit(resources: Resources) -> int | str | None:
    if resources.memory is not None and resources.cpu_memory:
        raise UsageError("--memory and -cpu-memory set the same limit: give one")
    return resources.cpu_memory * 1024 if resources.cpu_memory else resources.memory  # to Glow, 0 is no limit


def runtime_of(resources: Resources) -> Runtime:
    settings = resources.threads, memory_limit(resources), resources.backend or "CPU", resources.precision
    return Runtime(*settings, whole_process=resources.whole_process, ranks=resources.ranks)


def deadline_of(time_limit: float | None) -> float:
    """On the monotonic clock."""
    return time.monotonic() + (math.inf if time_limit is None else checked_number("time_limit", time_limit))


def auto_precision(resources: Resources) -> Literal["float32", "bfloat16"]:
    """What `auto` means for a job: bfloat16 if it is faster on every rank. All the ranks must call this."""
    gains = resources.ranks.gather(is_faster_in_bfloat16(resources.backend or "CPU"))
    return "bfloat16" if all(gains) else "float32"


def auto_by_default(resources: Resources) -> Resources:
    return replace(resources, precision=resources.precision or "auto")


def overrides_of(choice: ModelChoice) -> Overrides:
    return Overrides.of(**{name: value for name, value in vars(choice).items() if name != "model"})


@dataclass(frozen=True)
class _OpenOrder:
    source: str
    overrides: Overrides
    checksums: dict[str, int]


def model_name(source: object, network: Network) -> str:
    """A fine-tuned network keeps its architecture's name, so only its file tells it from the others."""
    return network.name if source == network.name else f"{source} ({network.name})"


def log_model(choice: ModelChoice, network: Network) -> None:
    classes = f"{len(network.classes):,} classes" if network.classes else "no classifier"
    log.info("Model: %s, %s, %d pixels.", model_name(choice.model, network), classes, network.preprocessing.size)


def open_model(source: Session | ModelSource, overrides: Overrides, runtime: Runtime) -> Network:
    """A named model, or a copy of one that a Python caller has loaded."""
    if isinstance(source, Session):
        overrides.refuse_variant()
        return overrides.applied_to(replace(source.network, weights=source.copied_weights()))
    return open_network(source, progress=log.isEnabledFor(logging.INFO), overrides=overrides, budget=runtime.budget)


def open_session(choice: ModelChoice, resources: Resources, is_logged: bool = True) -> Session:
    """Load the chosen model into a Session, and have any other ranks (each an `Assistant`) load it too."""
    overrides, runtime = overrides_of(choice), runtime_of(resources)
    network = open_model(choice.model, overrides, runtime)
    if is_logged:
        log_model(choice, network)
    if runtime.ranks.size > 1:
        order = _OpenOrder(choice.model, overrides, checksums(network.weights))
        list(runtime.ranks.map(lambda _, nothing: nothing, order, (), 1))
    return Session(network, runtime, name=model_name(choice.model, network))


class Assistant:
    """The work of a rank that does nothing but run the leader's images, on the model that the leader last opened."""

    _session: Session

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def __call__(self, order: _OpenOrder | PredictOrder, images: Iterable[ImageSource]) -> Iterable[object]:
        if isinstance(order, PredictOrder):
            return order.carry_out(self._session, images)
        runtime = runtime_of(self._resources)
        network = open_network(order.source, progress=False, overrides=order.overrides, budget=runtime.budget)
        if checksums(network.weights) != order.checksums:
            raise ModelError(OTHER_MODEL)
        self._session = Session(network, runtime)
        return images
