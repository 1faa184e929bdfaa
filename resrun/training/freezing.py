"""Which parts of a network learn, and how fast."""

from resrun.errors import UsageError
from resrun.graph.backward import Learning, learnable
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import BatchNorm

STAGES = "stem", "layer1", "layer2", "layer3", "layer4"


def what_learns(
    graph: Graph, freeze: str | None, freeze_bn: bool, layer_decay: float = 1.0, accumulates: bool = False
) -> Learning:
    """Everything after the stage `freeze`. A frozen stage's BatchNorm keeps its statistics too.

    Each stage learns at `layer_decay` times the rate of the next, and a BatchNorm as the stage before its own.
    The head learns as slowly as the stem: it is fitted already, and its gradients are the largest.
    """
    free = graph.nodes[_frozen_count(graph.nodes, freeze) :]
    norms = frozenset() if freeze_bn else frozenset(node.name for node in free if isinstance(node.op, BatchNorm))
    last, learners, rates = max(map(_stage, graph.nodes)), set(learnable(graph)), dict[str, float]()
    for node in free:
        rate = layer_decay ** (last - _stage(node) + isinstance(node.op, BatchNorm))
        rates |= {name: rate for name in node.inputs.values() if name in learners}
    return Learning(rates, norms, accumulates)


def _stage(node: Node) -> int:
    top = node.name.partition(".")[0]
    return STAGES.index(top) if top in STAGES else 0


def _frozen_count(nodes: tuple[Node, ...], stage: str | None) -> int:
    if stage is None:
        return 0
    if stage not in STAGES:
        raise UsageError(f"the stage to freeze must be one of {', '.join(STAGES)}, not {stage!r}")
    prefix = "layer1." if stage == "stem" else f"{stage}."
    members = [index for index, node in enumerate(nodes) if node.name.startswith(prefix)]
    if not members:
        raise UsageError(f"this network has no stage {stage}")
    return members[0] if stage == "stem" else members[-1] + 1
