"""A network's stem and four stages."""

from collections.abc import Mapping
from itertools import accumulate

from resrun.errors import UsageError
from resrun.graph.blocks import Block, blocks
from resrun.graph.graph import Graph, Node
from resrun.graph.head import Head
from resrun.graph.layer_ops import LayerNorm
from resrun.graph.ops import Add, BatchNorm, Conv, GlobalAvgPool, Pool, Relu
from resrun.graph.tensor_ops import Slice, Unary
from resrun.models.families.table import stage_of

STAGES = "stem", "layer1", "layer2", "layer3", "layer4"


def stages_of(graph: Graph) -> dict[str, int]:
    """Each node's index in STAGES, or 0 in the classifier. Layers between the two learn and freeze with the last."""
    stages, pooled = _feature_map_stages(graph), Head(graph).pooled
    last = max(stages.values(), default=0)
    if pooled and pooled.weight and last:
        names = list(stages)
        end = max(index for index, name in enumerate(names) if stages[name])
        stop = names.index(pooled.neck[-1].name) if pooled.neck else _index_of(graph, pooled.feature_map)
        if any(value in graph.parameters for node in graph.nodes[end + 1 : stop + 1] for value in node.inputs.values()):
            stages |= dict.fromkeys(names[end : stop + 1], last)
    return stages


def _index_of(graph: Graph, value: str) -> int:
    return next((index for index, node in enumerate(graph.nodes) if value in node.outputs), -1)


def _feature_map_stages(graph: Graph) -> dict[str, int]:
    """Each node's stage, or 0 after the last one. Without known layer names, a stage starts at each stride."""
    runs = blocks(graph)
    stages = [max(stage_of(node.name) for node in run) for run in runs]
    if any(stages):  # an imported block's last ReLU may have lost its name
        end = max(index for index, stage in enumerate(stages) if stage)
        stages[:end] = accumulate(stages[:end], max)
    else:
        pools = [index for index, run in enumerate(runs) if isinstance(run[0].op, GlobalAvgPool) and len(run) == 1]
        body = runs[: pools[-1]] if pools else runs
        end = max((i for i, run in enumerate(body) if any(isinstance(node.op, Conv) for node in run)), default=-1)
        while 0 <= end < len(body) - 1 and all(isinstance(node.op, BatchNorm | Relu | Unary) for node in body[end + 1]):
            end += 1
        starts = [_start_of_block(runs, i) for i, run in enumerate(runs[: end + 1]) if any(map(_shrinks, run))]
        for index in range(end + 1):
            stages[index] = max(0, len(STAGES) - 1 - sum(start > index for start in starts))
    return {node.name: stage for run, stage in zip(runs, stages, strict=True) for node in run}


def _start_of_block(runs: list[Block], strided: int) -> int:
    """The run that starts the block of this strided run. An expansion or a norm may come before the stride."""
    if strided == 0:  # ConvNeXt's stem has all of the first stage's stride
        return 2 if len(runs) > 2 and isinstance(runs[1][0].op, LayerNorm) else 0
    for start in range(strided, 0, -1):
        if any(isinstance(node.op, Add) or (start < strided and _shrinks(node)) for node in runs[start]):
            break
        last = runs[start - 1][-1].op  # the block before ends without an activation, in a sum or a projection
        if isinstance(last, Add | Conv | BatchNorm) and isinstance(runs[start][0].op, Conv | Slice | LayerNorm):
            before = start - 1 - isinstance(last, BatchNorm)
            conv = runs[before][0].op  # if it is depthwise, it is the first layer of MobileNetV4's block
            return before if isinstance(conv, Conv) and conv.groups > 1 and not isinstance(last, Add) else start
    return strided


def _shrinks(node: Node) -> bool:
    return isinstance(node.op, Conv | Pool) and max(node.op.window.stride) > 1


def nodes_through(stages: Mapping[str, int], stage: str | None) -> int:
    """How many nodes there are up to the end of `stage`."""
    if stage is None:
        return 0
    if stage not in STAGES:
        raise UsageError(f"the stage must be one of {', '.join(STAGES)}, not {stage!r}")
    members = [index for index, number in enumerate(stages.values()) if number == max(1, STAGES.index(stage))]
    if not members or (stage == "stem" and not members[0]):
        present = [name for number, name in enumerate(STAGES) if number and number in stages.values()]
        raise UsageError(f"this network has no stage {stage}" + (f", only {', '.join(present)}" if present else ""))
    return members[0] if stage == "stem" else members[-1] + 1


def stage_output(graph: Graph, stage: str) -> str:
    count = nodes_through(_feature_map_stages(graph), str(stage))
    ends_in_relu = any(isinstance(node.op, Relu) for node in graph.nodes[count : count + 1])  # one that lost its name
    return graph.nodes[count - 1 + ends_in_relu].output
