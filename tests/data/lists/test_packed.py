import numpy as np
import pytest

from resrun.data.lists.packed import PackedPaths


def test_packed_paths_act_as_a_list():
    paths = PackedPaths("base")
    for path in ("a.png", "/b.png", "猫\udce9.png", "d.png"):
        paths.append(path)
    expected = ["base/a.png", "/b.png", "base/猫\udce9.png", "base/d.png"]
    assert list(paths) == expected
    assert (paths[-1], paths[np.int64(1)]) == (expected[-1], expected[1])
    assert list(paths[::-1][1:3]) == expected[::-1][1:3]
    assert repr(paths).endswith("... 4 in all]")
    with pytest.raises(IndexError):
        paths[4]
