from resrun.graph.blocks import blocks
from tests.models.tiny import BASIC


def test_a_residual_branch_is_never_cut():
    graph = BASIC.graph(3)
    runs = blocks(graph)
    assert tuple(node for run in runs for node in run) == graph.nodes
    spans = [(run[0].name, run[-1].name) for run in runs if len(run) > 1]
    assert spans == [(f"{block}.conv1", f"{block}.add") for block in ("layer1.0", "layer2.0", "layer2.1")]
