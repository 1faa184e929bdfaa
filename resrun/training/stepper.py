"""SGD steps on a model's own weights, within the model's memory budget."""

import logging
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from resrun.engine.backend import Array
from resrun.engine.budget import WEIGHTS, Budget
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.plan_memory import STEP_PLANS, step_plans_bytes
from resrun.engine.step_planning import StepPlan
from resrun.engine.trace import Trace
from resrun.engine.training import KEPT_PLANS, MicroBatch
from resrun.errors import TrainingError
from resrun.graph.int8_ops import parameter_bytes
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import KEYS, SETTINGS, TARGETS, Learning, accumulated_grad_of
from resrun.runtime.session import Session

log = logging.getLogger("resrun")


@dataclass(frozen=True)
class Sgd:
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool

    def settings(self, apply: bool) -> Array:
        return np.array([self.lr, self.momentum, self.weight_decay, self.nesterov, apply], np.float32)


def dropout_keys(random: np.random.Generator, images: int) -> Array:
    """A dropout seed for each image, exact in float32, so that masks do not depend on how a batch is split."""
    return random.integers(1 << 24, size=images).astype(np.float32)


class Batch(NamedTuple):
    x: Array
    targets: Array
    keys: Array  # from `dropout_keys`
    trace: Trace | None


class Stepper:
    """Runs SGD steps on a session's weights. `micro_batch` fixes how many images run at once.

    `reserved` bytes of the budget are left for the caller, who gives batches of at most `shapes` different shapes.
    """

    transfer_bytes = 0  # what it takes to exchange gradients with other processes
    saves_exactly = True  # whether `gather_accumulated_grads` leaves the run bit-identical

    def __init__(
        self,
        session: Session,
        learning: Learning,
        reserved: int = 0,
        micro_batch: int | None = None,
        shapes: int = KEPT_PLANS,
    ) -> None:
        session.network.require_classifier()
        self.session, self._learning, self._reserved, self.micro_batch = session, learning, reserved, micro_batch
        self.state: dict[str, Array] = {}  # the optimiser's tensors
        self._backend = session.training_backend(learning)
        self._state_name = f"optimiser state {id(self)}"  # a model may have several
        weakref.finalize(self, session.reserve, self._state_name, 0)
        self._planning_bytes = step_plans_bytes(session.network.scoring_graph, min(shapes, KEPT_PLANS))
        self._bucket_names: Sequence[Collection[str]] = ()

    @property
    def learned_bytes(self) -> int:
        shapes = self.session.network.graph.parameters
        return FLOAT_BYTES * sum(math.prod(shapes[name]) for name in self._learning.rates)

    @property
    def uses_batch_statistics(self) -> bool:
        return bool(self._learning.batch_statistics)

    @property
    def budget(self) -> Budget:
        """The session's budget, with the weights in memory but not this optimiser's state, which a plan counts."""
        weights = parameter_bytes(self.session.network.graph)
        return self.session.budget.reserve(WEIGHTS, weights).reserve(self._state_name, 0)

    def plan(self, x: Shape) -> StepPlan | None:
        """Plan a step on a batch of shape `x`. None on the Interpreter. Raises BudgetError before allocating."""
        if self.session.budget.size_of(STEP_PLANS) < self._planning_bytes:
            self.session.reserve(STEP_PLANS, self._planning_bytes)
            self.session.release()  # the packed weights may have filled the room that planning now takes
        budget = self.budget.reserve("batches", self._reserved).reserve("gradient exchange", self.transfer_bytes)
        return self._backend.plan(x, budget, self.micro_batch)

    def prepare(self, x: Shape) -> None:
        """Plan the step, and compile its kernels if they are not cached, before the weights take up memory."""
        x = max(1, x[0]), *x[1:]  # a rank with no image still makes the update
        self.plan(x)
        self._backend.prepare(x, self.session.budget)

    def step(
        self, x: Array, targets: Array, keys: Array, sgd: Sgd, *, apply: bool = True, trace: Trace | None = None
    ) -> tuple[float, Array]:
        """One SGD step; returns the loss and the logits. Without `apply`, it only accumulates the gradients."""
        self.prepare(x.shape)
        with self.session.turn.get():
            result = self._step(Batch(x, targets, keys, trace), sgd, apply)
            self._increment_batches_tracked()
            return result

    def _step(
        self, batch: Batch, sgd: Sgd, apply: bool, completed: Callable[[int], None] | None = None
    ) -> tuple[float, Array]:
        """Run each micro-batch. During the last, `completed` gets the number of finished gradient buckets."""
        x, targets, keys, trace = batch
        chosen = self.plan(x.shape)
        size = chosen.micro_batch if chosen else len(x)
        loss, logits = 0.0, []
        for start in range(0, len(x), size):
            is_last = start + size >= len(x)
            inputs = {
                self.session.network.graph.inputs[0]: x[start : start + size],
                TARGETS: targets[start : start + size],
                KEYS: keys[start : start + size],
                SETTINGS: sgd.settings(apply and is_last),
            }
            micro_batch = MicroBatch(x.shape, inputs, trace, self._bucket_names, completed if is_last else None)
            micro_loss, micro_logits = self._backend.train_step(micro_batch, self._weights_and_state)
            if not np.isfinite(micro_loss[0]):
                for name in self.state.keys() & map(accumulated_grad_of, self._learning.rates):
                    self.state[name].fill(0)
                raise TrainingError(
                    f"the loss is no longer finite. The learning rate, {sgd.lr:g}, is probably too high: try a third"
                )
            loss += float(micro_loss[0])
            logits.append(micro_logits)
        return loss, np.concatenate(logits)[: len(x)]

    def _increment_batches_tracked(self) -> None:
        network = self.session.network = replace(self.session.network, ood=None, refit=None)
        for node in network.graph.nodes:
            if node.name in self._learning.batch_statistics:
                network.weights[f"{node.name}.num_batches_tracked"][...] += 1

    def restore(self, state: Mapping[str, Array]) -> None:
        self.state = dict(state)
        self._weights_and_state({})

    def gather_accumulated_grads(self) -> None:
        """Gather every rank's accumulated gradients into rank 0's `state`, so that they can be saved."""

    def _weights_and_state(self, state: Mapping[str, Shape]) -> dict[str, Array]:
        weights = self.session.mutable_weights()
        self.state |= {name: np.zeros(shape, np.float32) for name, shape in state.items() if name not in self.state}
        self.session.reserve(self._state_name, sum(tensor.nbytes for tensor in self.state.values()))
        return weights | self.state
