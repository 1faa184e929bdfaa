"""`resrun`, with speeds that follow from each network's multiply-adds, so that no test depends on a time."""

from resrun.cli import main
from resrun.graph.graph import multiply_adds
from resrun.graph.int8_ops import is_int8
from resrun.optimization import judging


def counted_speed(sessions, _):
    graph = (network := sessions[0].network).graph
    shapes = graph.shapes_for(network.preprocessing.shape)
    return [(1 + is_int8(graph)) * 1e9 / sum(multiply_adds(node, shapes) for node in graph.nodes)]


if __name__ == "__main__":
    judging.images_per_second = counted_speed
    main.resrun()
