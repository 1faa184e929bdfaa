"""Which parts of a network learn, and how fast."""

from collections.abc import Mapping
from itertools import accumulate

from resrun.errors import UsageError
from resrun.graph.blocks import blocks
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import require_trainable
from resrun.graph.ops import BatchNorm, Conv, Pool
from resrun.graph.passes.backward import Learning, learnable
from resrun.models.families.table import stage_of
from resrun.models.network import Network

STAGES = "stem", "layer1", "layer2", "layer3", "layer4"


def what_learns(
    network: Network, freeze: str | None, freeze_bn: bool, layer_decay: float = 1.0, accumulates: bool = False
) -> Learning:
    """Everything after the stage `freeze`. A frozen stage's BatchNorm keeps its statistics too.

    Each stage learns at `layer_decay` times the rate of the next, and a BatchNorm as the stage before its own.
    The head learns as slowly as the stem: it is fitted already, and its gradients are the largest.
    """
    require_trainable(graph := network.graph)
    stages = _stages(graph)
    free = graph.nodes[_frozen_count(stages, freeze) :]
    norms = frozenset() if freeze_bn else frozenset(node.name for node in free if isinstance(node.op, BatchNorm))
    last, learners, rates = max(stages.values()), set(learnable(graph)), dict[str, float]()
    for node in free:
        rate = layer_decay ** (last - stages[node.name] + isinstance(node.op, BatchNorm))
        rates |= {name: rate for name in node.inputs.values() if name in learners}
    return Learning(rates, norms, accumulates, network.task.loss)


def _stages(graph: Graph) -> dict[str, int]:
    """Each node's place in STAGES, or 0 in the head. Without a family's names, a stage starts where the map shrinks."""
    runs = blocks(graph)
    stages = [max(stage_of(node.name) for node in run) for run in runs]
    if any(stages):  # an imported block's last ReLU may have lost its name
        end = max(index for index, stage in enumerate(stages) if stage)
        stages[:end] = accumulate(stages[:end], max)
    else:
        end = max((i for i, run in enumerate(runs) if any(isinstance(node.op, Conv) for node in run)), default=-1)
        stage = len(STAGES) - 1
        for index in range(end, -1, -1):
            stages[index] = stage
            stage = max(0, stage - any(map(_shrinks, runs[index])))
    return {node.name: stage for run, stage in zip(runs, stages, strict=True) for node in run}


def _shrinks(node: Node) -> bool:
    return isinstance(node.op, Conv | Pool) and max(node.op.window.stride) > 1


def _frozen_count(stages: Mapping[str, int], stage: str | None) -> int:
    if stage is None:
        return 0
    if stage not in STAGES:
        raise UsageError(f"the stage to freeze must be one of {', '.join(STAGES)}, not {stage!r}")
    members = [index for index, number in enumerate(stages.values()) if number == max(1, STAGES.index(stage))]
    if not members or (stage == "stem" and not members[0]):
        present = [name for number, name in enumerate(STAGES) if number and number in stages.values()]
        raise UsageError(f"this network has no stage {stage}" + (f", only {', '.join(present)}" if present else ""))
    return members[0] if stage == "stem" else members[-1] + 1
