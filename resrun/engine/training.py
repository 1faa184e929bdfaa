"""Running training steps: on the fast kernels, or on the reference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Protocol

from resrun.engine.backend import Array, NamedTensors
from resrun.engine.budget import Budget
from resrun.engine.lowering import Target, lower
from resrun.engine.plan import Plan
from resrun.engine.reference import interpret
from resrun.engine.step_planning import StepPlan, plan_step
from resrun.engine.trace import Trace
from resrun.engine.workspace import Workspace
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import Learning, training_step
from resrun.kernels.library import Library
from resrun.system.pool import Lane, in_parts

KEPT_PLANS = 4
MIN_COPIED_FLOATS = 1 << 18  # by one thread

# Given the shapes of the optimiser state, returns that state and the weights, which a step updates in place.
TensorSource = Callable[[Mapping[str, Shape]], NamedTensors]


@dataclass(frozen=True)
class MicroBatch:
    """The images of a batch that run at once, with their targets and the optimiser's settings."""

    batch: Shape
    inputs: Mapping[str, Array]
    trace: Trace | None = None
    # Groups of gradients, in the order a step completes them. `completed` is called with the number done.
    buckets: Sequence[Collection[str]] = ()
    completed: Callable[[int], None] | None = None


class TrainingBackend(Protocol):
    def plan(self, batch: Shape, budget: Budget, micro_batch: int | None) -> StepPlan | None:
        """Plan a step, or return None if the backend plans no memory. Raises BudgetError before allocating."""

    def prepare(self, batch: Shape, budget: Budget) -> None:
        """Load or compile the kernels for a batch shape that has been planned."""

    def train_step(self, micro_batch: MicroBatch, tensors: TensorSource) -> list[Array]:
        """Run the forward pass, backward pass and update of a micro-batch. Returns the loss and the logits."""

    def update(self, updates: Graph, inputs: Mapping[str, Array], tensors: NamedTensors) -> None:
        """Run a graph of optimiser updates alone. The graph and the tensors must be the same in every call."""


@dataclass
class ReferenceTraining:
    graph: Graph
    learning: Learning

    def plan(self, batch: Shape, budget: Budget, micro_batch: int | None) -> None:
        return None

    def prepare(self, batch: Shape, budget: Budget) -> None:
        pass

    def train_step(self, micro_batch: MicroBatch, tensors: TensorSource) -> list[Array]:
        step = training_step(self.graph, micro_batch.batch, self.learning)
        return interpret(step.graph(), micro_batch.inputs, tensors(step.state))

    def update(self, updates: Graph, inputs: Mapping[str, Array], tensors: NamedTensors) -> None:
        interpret(updates, inputs, tensors)


@dataclass
class CpuTraining:
    graph: Graph
    learning: Learning
    target: Target
    memory: list[Workspace]  # caches the last step's workspace. The model empties it when inference needs the memory
    _plans: dict[Shape, StepPlan] = field(default_factory=dict)
    _libraries: Sequence[Library] = ()
    _updater: Workspace | None = None

    def __post_init__(self) -> None:
        self._helpers = Lane(self.target.threads)

    def plan(self, batch: Shape, budget: Budget, micro_batch: int | None) -> StepPlan:
        if batch not in self._plans:  # never replanned for a new budget, since micro-batching changes the bits
            plan = plan_step(self.graph, batch, self.learning, self.target, budget, micro_batch)
            self._plans = dict([*self._plans.items(), (batch, plan)][-KEPT_PLANS:])
        return self._plans[batch]

    def prepare(self, batch: Shape, budget: Budget) -> None:
        held = sum(workspace.plan.arena_bytes for workspace in self.memory)
        self._libraries = budget.libraries(self._plans[batch].plan.kernel_sets, self.target.isa, held=held)

    def train_step(self, micro_batch: MicroBatch, tensors: TensorSource) -> list[Array]:
        chosen = self._plans[micro_batch.batch]
        plan = chosen.plan
        if not (self.memory and self.memory[0].plan is plan):
            self.memory.clear()
            stops = _bucket_end_steps(plan, micro_batch.buckets)
            self.memory.append(Workspace.on_arrays(plan, tensors(chosen.step.state), self._libraries, stops))
        workspace = self.memory[0]
        for name, tensor in plan.inputs.items():
            given = micro_batch.inputs[name]
            # A short last micro-batch is padded with blank images whose targets are zero, so they add no gradient.
            workspace.view(tensor)[len(given) :] = 0
            threads = min(plan.threads, given.size // MIN_COPIED_FLOATS)
            in_parts(partial(workspace.fill, tensor, given), len(given), threads)
        workspace.run(self._helpers, micro_batch.trace, {}, micro_batch.completed)
        return [workspace.view(tensor).copy() for tensor in plan.outputs.values()]

    def update(self, updates: Graph, inputs: Mapping[str, Array], tensors: NamedTensors) -> None:
        if self._updater is None:
            plan = lower(updates, {name: x.shape for name, x in inputs.items()}, self.target)
            self._updater = Workspace.on_arrays(plan, tensors, self._libraries)
        for name, tensor in self._updater.plan.inputs.items():
            self._updater.view(tensor)[:] = inputs[name]
        self._updater.run(self._helpers)


def _bucket_end_steps(plan: Plan, buckets: Sequence[Collection[str]]) -> list[int]:
    """For each bucket, the number of steps after which that bucket and all earlier ones are complete."""
    done = {buffer.name: count for count, step in enumerate(plan.steps, 1) for buffer in step.buffers}
    return list(accumulate((max(map(done.__getitem__, bucket), default=0) for bucket in buckets), max))
