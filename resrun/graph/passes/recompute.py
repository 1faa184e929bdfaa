"""Trading time for memory: activations that the backward pass makes again, rather than keeps.

The forward graph is cut into partitions, each a run of blocks. A partition always keeps its input and its
per-channel statistics, so recomputing repeats the same bits and never touches the running statistics.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, chain

from resrun.graph.blocks import Block, blocks
from resrun.graph.graph import Node, multiply_adds
from resrun.graph.ops import Weighted
from resrun.graph.passes.backward import TrainingStep
from resrun.graph.passes.halved import halved

MOST_BLOCKS = 6  # in one partition; a longer one needs more while it runs than it saves
FLOAT_COST = 12  # moving a float through memory takes about as long as this many multiply-adds


class Keep(Enum):
    ALL = "keeps its activations"
    PRODUCTS = "redoes BatchNorm, ReLU and pooling"
    INPUT = "recomputed from its input"


@dataclass(frozen=True)
class Partition:
    """Sizes are in floats, and `cost` is in multiply-adds."""

    nodes: Block
    keep: Keep
    backward: tuple[Node, ...]  # with the recomputing in its places
    stored: int  # from the forward pass, until the backward pass comes here
    peak: int  # while its own passes run, `stored` included
    cost: int


def backward_of(partitions: Sequence[Partition]) -> tuple[Node, ...]:
    return tuple(node for partition in reversed(partitions) for node in partition.backward)


def peak_of(partitions: Sequence[Partition]) -> int:
    earlier = accumulate((partition.stored for partition in partitions), initial=0)
    return max(stored + partition.peak for stored, partition in zip(earlier, partitions, strict=False))


def activations(step: TrainingStep) -> frozenset[str]:
    """The maps that layers make in the forward pass, or again later."""
    maps = halved(step.forward, step.inputs, step.forward.outputs)
    return maps.union(f"{value}:again" for value in maps)


class Partitioner:
    """The `halved` values take 16 bits."""

    def __init__(self, step: TrainingStep, halved: frozenset[str] = frozenset()) -> None:
        self._step, self._halved = step, halved
        graph = step.graph()
        self._shapes = graph.shapes(step.inputs)
        self._parameters = graph.parameters
        runs = blocks(step.forward)
        # _ending[i] holds the choices whose last block is i, each with the index of its first.
        self._ending = [
            [
                (first, choice)
                for first in range(max(0, last - MOST_BLOCKS + 1), last + 1)
                for choice in self._choices(runs[first : last + 1])
            ]
            for last in range(len(runs))
        ]
        self.step_cost = 3 * sum(map(self._cost, step.forward.nodes))  # backward is about twice forward

    def cheapest(self, floats: float) -> tuple[Partition, ...] | None:
        """The partitions that recompute least while at most `floats` are alive, if any do.

        Dynamic programming over blocks: for each prefix, it holds the plans that no other beats on both
        the floats stored and the cost.
        """
        fronts: list[list[tuple[int, int, tuple[Partition, ...]]]] = [[(0, 0, ())]]
        for choices in self._ending:
            plans = [
                (stored + choice.stored, cost + choice.cost, (*earlier, choice))
                for first, choice in choices
                for stored, cost, earlier in fronts[first]
                if stored + choice.peak <= floats
            ]
            fronts.append([])
            for plan in sorted(plans, key=lambda plan: plan[:2]):
                if not fronts[-1] or plan[1] < 0.995 * fronts[-1][-1][1]:  # near ties would only swell the front
                    fronts[-1].append(plan)
        return fronts[-1][-1][2] if fronts[-1] else None

    def smallest(self) -> tuple[Partition, ...]:
        """The partitions with the lowest peak, to within 1%."""
        best, too_few = self.cheapest(math.inf), 0.0
        assert best
        while peak_of(best) > 1.01 * too_few:
            floats = (too_few + peak_of(best)) / 2
            found = self.cheapest(floats)
            best, too_few = (found, too_few) if found else (best, floats)
        return best

    def _choices(self, runs: Sequence[Block]) -> Iterator[Partition]:
        nodes = tuple(chain(*runs))
        inner = [node for node in nodes[:-1] if len(self._shapes[node.output]) == 4]
        if len(runs) == 1:
            yield self._partition(nodes, Keep.ALL, [])
        for keep, dropped in (Keep.PRODUCTS, [n for n in inner if not isinstance(n.op, Weighted)]), (Keep.INPUT, inner):
            if dropped and (choice := self._partition(nodes, keep, dropped)).cost:
                yield choice

    def _partition(self, nodes: Block, keep: Keep, dropped: Sequence[Node]) -> Partition:
        producers, again, backward = {node.output: node for node in dropped}, dict[str, str](), list[Node]()

        def append(node: Node) -> None:
            for value in node.inputs.values():
                if value in producers and value not in again:
                    again[value] = f"{value}:again"
                    append(replace(producers[value], name=f"{producers[value].name}:again", outputs=(again[value],)))
            backward.append(replace(node, inputs={role: again.get(v, v) for role, v in node.inputs.items()}))

        for node in reversed(nodes):
            for backward_node in self._step.backward[node.name]:
                append(backward_node)
        sizes = {name: self._floats(value) for value, name in again.items()}
        forward_values = {value for node in nodes for value in (*node.inputs.values(), *node.outputs)}
        read = {value for node in backward for value in node.inputs.values()}
        # The output is counted by the next partition, as its input.
        stored = sum(map(self._floats, forward_values & read - {nodes[-1].output}))
        cost = sum(self._cost(producers[value]) for value in again)
        return Partition(nodes, keep, tuple(backward), stored, self._peak([*nodes, *backward], sizes), cost)

    def _peak(self, nodes: Sequence[Node], sizes: Mapping[str, int]) -> int:
        """The most floats alive while `nodes` run."""
        last_read = {value: index for index, node in enumerate(nodes) for value in node.inputs.values()}
        alive, peak = set[str](), 0
        for index, node in enumerate(nodes):
            alive.update(node.inputs.values(), node.outputs)
            peak = max(peak, sum(sizes.get(value) or self._floats(value) for value in alive))
            alive = {value for value in alive if last_read.get(value, 0) > index}
        return peak

    def _floats(self, value: str) -> int:
        return 0 if value in self._parameters else math.prod(self._shapes[value]) // (1 + (value in self._halved))

    def _cost(self, node: Node) -> int:
        return multiply_adds(node, self._shapes) + 2 * FLOAT_COST * self._floats(node.output)
