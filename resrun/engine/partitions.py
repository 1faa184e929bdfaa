"""A plan's memory, described as partitions for people to read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from resrun.engine.plan import Buffer, Plan, Storage
from resrun.graph.blocks import Block
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import value_bytes
from resrun.graph.ops import Shape


@dataclass(frozen=True)
class PartitionSummary:
    """A run of consecutive layers. Sizes are in bytes."""

    name: str
    layers: tuple[str, ...]
    inputs: int
    outputs: int
    weights: int
    activations: int  # the most that is alive in the arena while these layers run
    treatment: str


@dataclass(frozen=True)
class MemoryPlan:
    summary: str  # how the work is spread
    partitions: tuple[PartitionSummary, ...]
    peak: int  # predicted, in bytes
    limit: int
    cost: str  # what fitting in the limit costs, in words


def describe(
    graph: Graph, shapes: Mapping[str, Shape], plan: Plan, runs: Sequence[tuple[Block, str]]
) -> tuple[PartitionSummary, ...]:
    """Summarise each of `runs`: consecutive nodes, with a phrase that says how their memory is treated."""

    nbytes = value_bytes(graph, shapes)

    def size(values: Iterable[str]) -> int:
        return sum(nbytes[value] for value in values)

    alive = _alive_bytes(plan)
    partitions = []
    for nodes, treatment in runs:
        layers = tuple(dict.fromkeys(node.name.partition(":")[0] for node in nodes))
        read = {value for node in nodes for value in node.inputs.values()}
        made = {value for node in nodes for value in node.outputs}
        weights = read.intersection(graph.parameters)
        sizes = size(read - made - weights), size(made - read), size(weights)
        activations = max(alive.get(layer, 0) for layer in layers)
        partitions.append(PartitionSummary(_name(layers), layers, *sizes, activations, treatment))
    return tuple(partitions)


def _alive_bytes(plan: Plan) -> dict[str, int]:
    """For each layer, the most arena bytes in use during one of its steps."""
    last_use = {buffer: step for step in plan.steps for buffer in step.buffers}
    alive: set[Buffer] = set()
    most: dict[str, int] = {}
    for step in plan.steps:
        alive |= {buffer for buffer in step.buffers if buffer.storage is Storage.ARENA}
        layer = step.layer.partition(":")[0]
        most[layer] = max(most.get(layer, 0), sum(buffer.nbytes for buffer in alive))
        alive -= {buffer for buffer in step.buffers if last_use[buffer] is step}
    return most


def _name(layers: Sequence[str]) -> str:
    """Name a partition after its first and last block, as in layer1.0..layer2.1."""
    first, last = (".".join(layer.split(".")[:2]) for layer in (layers[0], layers[-1]))
    return first if first == last else f"{first}..{last}"
