"""Which parts of a network learn."""

from resrun.errors import UsageError
from resrun.graph.backward import Learning, learnable
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import BatchNorm

STAGES = "stem", "layer1", "layer2", "layer3", "layer4"


def what_learns(graph: Graph, freeze: str | None, freeze_bn: bool, accumulates: bool = False) -> Learning:
    """Everything after the stage `freeze`. A frozen stage's BatchNorm keeps its statistics too."""
    free = graph.nodes[_frozen_count(graph.nodes, freeze) :]
    reached = {value for node in free for value in node.inputs.values()}
    norms = frozenset() if freeze_bn else frozenset(node.name for node in free if isinstance(node.op, BatchNorm))
    return Learning({name: 1.0 for name in learnable(graph) if name in reached}, norms, accumulates)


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
