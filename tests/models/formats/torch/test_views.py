import tracemalloc

import numpy as np
import pytest

from resrun.errors import ModelError
from resrun.models.formats.table import open_tensors
from resrun.models.formats.torch import views
from tests.models.formats.torch.writer import FORMATS, Tensor, zip_format

FLAT = np.arange(600, dtype=np.float32)


@pytest.mark.parametrize("chunk", [4, 200, views.CHUNK])
def test_any_slice_in_any_order_of_a_shared_storage(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(views, "CHUNK", chunk)
    random, state, expected = np.random.default_rng(0), {}, {}
    for name in (f"{n}.weight" for n in range(40)):
        cuts = tuple(slice(random.integers(3), None, random.integers(1, 4)) for _ in range(4))
        view = expected[name] = FLAT.reshape(4, 5, 6, 5)[cuts].transpose(random.permutation(4))
        state[name] = Tensor(FLAT, int(view.flat[0]), view.shape, tuple(step // 4 for step in view.strides))
    (tmp_path / "m.pth").write_bytes(zip_format(state))
    tensors = open_tensors(tmp_path / "m.pth")
    for name, view in expected.items():
        np.testing.assert_array_equal(tensors.read(name), view, strict=True)
        assert tensors.read(name).flags.c_contiguous


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [((599, (), ()), 599), ((7, (2,), (0,)), [7, 7]), ((600, (0, 3), (3, 1)), []), ((1, (1, 2), (2**62, 1)), [[1, 2]])],
)
def test_edge_cases(tmp_path, geometry, expected):
    (tmp_path / "m.pth").write_bytes(zip_format({"weight": Tensor(FLAT, *geometry)}))
    assert open_tensors(tmp_path / "m.pth").read("weight").tolist() == expected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ((0, (601,), (1,)), "point outside its storage of 600 values"),
        ((600, (), ()), "point outside"),
        ((0, (2, 2), (599, 1)), "point outside"),
        ((0, (5,), (2**62,)), "point outside"),  # its reach wraps to 0 in 64 bits
        ((-1, (1,), (1,)), "impossible"),
        ((9, (2,), (-1,)), "impossible"),
        ((0, (-1,), (1,)), "impossible"),
        ((0, (2**40, 2**40), (0, 0)), "repeat its values"),
        ((0, (100,) * 5, (1,) * 5), "repeat its values"),
        ((0, (0, 2**62), (1, 1)), "over 100 times"),
        ((0, (1,) * 17, (1,) * 17), "damaged"),
    ],
)
def test_a_view_outside_its_storage_is_refused_as_the_file_opens(tmp_path, name, geometry, message):
    (tmp_path / "m.pth").write_bytes(FORMATS[name]({"weight": Tensor(FLAT, *geometry)}))
    with pytest.raises(ModelError, match=message):
        open_tensors(tmp_path / "m.pth")


@pytest.mark.parametrize("name", FORMATS)
def test_a_slice_of_a_large_storage_takes_little_memory(tmp_path, name):
    storage = np.arange(3 << 20, dtype=np.float32)
    (tmp_path / "m.pth").write_bytes(FORMATS[name]({"weight": Tensor(storage, 5, (3 << 10,), (1 << 10,))}))
    tracemalloc.start()
    try:
        tensor, peak = open_tensors(tmp_path / "m.pth").read("weight"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(tensor, storage[5 :: 1 << 10])
    assert peak < 4 * views.CHUNK
