"""Choosing the fastest way to run a job inside a memory budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from resrun.engine.backend import Footprint, Schedule, Workload
from resrun.engine.budget import Budget
from resrun.engine.partitions import MemoryPlan, describe
from resrun.engine.plan import Plan, PlanSizes
from resrun.graph.blocks import Block, blocks
from resrun.graph.graph import Graph, multiply_adds
from resrun.graph.int8_ops import value_bytes
from resrun.graph.ops import Shape
from resrun.system.counting import ceil_div
from resrun.system.machine import REUSED_BYTES, format_bytes
from resrun.system.text import counted

# Three images fill the tiles of a ResNet's late stages and cut the traffic in weights. More overflow the cache.
BATCH = 3
PRODUCTS_PER_WEIGHT = 256  # in a batch; then reading a weight from memory takes a small share of the time
LARGEST_BATCH = 64
CACHED_WEIGHTS = 1 << 20
STREAMING_BATCHES = 8, 4, 2, 1  # weights that are read for each batch should serve many images
STREAMING_ARENA_SHARE = 0.3  # of the free memory; the rest caches weights
SHARING_POWER = 0.85  # n threads that share one image's layers are n ** SHARING_POWER times as fast

Planner = Callable[[Schedule], Plan]


def best_batch(graph: Graph, image: Shape) -> int:
    """The best batch size for one worker. Large linear layers need many images to amortise reading the weights."""
    shapes = graph.shapes_for(image)
    products = sum(multiply_adds(node, shapes) for node in graph.nodes)
    weights = sum(map(math.prod, graph.parameters.values()))
    wanted = PRODUCTS_PER_WEIGHT * weights // max(1, products) if weights > CACHED_WEIGHTS else 0
    return max(BATCH, min(LARGEST_BATCH, wanted))


def needed_bytes(load: Workload, schedule: Schedule, plan: Plan | PlanSizes) -> int:
    running = schedule.workers * (plan.arena_bytes + schedule.batch * load.bytes_per_image)
    # Weights are packed before the first arena is made, unless they are streamed.
    return plan.kept_bytes + max(plan.read_bytes, running + plan.streamed_bytes) + load.spare_bytes


def choose(
    load: Workload,
    threads: int,
    batch: int,
    budget: Budget,
    plan: Callable[[Schedule], PlanSizes],
    weights: Sequence[frozenset[str]],
) -> Schedule:
    """The fastest schedule that fits. It tries smaller batches, fewer workers, no Winograd, then streamed weights."""

    def need(schedule: Schedule) -> int:
        return needed_bytes(load, schedule, plan(schedule))

    if load.only and load.count < max(STREAMING_BATCHES) and load.count <= (load.batch or load.count):
        once = Schedule(1, threads, load.count, streamed=frozenset().union(*weights), once=True)
        if need(once) + REUSED_BYTES <= budget.room:
            return once
    for schedule in _resident_schedules(load, threads, batch):
        if need(schedule) <= budget.room:
            return schedule

    def streaming(batch: int, block_count: int) -> Schedule:
        return Schedule(1, threads, batch, False, frozenset().union(*weights[len(weights) - block_count :]))

    smallest = streaming(min(load.batch or 1, load.count), len(weights))
    budget.require(min(need(smallest), need(replace(smallest, streamed=frozenset()))), load.work, load.advice)
    for batch in [] if load.batch else STREAMING_BATCHES:
        larger = replace(smallest, batch=min(batch, load.count))
        if need(larger) <= budget.room and plan(larger).arena_bytes <= STREAMING_ARENA_SHARE * budget.room:
            smallest = larger
            break
    fewest = bisect_left(range(len(weights)), True, key=lambda n: need(streaming(smallest.batch, n)) <= budget.room)
    return streaming(smallest.batch, fewest)


def _resident_schedules(load: Workload, threads: int, best: int) -> Iterator[Schedule]:
    """Schedules that keep all weights in memory, fastest first. With few images, threads share each layer."""
    workers, batches = min(threads, load.most_workers or threads), ceil_div(load.count, load.batch or 1)
    if batches < workers:  # 9 images on 16 threads are done sooner by 3 workers of 5 than by 9 of 1
        workers = min(range(batches, 0, -1), key=lambda n: ceil_div(batches, n) / (threads // n) ** SHARING_POWER)
    batch = min(load.batch, load.count) if load.batch else max(1, min(best, load.count // workers))
    if load.in_memory and workers == threads > 1:  # equal batches, which an idle thread can help to finish
        each = load.count // workers
        yield Schedule(workers, 2, min(LARGEST_BATCH, each // max(1, each // best)))
    while batch > BATCH and not load.batch:
        yield Schedule(workers, threads // workers, batch)
        batch //= 2
    while workers:
        yield Schedule(workers, threads // workers, batch)
        batch = batch if load.batch else 1
        yield Schedule(workers, threads // workers, batch)
        workers //= 2
    yield Schedule(1, threads, batch, winograd=False)


def choose_whole(
    threads: int, budget: Budget, plan: Planner, in_place: frozenset[str], weights: frozenset[str]
) -> Footprint:
    """Schedule one run that all threads share. To fit, it gives up Winograd, and then streams the `weights`."""
    needs = []
    for winograd, streamed in (True, in_place), (False, in_place), (False, in_place | weights):
        chosen = plan(schedule := Schedule(threads=threads, winograd=winograd, streamed=streamed))
        held, passing = chosen.kept_bytes + chosen.arena_bytes, chosen.read_bytes_without(in_place)
        if held + passing <= budget.room:
            return Footprint(schedule, held, passing)
        needs.append(held + passing)
    raise budget.refusal(min(needs), "running this model", "Smaller inputs need less.")


def explain(graph: Graph, load: Workload, schedule: Schedule, plan: Plan, budget: Budget) -> MemoryPlan:
    """Describe the memory plan: one partition for the layers with cached weights, and one for each streamed block."""
    graph = graph.with_outputs([load.output])
    runs: list[tuple[Block, str]] = []
    reading = "weights read once" if schedule.once else "weights read for each batch"
    for block in blocks(graph):
        streams = any(schedule.streamed.intersection(node.inputs.values()) for node in block)
        if (streams and not schedule.once) or not runs:
            runs.append((block, reading if streams else "weights kept in memory"))
        else:
            runs[-1] = runs[-1][0] + block, runs[-1][1]
    shapes = graph.shapes_for(load.image, schedule.batch)
    streamed = sum(size for name, size in value_bytes(graph, graph.parameters).items() if name in schedule.streamed)
    cost = f"{format_bytes(streamed)} of weights read {'once' if schedule.once else 'again for each batch'}"
    return MemoryPlan(
        f"{counted(schedule.workers, 'worker')} of {counted(schedule.threads, 'thread')}, batch {schedule.batch}",
        describe(graph, shapes, plan, runs),
        budget.reserved + needed_bytes(replace(load, spare_bytes=load.usual_bytes), schedule, plan),
        budget.limit,
        cost if streamed else "all weights stay in memory",
    )
