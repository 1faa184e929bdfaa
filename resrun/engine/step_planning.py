"""Choosing the fastest way to take a training step inside a memory budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from resrun.engine.budget import Budget
from resrun.engine.lowering import Target, lower
from resrun.engine.partitions import MemoryPlan, describe
from resrun.engine.plan import FLOAT_BYTES, Plan
from resrun.graph.blocks import Block
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import Learning, TrainingStep, training_step
from resrun.graph.passes.recompute import Keep, Partition, Partitioner, backward_of, bfloat16_activations, peak_of
from resrun.system.counting import ceil_div

MIN_FULL_SPEED_MICRO_BATCH = 4  # images; with fewer, packing and updating the weights outweighs recomputing


@dataclass(frozen=True)
class StepPlan:
    """A training step's plan. `micro_batch` is below the batch size only if no BatchNorm uses batch statistics."""

    plan: Plan
    micro_batch: int
    step: TrainingStep
    partitions: tuple[Partition, ...]
    extra_work: float  # the cost of recomputation, as a fraction of the step

    @property
    def nbytes(self) -> int:
        return self.plan.arena_bytes + _bytes(self.step.state)


def _bytes(shapes: Mapping[str, Shape]) -> int:
    return FLOAT_BYTES * sum(map(math.prod, shapes.values()))


class _Planner:
    """Plans a training step for one micro-batch size."""

    def __init__(self, graph: Graph, x: Shape, learning: Learning, target: Target) -> None:
        self._step, self._micro_batch = training_step(graph, x, learning), x[0]
        # The forward pass continues from the bfloat16 values, so recomputing from them gives the same bits.
        self._target, self._dtypes = target, bfloat16_activations(self._step) if target.bfloat16 else {}
        self._partitioner = Partitioner(self._step, self._dtypes)

    def _lower(self, partitions: tuple[Partition, ...]) -> StepPlan:
        plan = lower(self._step.graph(backward_of(partitions)), self._step.inputs, self._target, self._dtypes)
        extra_work = sum(partition.cost for partition in partitions) / self._partitioner.step_cost
        return StepPlan(plan, self._micro_batch, self._step, partitions, extra_work)

    def keeping_all(self, room: int) -> StepPlan | None:
        """The plan that recomputes nothing, or None if it needs more than `room` bytes."""
        partitions = self._partitioner.keeping_all()
        if FLOAT_BYTES * peak_of(partitions) > 2 * room:  # too far off to be worth placing
            return None
        plan = self._lower(partitions)
        return plan if plan.nbytes <= room else None

    def recomputing(self, room: int) -> StepPlan:
        """The cheapest plan that fits or, if none does, the smallest.

        The partitioner only estimates: temporaries and gaps add to the arena, and writing in place takes from it.
        So each choice is placed for real, and the allowance shrinks by what was over.
        """
        floats = 1.25 * (room - _bytes(self._step.state)) / FLOAT_BYTES
        while partitions := self._partitioner.cheapest(floats):
            plan = self._lower(partitions)
            if plan.nbytes <= room:
                return plan
            floats = peak_of(partitions) - max(0.02 * floats, (plan.nbytes - room) / FLOAT_BYTES)
            del plan  # before the next is made: `plan_memory` counts on that
        return self._lower(self._partitioner.smallest())


def plan_step(
    graph: Graph, x: Shape, learning: Learning, target: Target, budget: Budget, micro_batch: int | None = None
) -> StepPlan:
    """The fastest plan that fits the budget, or a BudgetError. `micro_batch` fixes the size, as when resuming."""

    @lru_cache(1)
    def planner(images: int) -> _Planner:
        accumulates = learning.accumulates or images < x[0]
        return _Planner(graph, (images, *x[1:]), replace(learning, accumulates=accumulates), target)

    micro_batches = [micro_batch] if micro_batch else [x[0]] if learning.batch_statistics else list(_halvings(x[0]))
    quick = [images for images in micro_batches if images >= MIN_FULL_SPEED_MICRO_BATCH] or micro_batches[:1]
    for images in quick:
        if whole := planner(images).keeping_all(budget.room):
            return whole
    smallest = planner(micro_batches[-1]).recomputing(budget.room)
    least = smallest.nbytes
    # Micro-batches need memory for accumulated gradients, so the whole batch may fit when they do not.
    for images in micro_batches if least <= budget.room else micro_batches[:1]:
        plan = smallest if images == micro_batches[-1] else planner(images).recomputing(budget.room)
        if plan.nbytes <= budget.room:
            return plan
        least = min(least, plan.nbytes)
        del plan
    advice = "A smaller model or image size needs less, as does --freeze."
    if learning.batch_statistics:
        advice += " So do --freeze-bn, and a smaller batch with --accumulate; both change BatchNorm's statistics."
    raise budget.refusal(least, f"training at batch {x[0]}", advice)


def _halvings(images: int) -> Iterator[int]:
    yield images
    if images > 1:
        yield from _halvings(ceil_div(images, 2))


def explain_step(chosen: StepPlan, batch: int, fixed: int, limit: int) -> MemoryPlan:
    graph = chosen.step.forward
    summary = f"training at batch {batch}" + (f", {chosen.micro_batch} at a time" if chosen.micro_batch < batch else "")
    shapes = graph.shapes(chosen.step.inputs)
    cost = f"recomputing adds about {chosen.extra_work:.0%} more work" if chosen.extra_work else "nothing recomputed"
    partitions = describe(graph, shapes, chosen.plan, _merged_partitions(chosen.partitions))
    return MemoryPlan(summary, partitions, fixed + chosen.nbytes, limit, cost)


def _merged_partitions(partitions: Sequence[Partition]) -> list[tuple[Block, str]]:
    """The partitions' nodes and treatments, merging adjacent partitions that keep all their activations."""
    runs: list[tuple[Block, str]] = []
    for partition in partitions:
        joins = partition.keep is Keep.ALL and runs and runs[-1][1] == Keep.ALL.value
        runs.append(((runs.pop()[0] if joins else ()) + partition.nodes, partition.keep.value))
    return runs
