"""SGD steps on a model's own weights, within the model's memory budget."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from resrun.api.model import Model
from resrun.engine.backend import Array
from resrun.engine.lowering import Target
from resrun.engine.partitions import MemoryPlan
from resrun.engine.plan import FLOAT_BYTES, Plan
from resrun.engine.reference import interpret
from resrun.engine.step_planning import StepPlan, explain_step, plan_step
from resrun.engine.trace import Trace
from resrun.engine.workspace import Workspace
from resrun.errors import TrainingError
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import SETTINGS, TARGETS, Learning, pending_of, training_step
from resrun.kernels.library import Library
from resrun.system.pool import PerProcess

KEPT_PLANS = 4


@dataclass(frozen=True)
class Sgd:
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool

    def settings(self, apply: bool) -> Array:
        return np.array([self.lr, self.momentum, self.weight_decay, self.nesterov, apply], np.float32)


def diverged(lr: float, what: str = "the loss") -> TrainingError:
    return TrainingError(f"{what} is no longer finite. The learning rate, {lr:g}, is probably too high: try a third")


class Stepper:
    """`reserved` bytes of the budget are left for the caller. `part` fixes how a batch is split."""

    transfer_bytes = 0  # what it takes to exchange gradients with other processes

    def __init__(self, model: Model, learning: Learning, reserved: int = 0, part: int | None = None) -> None:
        self._model, self._learning, self._reserved, self._part = model, learning, reserved, part
        self._runtime = model._runtime
        self.state: dict[str, Array] = {}  # the optimiser's tensors
        self._plans: dict[Shape, StepPlan] = {}
        self._libraries: list[Library] = []
        self._helpers = PerProcess(partial(ThreadPoolExecutor, self._runtime.threads, "resrun"))

    @property
    def learned_bytes(self) -> int:
        shapes = self._model._network.graph.parameters
        return FLOAT_BYTES * sum(math.prod(shapes[name]) for name in self._learning.rates)

    def plan(self, x: Shape) -> StepPlan | None:
        """None on the Interpreter backend. Raises BudgetError before any memory is taken."""
        if self._runtime.backend != "CPU":
            return None
        if x not in self._plans:
            target = Target(self._runtime.isa, self._runtime.threads, training=True)
            budget = self._model._training_budget(self).spending(self._reserved + self.transfer_bytes)
            plan = plan_step(self._model._network.graph, x, self._learning, target, budget, self._part)
            self._plans = dict([*self._plans.items(), (x, plan)][-KEPT_PLANS:])
        return self._plans[x]

    def memory_plan(self, x: Shape, likely_reserved: int) -> MemoryPlan | None:
        chosen, budget = self.plan(x), self._model._training_budget(self)
        return explain_step(chosen, x[0], budget.fixed + likely_reserved, budget.limit) if chosen else None

    def prepare(self, x: Shape) -> None:
        """Plan, and compile if this machine never has. That comes first, so that the weights are not yet read."""
        if chosen := self.plan(x):
            self._libraries = self._model._budget.libraries(chosen.plan.kernel_sets, self._runtime.isa)

    def step(
        self, x: Array, targets: Array, sgd: Sgd, *, apply: bool = True, trace: Trace | None = None
    ) -> tuple[float, Array]:
        """The loss and the logits. Without `apply`, the gradients wait to be added to the next step's."""
        self.prepare(x.shape)
        with self._model._turn.get():
            result = self._step(x, targets, sgd, apply, trace)
            self._count_batch(sgd)
            return result

    def _step(
        self,
        x: Array,
        targets: Array,
        sgd: Sgd,
        apply: bool,
        trace: Trace | None,
        reached: Callable[[int], None] | None = None,
    ) -> tuple[float, Array]:
        """`reached` is told of the stops in the batch's last part."""
        chosen = self.plan(x.shape)
        part = chosen.part if chosen else len(x)
        loss, logits = 0.0, []
        for start in range(0, len(x), part):
            is_last = start + part >= len(x)
            inputs = {
                self._model._network.graph.inputs[0]: x[start : start + part],
                TARGETS: targets[start : start + part],
                SETTINGS: sgd.settings(apply and is_last),
            }
            part_loss, part_logits = (
                self._run(chosen, inputs, trace, reached if is_last else None) if chosen else self._interpret(inputs)
            )
            if not np.isfinite(part_loss[0]):
                for name in self.state.keys() & map(pending_of, self._learning.rates):
                    self.state[name].fill(0)
                raise diverged(sgd.lr)
            loss += float(part_loss[0])
            logits.append(part_logits)
        return loss, np.concatenate(logits)[: len(x)]

    def _count_batch(self, sgd: Sgd) -> None:
        network = self._model._network
        for node in network.graph.nodes:
            if node.name in self._learning.batch_statistics:
                network.weights[f"{node.name}.num_batches_tracked"][...] += 1
                if not np.isfinite(network.weights[node.inputs["variance"]]).all():  # the loss survives this
                    raise diverged(sgd.lr, f"the variance in {node.name}")

    def restore(self, state: Mapping[str, Array]) -> None:
        self.state = dict(state)
        self._tensors([])

    def collect_pending(self) -> None:
        """Make `state` hold all of the gradients that wait for an update, so that it can be saved."""

    def _stops(self, plan: Plan) -> Sequence[int]:
        return ()

    def _tensors(self, state: Iterable[tuple[str, Shape]]) -> dict[str, Array]:
        weights = self._model._weights_to_change()
        self.state |= {name: np.zeros(shape, np.float32) for name, shape in state if name not in self.state}
        self._model._held[self] = sum(tensor.nbytes for tensor in self.state.values())
        return weights | self.state

    def _interpret(self, inputs: dict[str, Array]) -> list[Array]:
        graph: Graph = self._model._network.graph
        step = training_step(graph, inputs[graph.inputs[0]].shape, self._learning)
        return interpret(step.graph(), inputs, self._tensors(step.state.items()))

    def _run(
        self, chosen: StepPlan, inputs: dict[str, Array], trace: Trace | None, reached: Callable[[int], None] | None
    ) -> list[Array]:
        plan, slot = chosen.plan, self._model._training_memory
        if not (slot and slot[0].plan is plan):
            slot.clear()
            tensors = self._tensors(chosen.step.state.items())
            slot.append(Workspace.on_arrays(plan, tensors, self._libraries, self._stops(plan)))
        workspace = slot[0]
        for name, tensor in plan.inputs.items():
            view = workspace.view(tensor)
            # A short last part is filled up with blank images whose targets are zero, so they add no gradient.
            view[: len(inputs[name])], view[len(inputs[name]) :] = inputs[name], 0
        workspace.run(self._helpers.get(), trace, {}, reached)
        return [workspace.view(tensor).copy() for tensor in plan.outputs.values()]
