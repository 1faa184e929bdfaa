"""Activation checkpointing: the backward pass recomputes some activations, which trades time for memory.

The forward graph is cut into partitions of consecutive blocks. A partition always keeps its input and its per-channel
statistics, so recomputing repeats the same bits and never touches the running statistics.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import NamedTuple

from resrun.graph.blocks import Block, blocks
from resrun.graph.graph import Node, multiply_adds
from resrun.graph.layer_ops import Gate
from resrun.graph.ops import Affine, Weighted
from resrun.graph.passes.backward import TrainingStep
from resrun.graph.passes.bfloat16 import DType, bfloat16_dtypes
from resrun.graph.training_ops import BatchNormGrad, EpilogueGrad

MOST_BLOCKS = 6  # in one partition; a longer one needs more while it runs than it saves
MOST_REPEATS = 2  # of one block's recomputing
FLOAT_COST = 12  # moving a float through memory takes about as long as this many multiply-adds
IN_PLACE = Affine, Gate, EpilogueGrad, BatchNormGrad  # each writes over an input that nothing else needs


class Keep(Enum):
    ALL = "keeps its activations"
    PRODUCTS = "redoes BatchNorm, ReLU and pooling"
    INPUT = "recomputed from its input"
    LEAST = "recomputed from its input for each block"


@dataclass(frozen=True)
class Partition:
    """Consecutive blocks, and what they keep for backward. Sizes are in floats, and `cost` is in multiply-adds."""

    nodes: Block
    keep: Keep
    backward: Callable[[], "_Backward"]  # made on demand: a deep network's choices would hold 100,000 nodes
    stored: int  # kept from the forward pass until the backward pass reaches this partition
    peak: int  # while its own passes run, `stored` included
    cost: int


class _Backward(NamedTuple):
    nodes: list[Node]  # with the recomputing in its places
    copies: dict[str, str]  # each recomputed value, and the value that it repeats


class _Prefix(NamedTuple):
    """A partitioning of the first blocks, as a linked list, so that candidates share their common prefixes."""

    stored: int = 0
    cost: int = 0
    last: Partition | None = None
    earlier: "_Prefix | None" = None

    def partitions(self) -> tuple[Partition, ...]:
        prefix, found = self, []
        while prefix.last and prefix.earlier:
            found.append(prefix.last)
            prefix = prefix.earlier
        return tuple(reversed(found))


def backward_of(partitions: Sequence[Partition]) -> tuple[Node, ...]:
    return tuple(node for partition in reversed(partitions) for node in partition.backward().nodes)


def peak_of(partitions: Sequence[Partition]) -> int:
    """The most floats alive in a step: the worst partition's own peak plus what the earlier ones store."""
    earlier = accumulate((partition.stored for partition in partitions), initial=0)
    return max(stored + partition.peak for stored, partition in zip(earlier, partitions, strict=False))


def bfloat16_activations(step: TrainingStep) -> dict[str, DType]:
    """The dtypes of the forward pass's feature maps in bfloat16, and of their recomputed copies."""
    dtypes = bfloat16_dtypes(step.forward, step.inputs, step.forward.outputs)
    return {name + ":again" * times: dtype for name, dtype in dtypes.items() for times in range(MOST_REPEATS + 1)}


