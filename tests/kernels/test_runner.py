import platform

import numpy as np
import pytest

from resrun.graph.ops import Dense
from resrun.kernels.isa import current_isa
from tests.graphs import run_guarded, single


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 needs denormals flushed")
def test_denormals_are_flushed_in_kernels_and_not_for_the_caller():
    tiny = np.full((1, 1), 1e-40, np.float32)
    x = np.full((1, 1), 1e30, np.float32)
    assert run_guarded(single(Dense(), weight=(1, 1)), {"x": x}, {"weight": tiny}, current_isa())["y"] == 0
    assert (tiny * x).item() == pytest.approx(1e-10, rel=1e-3, abs=0)
