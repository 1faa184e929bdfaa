import pytest

from resrun.models.checkpoints import recognised
from resrun.models.families.recognition import Hints
from resrun.models.stages import STAGES, nodes_through, stage_output, stages_of
from resrun.models.weights import StateDict
from tests.models.families.recorded import cases, state_of

CASES = cases()


def graph_of(name):
    return recognised(StateDict(state_of(CASES[name])), Hints())[1].graph


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("convnext", "stages.0.blocks.0.conv_dw stages.1.downsample.0 stages.2.downsample.0 stages.3.downsample.0"),
        ("torchvision_convnext", "features.1.0.block.0 features.2.0 features.4.0 features.6.0"),
        ("efficientnet", "blocks.1.0.conv_pw blocks.2.0.conv_pw blocks.3.0.conv_pw blocks.5.0.conv_pw"),
        ("tf_efficientnetv2", "blocks.1.0.conv_exp blocks.2.0.conv_exp blocks.3.0.conv_pw blocks.5.0.conv_pw"),
        ("mobilenetv3", "blocks.0.0.conv_dw blocks.1.0.conv_pw blocks.2.0.conv_pw blocks.4.0.conv_pw"),
        ("mobilenetv4", "blocks.0.0.conv blocks.1.0.conv blocks.2.0.dw_start.conv blocks.3.0.dw_start.conv"),
        ("torchvision_mobilenetv2", "features.2.conv.0.0 features.4.conv.0.0 features.7.conv.0.0 features.14.conv.0.0"),
    ],
)
def test_a_stage_starts_with_a_whole_block(name, starts):
    graph = graph_of(name)
    stages = stages_of(graph)
    assert [graph.nodes[nodes_through(stages, stage)].name for stage in STAGES[:-1]] == starts.split()
    shapes = graph.shapes_for((3, 64, 64))
    assert [shapes[stage_output(graph, stage)][2] for stage in STAGES[1:]] == [16, 8, 4, 2]


@pytest.mark.parametrize("name", ["convnext_ols", "convnextv2", "efficientnet", "mobilenetv4", "resnetv2", "regnetz"])
def test_only_the_classifier_has_weights_after_the_last_stage(name):
    graph = graph_of(name)
    free = graph.nodes[nodes_through(stages_of(graph), "layer4") :]
    assert [node for node in free if "weight" in node.inputs] == [graph.nodes[-1]]
