import random
from itertools import combinations

import pytest

from resrun.engine.arena import place
from resrun.engine.lowering import Target, lower
from resrun.engine.plan import Buffer, Storage
from resrun.graph.passes.fusion import for_inference
from resrun.kernels.isa import current_isa
from resrun.models.families.table import MODELS


@pytest.mark.parametrize("seed", range(10))
def test_buffers_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    spans = {
        Buffer(str(i), rng.randint(1, 500), Storage.ARENA): tuple(sorted(rng.choices(range(30), k=2)))
        for i in range(40)
    }
    offsets, size = place(spans)
    assert all(offset % 64 == 0 and offset + buffer.nbytes <= size for buffer, offset in offsets.items())
    for a, b in combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_depth_costs_no_activation_memory():
    graphs = (for_inference(MODELS[name].spec.graph(10)) for name in ("resnet50", "resnet152"))
    small, deep = (lower(graph, {"x": (1, 3, 224, 224)}, Target(current_isa())).activation_bytes for graph in graphs)
    assert small == deep < 2 * 4 * 256 * 56 * 56
