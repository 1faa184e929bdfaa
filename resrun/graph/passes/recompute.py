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
from resrun.graph.layer_ops import Gate
from resrun.graph.ops import Affine, Weighted
from resrun.graph.passes.backward import TrainingStep
from resrun.graph.passes.halved import halved
from resrun.graph.training_ops import BatchNormGrad, EndingGrad

MOST_BLOCKS = 6  # in one partition; a longer one needs more while it runs than it saves
MOST_REPEATS = 2  # of one block's recomputing
FLOAT_COST = 12  # moving a float through memory takes about as long as this many multiply-adds
IN_PLACE = Affine, Gate, EndingGrad, BatchNormGrad  # each writes over an input that nothing else needs


class Keep(Enum):
    ALL = "keeps its activations"
    PRODUCTS = "redoes BatchNorm, ReLU and pooling"
    INPUT = "recomputed from its input"
    LEAST = "recomputed from its input for each block"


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
    return maps.union(value + ":again" * times for value in maps for times in range(1, MOST_REPEATS + 1))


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
            yield self._partition(runs, Keep.ALL, [])
        ways = {Keep.PRODUCTS: [node for node in inner if not isinstance(node.op, Weighted)], Keep.INPUT: inner}
        for keep, dropped in (ways | ({Keep.LEAST: inner} if 1 < len(runs) <= MOST_REPEATS else {})).items():
            if dropped and (choice := self._partition(runs, keep, dropped)).cost:
                yield choice

    def _partition(self, runs: Sequence[Block], keep: Keep, dropped: Sequence[Node]) -> Partition:
        producers, again, backward = {node.output: node for node in dropped}, dict[str, str](), list[Node]()
        nodes, made = tuple(chain(*runs)), dict[str, str]()  # each copy, and the value that it repeats

        def append(node: Node) -> None:
            for value in node.inputs.values():
                if value in producers and value not in again:
                    suffix = ":again" * (1 + (f"{value}:again" in made))
                    again[value], made[value + suffix] = value + suffix, value
                    append(replace(producers[value], name=producers[value].name + suffix, outputs=(again[value],)))
            backward.append(replace(node, inputs={role: again.get(v, v) for role, v in node.inputs.items()}))

        for run in reversed(runs):
            if keep is Keep.LEAST:  # this block was only passed through on the way to the later one
                again = {value: copy for value, copy in again.items() if value == run[-1].output}
            for node in reversed(run):
                for backward_node in self._step.backward[node.name]:
                    append(backward_node)
        sizes = {name: self._floats(value) for name, value in made.items()}
        forward_values = {value for node in nodes for value in (*node.inputs.values(), *node.outputs)}
        read = {value for node in backward for value in node.inputs.values()}
        # The output is counted by the next partition, as its input.
        stored = sum(map(self._floats, forward_values & read - {nodes[-1].output}))
        cost = sum(self._cost(producers[value]) for value in made.values())
        return Partition(nodes, keep, tuple(backward), stored, self._peak([*nodes, *backward], sizes), cost)

    def _peak(self, nodes: Sequence[Node], sizes: Mapping[str, int]) -> int:
        """The most floats alive while `nodes` run."""
        last_read = {value: index for index, node in enumerate(nodes) for value in node.inputs.values()}
        alive, peak = set[str](), 0
        for index, node in enumerate(nodes):
            alive.update(node.inputs.values(), node.outputs)
            later = {value for value in alive if last_read.get(value, 0) > index}
            floats = {value: sizes.get(value) or self._floats(value) for value in alive}
            spent = (floats[value] for value in node.inputs.values() if value not in later)
            in_place = isinstance(node.op, IN_PLACE) and floats[node.output] in spent
            peak, alive = max(peak, sum(floats.values()) - (floats[node.output] if in_place else 0)), later
        return peak

    def _floats(self, value: str) -> int:
        return 0 if value in self._parameters else math.prod(self._shapes[value]) // (1 + (value in self._halved))

    def _cost(self, node: Node) -> int:
        return multiply_adds(node, self._shapes) + 2 * FLOAT_COST * self._floats(node.output)
