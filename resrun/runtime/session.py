"""`Session`: a classifier that is ready to run on this machine, and the memory that it may use."""

import threading
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resrun.engine.backend import Array, Backend
from resrun.engine.batching import run_batch
from resrun.engine.budget import PROCESS, WEIGHTS, Budget, Reservation
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.plan_memory import INFERENCE_PLANS, JOB_PLANS, MOST_PLANS, inference_plans_bytes
from resrun.engine.workspace import Workspace
from resrun.errors import ModelError, ShapeError, UsageError
from resrun.graph.int8_ops import FLOAT, parameter_bytes, value_types
from resrun.graph.layer_ops import GroupNorm
from resrun.models.checkpoints import recognised
from resrun.models.families.recognition import Hints
from resrun.models.formats.unwrap import unwrap
from resrun.models.network import Network
from resrun.models.signature import JOINED, Signature
from resrun.models.stages import stage_output
from resrun.models.weights import Tensors, Weights
from resrun.runtime.arrays import checked_images, require_inputs
from resrun.runtime.settings import Runtime
from resrun.system.pool import PerProcess
from resrun.system.signals import uninterrupted

if TYPE_CHECKING:
    from resrun.engine.training import TrainingBackend
    from resrun.graph.passes.backward import Learning

PROBABILITIES = ":probabilities"
RESULT_BYTES = 500  # beside its numbers: a path, and Python's objects

T = TypeVar("T")


