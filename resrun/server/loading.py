"""Loading the served model: at the start, and again while the server runs, within one memory budget."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack

from resrun.engine.budget import Budget
from resrun.engine.plan_memory import INFERENCE_PLANS, JOB_PLANS, MOST_PLANS, inference_plans_bytes
from resrun.errors import Error, ModelError
from resrun.graph.int8_ops import value_bytes
from resrun.jobs.opening import log_model, overrides_of, runtime_of
from resrun.jobs.requests import Serve
from resrun.models.network import Network
from resrun.models.sources import open_network
from resrun.runtime.session import Session
from resrun.server.limits import CONNECTIONS_SHARE, REQUESTS_SHARE, Limits
from resrun.server.private_copy import private_copy
from resrun.server.service import Service
from resrun.server.switch import Switch

log = logging.getLogger("resrun")

MOST_LOADING_BYTES = 1_000_000_000  # enough for four compilers. The rest stays free for large images


class Loader:
    """Loads `--model`, and keeps it in `switch`. Raises Error if it is bad, or does not fit."""

    def __init__(self, request: Serve) -> None:
        self._request, self._runtime = request, runtime_of(request.resources)
        network, digest = private_copy(request.model.model, lambda: self._open(self._runtime.budget))
        log_model(request.model, network)
        session = self._session(network, None)
        self.limits = Limits.within(session.budget.room, self._runtime.threads, request)
        session.reserve("requests", self.limits.bytes, growth=REQUESTS_SHARE + CONNECTIONS_SHARE)
        self._budget = session.budget
        self.switch = Switch(Service(session, request, digest))

    def _open(self, budget: Callable[[], Budget]) -> Network:
        choice, progress = self._request.model, log.isEnabledFor(logging.INFO)
        return open_network(choice.model, progress=progress, overrides=overrides_of(choice), budget=budget)

    def _session(self, network: Network, budget: Budget | None) -> Session:
        session = Session(network, self._runtime, budget)
        # In a reload, the next model's first plans exist beside all of this one's.
        session.reserve(INFERENCE_PLANS, inference_plans_bytes(network.graph, MOST_PLANS + JOB_PLANS))
        return session

    def reload(self) -> bool:
        """Serve what `--model` holds now, and return True. On any failure, log it and keep the old model."""
        try:
            self._switch_to(self._next_service())
        except Exception as error:
            cause = str(error).rstrip(".") if isinstance(error, Error) else repr(error)
        else:
            log.info("Reloaded %s: now serving %s", self._request.model.model, self.switch.service.digest)
            return True
        log.error("not reloaded: %s. Still serving %s", cause, self.switch.service.digest)
        return False

    def _next_service(self) -> Service:
        """Copy, check and plan the new model, and compile its kernels, while the old one answers."""
        old, room = self.switch.service, self._budget.room
        plan = old.memory_plan(self.limits.queue)
        spare = min(MOST_LOADING_BYTES, room - (plan.peak - old.session.budget.reserved if plan else 0))
        size = min(room, max(spare, _copying_bytes(old.session.network)))
        beside = self._budget.reserve("the old model", room - size)

        def checked() -> Network:
            network = self._open(lambda: beside)
            beside.require(min(room, _copying_bytes(network)), "reading the new model", "A restart needs less.")
            return network

        with ExitStack() as loan:
            with self.switch.paused():  # or a busy server might never have this much free at once
                loan.enter_context(old.session.backend.borrow(size))
            network, digest = private_copy(self._request.model.model, checked)
            new = Service(self._session(network, self._budget), self._request, digest)
            if lost := old.routes - new.routes:
                raise ModelError(f"the new model cannot answer {' or '.join(sorted(lost))}. To serve it, restart")
            new.memory_plan(self.limits.queue)
            Session(network, self._runtime, beside).backend.prepare()  # as many compilers as fit beside the old model
        log_model(self._request.model, network)
        return new

    def _switch_to(self, new: Service) -> None:
        """Requests wait while the packed weights are exchanged, so the budget never has to hold two models."""
        old = self.switch.service
        with self.switch.paused():
            _unpack(old)
            try:
                new.warm_up()
            except Exception as error:
                error.__traceback__ = None  # which holds the packed weights
                _unpack(new)
                raise  # the old model's next batch packs its weights again
            self.switch.service = new


def _copying_bytes(network: Network) -> int:
    """Tensors are copied one at a time, and one that is stored in another type is in memory twice."""
    return 2 * max(value_bytes(network.graph, network.graph.parameters).values(), default=0)


def _unpack(service: Service) -> None:
    service.session.release()
    gc.collect()
