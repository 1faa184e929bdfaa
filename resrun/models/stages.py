"""A network's stem and four stages."""

from collections.abc import Mapping
from itertools import accumulate

from resrun.errors import UsageError
from resrun.graph.blocks import blocks
from resrun.graph.graph import Graph, Node
from resrun.graph.ops import Conv, Pool, Relu
from resrun.models.families.table import stage_of

STAGES = "stem", "layer1", "layer2", "layer3", "layer4"


def stages_of(graph: Graph) -> dict[str, int]:
    """Each node's index in STAGES, or 0 in the head. Without known layer names, a stage starts at each stride."""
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
    count = nodes_through(stages_of(graph), str(stage))
    ends_in_relu = any(isinstance(node.op, Relu) for node in graph.nodes[count : count + 1])  # one that lost its name
    return graph.nodes[count - 1 + ends_in_relu].output