class Session:
    """A network with its backend and memory budget. Thread-safe. Given a `budget`, it shares another session's."""

    def __init__(self, network: Network, runtime: Runtime, budget: Budget | None = None, name: str = "") -> None:
        self.network, self.runtime, self._name = network, runtime, name
        self._budget = budget or self._measured_budget()
        self._reservations: dict[str, Reservation] = {}
        self.turn = PerProcess(threading.RLock)  # held through a training step, so that a new call waits for it
        self._step_memory: list[Workspace] = []  # the last training step's, until inference wants the room
        self._backend: Backend | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel too, since their file may be gone, changed or on another machine."""
        with self.turn.get():
            return _unpickled, (self.runtime, replace(self.network, weights=self.copied_weights()))

    def _measured_budget(self) -> Budget:
        budget = self.runtime.budget().reserve("other ranks' results", self._buffered_results_bytes())
        plans = JOB_PLANS if self.runtime.whole_process else MOST_PLANS  # a command runs one job
        budget = budget.reserve(INFERENCE_PLANS, inference_plans_bytes(self.network.graph, plans))
        # Weights that are in memory were measured with the process. Under their own name they can be given back.
        held = parameter_bytes(self.network.graph) if isinstance(self.network.weights, dict) else 0
        return budget.reserve(PROCESS, budget.size_of(PROCESS) - held).reserve(WEIGHTS, held)

    @property
    def budget(self) -> Budget:
        """The current budget, with this session's reservations. Only `reserve` changes it."""
        return replace(self._budget, reservations={**self._budget.reservations, **self._reservations})

    def reserve(self, name: str, size: int, growth: float = 0) -> None:
        """Set the reservation `name` to `size` bytes; 0 removes it.

        It takes effect when the weights are next packed, or a training step is next planned.
        """
        if size:
            self._reservations[name] = Reservation(size, growth)
        else:
            self._reservations.pop(name, None)

    def fit(self, plan: Callable[["Session"], T]) -> T:
        """Call `plan(self)`. If that raises BudgetError, the message names a limit that every stage of it fits in."""
        return self.budget.fit(lambda each: plan(Session(self.network, self.runtime, each) if each.is_trial else self))

    def _buffered_results_bytes(self) -> int:
        """The most memory that other ranks' results take while they wait here to be yielded in order."""
        if not (waiting := self.runtime.ranks.max_buffered_results(self.runtime.threads)):
            return 0
        graph = self.network.graph
        shapes = graph.shapes_for(self.network.preprocessing.shape)
        widest = max(shapes[node.output][-1] for node in graph.nodes if len(shapes[node.output]) == 2)
        return waiting * (FLOAT_BYTES * widest + RESULT_BYTES)

    @property
    def name(self) -> str:
        return self._name or self.network.name

    @property
    def summary(self) -> str:
        return f"{len(self.network.classes)} classes" if self.network.classes else "no classifier"

    @property
    def backend(self) -> Backend:
        """The inference backend, made on first use. It computes any of the graph's values, or PROBABILITIES."""
        with self.turn.get():
            if self._backend is None:
                self._step_memory.clear()
                activation = self.network.task.activation
                graph = self.network.scoring_graph.followed_by(
                    type(activation).__name__.lower(), activation, PROBABILITIES
                )
                weights = self.network.weights
                if branches := self.signature.branches_of(self.network.graph):
                    graph, weights = branches.added_to(graph), ChainMap(branches.weights, weights)  # type: ignore[arg-type]
                self._backend = self.runtime.inference_backend(graph, weights, self.budget)
            return self._backend

    def training_backend(self, learning: "Learning") -> "TrainingBackend":
        return self.runtime.training_backend(self.network.scoring_graph, learning, self._step_memory)

    def is_current(self, backend: Backend) -> bool:
        """Whether `backend` is still this session's, which it is not once the weights have changed."""
        return backend is self._backend

    def release(self) -> None:
        """Free the packed weights. The next run packs them again."""
        self._backend = None

    def __call__(self, x: ArrayLike) -> Array:
        self.network.require_classifier()
        x, graph = checked_images(x, self.signature.takes_integers), self.network.graph
        if not len(x):
            return np.empty((0, self.network.width), np.float32)
        try:
            return run_batch(self.backend, graph, x)
        except ShapeError:
            graph.shapes({graph.inputs[0]: x.shape})  # raises again, with the caller's batch size, not a worker's
            raise

    def features(self, x: ArrayLike, stage: str) -> Array:
        x, graph = checked_images(x, self.signature.takes_integers), self.network.graph
        value = stage_output(graph, stage)
        if value_types(graph)[value] != FLOAT:
            raise UsageError(f"an int8 model keeps {stage}'s output as uint8. Use the float32 model that it came from")
        graph = graph.with_outputs([value])
        shape = graph.shapes({graph.inputs[0]: (max(1, len(x)), *x.shape[1:])})[value]
        return run_batch(self.backend, graph, x) if len(x) else np.empty((0, *shape[1:]), np.float32)

    @property
    def signature(self) -> Signature:
        graph = self.network.graph
        return self.network.signature or Signature(graph.inputs[0], graph.outputs[0])

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        graph, signature = self.network.graph, self.signature
        require_inputs(inputs, [signature.input])
        try:
            x = checked_images(inputs[signature.input], signature.takes_integers)
            x = signature.channels_first(x, self.network.preprocessing.shape[0])
            if not (branches := signature.branches_of(graph)):
                return {signature.output: signature.result(self(x))}
            outputs = branches.empty(x.shape)
            if len(x):
                branches.fill(outputs, run_batch(self.backend, replace(graph, outputs=(JOINED,)), x))
            return outputs
        except UsageError as error:
            raise type(error)(f"input {signature.input!r}: {error}") from None

    def mutable_weights(self) -> dict[str, NDArray[Any]]:
        """The weights as in-memory arrays that may be changed. It drops the backend's packed copies of them."""
        self.release()
        if not isinstance(weights := self.network.weights, dict):
            weights = dict(weights)
            self.reserve(WEIGHTS, parameter_bytes(self.network.graph))
            self.network = replace(self.network, weights=weights)
        return weights

    def copied_weights(self) -> dict[str, NDArray[Any]]:
        return {name: np.array(tensor) for name, tensor in self.network.weights.items()}

    def load_weights(self, tensors: Tensors) -> None:
        """Replace the weights with `tensors`, as `load_state_dict` does. If any tensor is refused, none is loaded."""
        with self.turn.get():
            # Opening drops prefixes such as `net.`, which this model's own names may have too.
            own = unwrap({name: name for name in self.network.weights}, lambda _: True, "The model")
            stored_names: Mapping[str, str] = {name: bare for bare, name in own.items()}
            if tensors.layouts.keys() - own.keys():  # it may be this network, under names that `load` takes
                with suppress(ModelError):  # tensors are the same in every variant that has this kind of norm
                    has_groups = any(isinstance(node.op, GroupNorm) for node in self.network.graph.nodes)
                    _, found, used = recognised(tensors, Hints(frozenset(["groups=1"] * has_groups)))
                    if found.graph.parameters == self.network.graph.parameters:
                        tensors, stored_names = used, found.stored_names
            new = Weights(tensors, self.network.graph, stored_names)
            for _ in new.values():  # reading checks them, and holding them all would double the memory
                pass
            weights = self.mutable_weights()
            self.network = replace(self.network, ood=None, refit=None)
            with uninterrupted():
                for name, tensor in new.items():
                    weights[name][...] = tensor


def _unpickled(runtime: Runtime, network: Network) -> Session:
    return Session(network, runtime.another(parameter_bytes(network.graph)))