class Partitioner:
    """Chooses which activations to recompute. The values named in `bfloat16` take half the memory."""

    def __init__(self, step: TrainingStep, bfloat16: Collection[str] = ()) -> None:
        self._step = step
        graph = step.graph()
        self._shapes = graph.shapes(step.inputs)
        self._floats = {
            value: math.prod(shape) // (1 + (value in bfloat16)) for value, shape in self._shapes.items()
        } | dict.fromkeys(graph.parameters, 0)
        self._costs = {node.output: self._cost(node) for node in step.forward.nodes}
        self._blocks = blocks(step.forward)
        self.step_cost = 3 * sum(self._costs.values())  # backward is about twice forward

    @cached_property
    def _choices_by_last_block(self) -> list[list[tuple[int, Partition]]]:
        """For each block, the choices that end with it, each with the index of its first block."""
        return [
            [
                (first, choice)
                for first in range(max(0, last - MOST_BLOCKS + 1), last + 1)
                for choice in self._choices(self._blocks[first : last + 1])
            ]
            for last in range(len(self._blocks))
        ]

    def keeping_all(self) -> tuple[Partition, ...]:
        return tuple(self._partition([block], Keep.ALL, []) for block in self._blocks)

    def cheapest(self, floats: float) -> tuple[Partition, ...] | None:
        """The partitions that recompute least while at most `floats` are alive, if any do.

        Dynamic programming over blocks: for each prefix, it holds the plans that no other beats on both
        the floats stored and the cost.
        """
        fronts = [[_Prefix()]]
        for last, choices in enumerate(self._choices_by_last_block):
            plans = [
                (earlier.stored + choice.stored, earlier.cost + choice.cost, choice, earlier)
                for first, choice in choices
                for earlier in fronts[first]
                if earlier.stored + choice.peak <= floats
            ]
            fronts.append([])
            for plan in sorted(plans, key=lambda plan: plan[:2]):
                if not fronts[-1] or plan[1] < 0.995 * fronts[-1][-1].cost:  # near ties would only swell the front
                    fronts[-1].append(_Prefix(*plan))
            if last >= MOST_BLOCKS:
                fronts[last - MOST_BLOCKS].clear()  # no later partition starts there
        return fronts[-1][-1].partitions() if fronts[-1] else None

    def smallest(self) -> tuple[Partition, ...]:
        """The partitions with the lowest peak, to within 1%."""
        best, too_few = self.keeping_all(), 0.0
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
        """The blocks `runs` as a Partition that recomputes the nodes `dropped`, with its memory and its cost."""
        make_backward, nodes = partial(_recomputing_backward, self._step, runs, keep, dropped), tuple(chain(*runs))
        backward, made = make_backward()
        sizes = {name: self._floats[value] for name, value in made.items()}
        forward_values = {value for node in nodes for value in (*node.inputs.values(), *node.outputs)}
        read = {value for node in backward for value in node.inputs.values()}
        # The output is counted by the next partition, as its input.
        stored = sum(self._floats[value] for value in forward_values & read - {nodes[-1].output})
        cost = sum(self._costs[value] for value in made.values())
        return Partition(nodes, keep, make_backward, stored, self._peak([*nodes, *backward], sizes), cost)

    def _peak(self, nodes: Sequence[Node], sizes: Mapping[str, int]) -> int:
        """The most floats alive while `nodes` run."""
        last_read = {value: index for index, node in enumerate(nodes) for value in node.inputs.values()}
        alive, total, peak = dict[str, int](), 0, 0
        for index, node in enumerate(nodes):
            values = {*node.inputs.values(), *node.outputs}
            for value in values:
                if value not in alive:
                    alive[value] = sizes[value] if value in sizes else self._floats[value]
                    total += alive[value]
            spent = [value for value in values if last_read.get(value, 0) <= index]
            in_place = isinstance(node.op, IN_PLACE) and any(
                alive[value] == alive[node.output] for value in spent if value not in node.outputs
            )
            peak = max(peak, total - (alive[node.output] if in_place else 0))
            total -= sum(map(alive.pop, spent))
        return peak

    def _cost(self, node: Node) -> int:
        return multiply_adds(node, self._shapes) + 2 * FLOAT_COST * self._floats[node.output]


def _recomputing_backward(step: TrainingStep, runs: Sequence[Block], keep: Keep, dropped: Sequence[Node]) -> _Backward:
    """The blocks' backward nodes, with each `dropped` forward node run again just before its output is needed."""
    producers, again, backward = {node.output: node for node in dropped}, dict[str, str](), list[Node]()
    made = dict[str, str]()

    def append(node: Node) -> None:
        for value in node.inputs.values():
            if value in producers and value not in again:
                suffix = ":again" * (1 + (f"{value}:again" in made))
                again[value], made[value + suffix] = value + suffix, value
                append(replace(producers[value], name=producers[value].name + suffix, outputs=(again[value],)))
        if not again.keys().isdisjoint(node.inputs.values()):
            node = node.rewired(again)
        backward.append(node)

    for run in reversed(runs):
        if keep is Keep.LEAST:  # this block was only passed through on the way to the later one
            again = {value: copy for value, copy in again.items() if value == run[-1].output}
        for node in reversed(run):
            for backward_node in step.backward[node.name]:
                append(backward_node)
    return _Backward(backward, made)
