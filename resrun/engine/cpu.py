"""The fast backend: plans a graph for each input shape, packs its weights once, and runs the kernels."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from resrun.engine import scheduling, tuning
from resrun.engine.backend import Array, Footprint, Inputs, NamedTensors, Schedule, Unwritten, Workload
from resrun.engine.budget import Budget
from resrun.engine.ledger import Ledger
from resrun.engine.lowering import Target, kernel_sets, lower
from resrun.engine.lowering.int8 import winograd_safe_weights
from resrun.engine.partitions import MemoryPlan
from resrun.engine.plan import Buffer, Plan, PlanSizes, Storage
from resrun.engine.plan_memory import INFERENCE_PLANS, MOST_PLANS, inference_plans_within
from resrun.engine.program import Memory, Program, allocate
from resrun.engine.trace import Trace
from resrun.engine.workspace import Workspace
from resrun.graph.blocks import blocks
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.graph.passes.bfloat16 import bfloat16_dtypes
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.gating import with_gates_fused
from resrun.kernels.isa import InstructionSet, strip_widths
from resrun.kernels.library import Library, compiler_bytes
from resrun.system.cores import host_cores
from resrun.system.machine import reusing_freed_memory
from resrun.system.pool import Lane, PerProcess

KEPT_SIZES = 64  # of the plans that were tried

T = TypeVar("T")


@dataclass
class _Process:
    ledger: Ledger
    setup: threading.Lock = field(default_factory=threading.Lock)


def _plan(graph: Graph, shapes: tuple[tuple[str, Shape], ...], outputs: tuple[str, ...], target: Target) -> Plan:
    """Fuse and lower the part of the graph that computes `outputs`."""
    results, graph = graph.outputs, graph.with_outputs(outputs)
    graph.shapes(dict(shapes))  # so that errors name the user's layers, not the fused ones
    graph = for_inference(graph)
    dtypes = bfloat16_dtypes(graph, dict(shapes), results) if target.bfloat16 else {}
    return lower(with_gates_fused(graph), dict(shapes), target, dtypes)


class CpuBackend:
    """Safe to call from several threads: they share the packed weights, and each run has its own arena."""

    def __init__(
        self,
        graph: Graph,
        weights: NamedTensors,
        threads: int,
        budget: Budget,
        isa: InstructionSet,
        bfloat16: bool = False,
    ) -> None:
        self._threads, self._budget, self._bfloat16 = threads, budget, bfloat16
        self._isa, source = tuning.tuned(isa)
        self._kernel_sets = [*kernel_sets(graph, Target(isa, bfloat16=bfloat16)), "pixels"]
        self._may_tune = source == tuning.UNMEASURED and budget.room >= compiler_bytes(self._kernel_sets)
        self._is_prepared = False
        self._last_schedule: tuple[object, Schedule] | None = None
        self._weights, self._helpers = weights, Lane(threads)
        self._winograd_safe = winograd_safe_weights(graph, weights)
        self._kept: dict[Buffer, Memory] = {}
        # These closures do not refer to `self`, so dropping a model frees its memory at once.
        self._process = PerProcess(lambda: _Process(Ledger(budget.room, max_idle=threads + 2)))
        latest = lru_cache(1)(partial(_plan, graph))  # the last that is tried is often the one that runs
        self._plan = lru_cache(inference_plans_within(graph, budget.size_of(INFERENCE_PLANS)))(latest)
        self._sizes = lru_cache(KEPT_SIZES)(lambda *key: latest(*key).sizes)
        # Side branches run only on request, so they affect neither the batch size nor what is streamed.
        self._graph = graph = graph.with_outputs(graph.outputs)
        self._best_batch = lru_cache(MOST_PLANS)(partial(scheduling.best_batch, graph))
        large = frozenset(name for name, shape in graph.parameters.items() if len(shape) > 1)
        self._block_weights = [large & {v for node in block for v in node.inputs.values()} for block in blocks(graph)]

    def plan(self, load: Workload, schedule: Schedule) -> Plan:
        return self._plan(*self._plan_cache_key(load, schedule))

    def _plan_cache_key(self, load: Workload, schedule: Schedule) -> tuple[object, ...]:
        return ((self._graph.inputs[0], (schedule.batch, *load.image)),), (load.output,), self._target(schedule)

    def _target(self, schedule: Schedule) -> Target:
        how = schedule.threads, schedule.winograd, schedule.streamed
        return Target(self._isa, *how, cores=host_cores(), bfloat16=self._bfloat16, winograd_safe=self._winograd_safe)

    def best_batch(self, image: Shape) -> int:
        """The fastest batch size for one worker on images of shape (C, H, W), memory allowing. Cached by shape."""
        return self._best_batch(image)

    def schedule(self, load: Workload) -> Schedule:
        """The fastest workers, threads and batch size for `load` that fit in memory. Raises BudgetError."""

        def plan(schedule: Schedule) -> PlanSizes:
            return self._sizes(*self._plan_cache_key(load, schedule))

        if (last := self._last_schedule) and last[0] == (load, self._isa):  # as for each image that is served
            return last[1]
        batch = self.best_batch(load.image)
        if load.in_memory:
            batch = max(batch, host_cores().fitted(scheduling.BATCH))
        choose = partial(scheduling.choose, load, self._threads, batch)
        schedule = self._fit(lambda budget: choose(budget, plan, self._block_weights))
        self._last_schedule = (load, self._isa), schedule
        return schedule

    def schedule_whole(self, shapes: Mapping[str, Shape], in_place: frozenset[str]) -> Footprint:
        """Schedule one run on inputs that cannot be split into batches. Inputs in `in_place` are not copied."""

        def plan(schedule: Schedule) -> Plan:
            return self._plan(tuple(shapes.items()), self._graph.outputs, self._target(schedule))

        from_file = frozenset(name for name, shape in self._graph.parameters.items() if len(shape) > 1)
        return self._fit(lambda budget: scheduling.choose_whole(self._threads, budget, plan, in_place, from_file))

    def _fit(self, choose: Callable[[Budget], T]) -> T:
        """Call `choose` within the budget. The limit in a BudgetError also allows for compiling, if needed."""

        def plan(budget: Budget) -> T:
            chosen = choose(budget)
            if budget.is_trial:
                budget.libraries(self._kernel_sets, self._isa)
            return chosen

        return self._budget.fit(plan)

    def lane(self, schedule: Schedule) -> Lane:
        """The thread pool for the workers. With a worker per thread it is the intra-op pool, so idle ones help."""
        return self._helpers if schedule.workers == self._threads else Lane(schedule.workers)

    def run(
        self, inputs: Inputs, outputs: Sequence[str], schedule: Schedule, trace: Trace | None = None
    ) -> list[Array]:
        shapes = tuple((name, x.shape) for name, x in inputs.items())
        plan = self._plan(shapes, tuple(outputs), self._target(schedule))
        process = self._process.get()
        with self._workspace(plan, process) as workspace, reusing_freed_memory() if schedule.once else nullcontext():
            for name, tensor in plan.inputs.items():
                if isinstance(x := inputs[name], Unwritten):
                    x.write(workspace.view(tensor))
                else:
                    workspace.fill(tensor, x)
            in_place = {name: np.require(inputs[name], np.float32, ("C", "A")) for name in inputs.keys() - plan.inputs}
            workspace.run(self._helpers, trace, in_place)
            return [workspace.view(plan.outputs[name]).astype(np.float32, order="C") for name in outputs]

    def memory_plan(self, load: Workload, schedule: Schedule) -> MemoryPlan:
        return scheduling.explain(self._graph, load, schedule, self.plan(load, schedule), self._budget)

    def reserve(self, size: int) -> AbstractContextManager[float]:
        return self._process.get().ledger.reserve(size)

    @contextmanager
    def borrow(self, size: int) -> Iterator[None]:
        """Hold `size` bytes. If they do not fit beside the packed weights, those are dropped and repacked later."""
        ledger = self._process.get().ledger
        with ledger.borrow(size):
            if ledger.kept + size > ledger.total:
                self._kept = {}  # the ledger still counts them, which keeps their room free for repacking
            yield

    def prepare(self) -> None:
        """Load or compile the kernels. On a CPU that is not yet tuned, first time the sparse kernel."""
        if self._is_prepared:
            return
        held = self._process.get().ledger.kept
        if self._may_tune:
            self._may_tune = False
            strips = (replace(self._isa, strip_vectors=width) for width in strip_widths(self._isa))
            self._budget.libraries(self._kernel_sets, *strips, held=held)
            tuning.tune(self._isa)
            self._isa, _ = tuning.tuned(self._isa)
        self._budget.libraries(self._kernel_sets, self._isa, held=held)
        self._is_prepared = not self._budget.is_trial

    @contextmanager
    def _workspace(self, plan: Plan, process: _Process) -> Iterator[Workspace]:
        """Borrow memory for one run of `plan`, reusing an idle workspace if there is one."""
        missing = sum(buffer.nbytes for buffer in plan.kept.difference(self._kept))
        size = missing + max(plan.arena_bytes + plan.streamed_bytes, plan.read_bytes if missing else 0)
        with process.ledger.borrow(size, plan) as held:
            if held:
                workspace = held.pop()
            else:
                with process.setup:
                    libraries = self._budget.libraries(plan.kernel_sets, plan.isa, held=process.ledger.kept)
                    self._load_and_pack_weights(plan, process, libraries)
                    workspace = Workspace(plan, self._kept, self._weights, libraries)
            yield workspace
            held.append(workspace)  # not after an interrupt, when a helper may still be writing to it

    def _load_and_pack_weights(self, plan: Plan, process: _Process, libraries: Sequence[Library]) -> None:
        """Load the parameters and pack the constants that `plan` needs and that no earlier plan has made."""
        wanted = sum(buffer.nbytes for buffer in {*self._kept, *plan.kept})
        if wanted + max(plan.arena_bytes + plan.streamed_bytes, plan.read_bytes) > process.ledger.total:
            process.ledger.drop_idle()  # this run is alone, and needs the room of other plans' weights
            self._kept = {} if wanted > plan.kept_bytes else self._kept
        missing = plan.kept.difference(self._kept)
        kept = self._kept | {b: self._weights[b.name] for b in missing if b.storage is Storage.PARAMETER}
        constants = {buffer for buffer in missing if buffer.storage is Storage.CONSTANT}
        block = allocate(sum(buffer.nbytes for buffer in constants))
        for buffer in constants:
            kept[buffer], block = buffer.at(block), block[buffer.nbytes :]
        steps = [step for step in plan.setup if constants.intersection(step.buffers)]
        scratch = [allocate(max((step.scratch_bytes for step in steps), default=0)) for _ in range(self._threads)]

        def memory(buffer: Buffer) -> Memory:
            return kept[buffer] if buffer in kept else self._weights[buffer.name]

        for step in steps:  # one at a time, so that one layer's unpacked weights are in memory at most
            Program([step], memory, scratch, libraries).run(self._helpers)
        self._kept = kept
        process.ledger.kept = sum(buffer.nbytes for buffer in kept)
