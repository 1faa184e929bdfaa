"""Which parts of a network learn, and how fast."""

from resrun.graph.graph import Graph
from resrun.graph.int8_ops import require_trainable
from resrun.graph.layer_ops import GlobalResponseNorm, GroupNorm, LayerNorm, LayerScale
from resrun.graph.ops import BatchNorm
from resrun.graph.passes.backward import Learning, learnable
from resrun.models.network import Network
from resrun.models.stages import nodes_through, stages_of

# Layers whose weight is a gain for each channel. Few values then move the whole output.
Gain = BatchNorm | GroupNorm | LayerNorm | LayerScale | GlobalResponseNorm


def has_batch_norm(graph: Graph) -> bool:
    return any(isinstance(node.op, BatchNorm) for node in graph.nodes)


def what_learns(
    network: Network, freeze: str | None, freeze_bn: bool, layer_decay: float = 1.0, accumulates: bool = False
) -> Learning:
    """Train every layer after the stage `freeze`. A frozen stage's BatchNorm keeps its running statistics too.

    Each stage learns at `layer_decay` times the rate of the next, and a norm or LayerScale one such factor slower
    still. The head learns as slowly as the stem: it is fitted already, and its gradients are the largest.
    """
    require_trainable(graph := network.graph)
    stages = stages_of(graph)
    free = graph.nodes[nodes_through(stages, freeze) :]
    norms = frozenset() if freeze_bn else frozenset(node.name for node in free if isinstance(node.op, BatchNorm))
    last, learners, rates = max(stages.values()), set(learnable(graph)), dict[str, float]()
    for node in free:
        rate = layer_decay ** (last - stages[node.name] + isinstance(node.op, Gain))
        rates |= {name: rate for name in node.inputs.values() if name in learners}
    return Learning(rates, norms, accumulates, network.task.loss)
