import argparse
import os
import subprocess
import sys
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

from resrun.errors import ModelError
from resrun.models.formats.table import open_tensors
from resrun.models.sources import open_network
from tests.models.formats.torch import fuzz
from tests.models.formats.torch.writer import FORMATS, Name, Tensor, deflated_format, zip_format
from tests.models.tiny import assert_same_weights, seeded_state

ONES = np.ones(3, np.float32)


@pytest.fixture(params=FORMATS)
def save(request, tmp_path):
    def save(value):
        (tmp_path / "m.pth").write_bytes(FORMATS[request.param](value))
        return tmp_path / "m.pth"

    return save


def test_a_training_checkpoint_loads_and_nothing_in_it_runs(save, tmp_path):
    checkpoint = {
        "best_acc1": np.array(0.5, np.float32),
        "optimizer": {"state": {0: {"momentum_buffer": ONES}}, "param_groups": [{"params": [0]}]},
        "args": argparse.Namespace(lr=np.float64(0.1), tags={"a"}, raw=b"\xff" * 2000),
        "hook": Name("os.mkdir")(str(tmp_path / "ran")),
        "head": Name("torch.nn.Linear")(state={"_modules": {}, "_parameters": {"weight": ONES}}),
        "state_dict": OrderedDict((f"module.{name}", tensor) for name, tensor in seeded_state().items()),
    }
    assert_same_weights(open_network(save(checkpoint)).weights, seeded_state())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats_and_no_counters(save, dtype):
    state = {name: tensor.astype(dtype) for name, tensor in seeded_state().items() if tensor.ndim}
    expected = {name: state[name].astype(np.float32) if name in state else np.array(0) for name in seeded_state()}
    assert_same_weights(open_network(save(state)).weights, expected)


@pytest.mark.parametrize(
    "parameter",
    [
        Name("torch._utils._rebuild_parameter")(ONES, True, {}),
        Name("torch.nn.parameter.Parameter")(ONES, True),
        Name("torch.nn.parameter.Parameter")(state=(ONES, None, None, True, False)),
    ],
)
def test_parameters_of_every_age(save, parameter):
    python_2_dict = Name("collections.OrderedDict")([["fc.weight", parameter]])
    np.testing.assert_array_equal(open_tensors(save(python_2_dict)).read("fc.weight"), ONES)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Name("nets.ResNet")(state={"_modules": {}}), r"whole pickled model.*model\.state_dict\(\)"),
        ({"epoch": 1, "model": Name("nets.ResNet")(state={"_modules": {}})}, "whole pickled model"),
        ({"weight": Name("numpy._core.multiarray._reconstruct")()}, "NumPy arrays are not read"),
        ({"epoch": 1, "losses": [1.0]}, "its keys are epoch, losses"),
        (ONES, "no tensors by name"),
        ({"weight": Name("torch._utils._rebuild_qtensor")()}, "weight is quantized"),
        ({"weight": Name("torch._utils._rebuild_meta_tensor_no_storage")()}, "never saved"),
        ({"weight": Name("torch._utils._rebuild_tensor_v2")(None, 0, (), ())}, "in weight, its storage is missing"),
    ],
)
def test_other_contents_are_named(save, value, message):
    with pytest.raises(ModelError, match=message) as caught:
        open_tensors(path := save(value))
    assert str(caught.value).count(str(path)) == 1


def test_a_small_file_may_not_stand_for_much_data(tmp_path):
    storage = np.zeros(1 << 18, np.float32)
    shared = zip_format({f"{n}.weight": Tensor(storage, 0, storage.shape, (1,)) for n in range(200)})
    bomb = deflated_format({"weight": Tensor(np.zeros(5 << 20, np.float32), 0, (1,), (1,))})
    for contents in shared, bomb:
        (tmp_path / "m.pth").write_bytes(contents)
        with pytest.raises(ModelError, match="over 100 times the file's size"):
            open_tensors(tmp_path / "m.pth")


def test_threads_read_fresh_arrays_at_once(save):
    weights = open_network(save(seeded_state())).weights
    weights["conv1.weight"][:] = 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_same_weights(weights, seeded_state()), range(4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_read_bfloat16_at_once_without_torch(tmp_path):
    state = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in seeded_state().items()}
    (tmp_path / "m.pth").write_bytes(deflated_format(state))
    script = """
import os, sys
from resrun.models.sources import open_network
weights = open_network(sys.argv[1]).weights
read = lambda: [tensor.tobytes() for tensor in weights.values()]
first, child = read(), os.fork()
same = all(read() == first for _ in range(20))
assert same and "torch" not in sys.modules and (not child or os.waitpid(child, 0)[1] == 0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.pth"], check=True)


@pytest.mark.skipif(os.name != "posix", reason="removes an open file")
def test_a_removed_file_stays_readable(save):
    weights = open_network(path := save(seeded_state())).weights
    path.unlink()
    assert_same_weights(weights, seeded_state())


@pytest.mark.parametrize("state", [seeded_state(seed=1), {}])
def test_a_file_overwritten_in_place_is_noticed(save, state):
    os.utime(path := save(seeded_state()), (0, 0))
    weights = open_network(path).weights
    save(state)
    with pytest.raises(ModelError, match="overwritten while in use"):
        weights["fc.bias"]


def test_mutated_files_load_or_are_refused_quickly(tmp_path):
    cases = list(islice(fuzz.run(fuzz.samples(), tmp_path / "m.pth", seed=0), 2000))
    counts = Counter(case[:2] for case in cases)
    assert all(counts[name, result] >= 10 for name in FORMATS for result in ("loaded", "refused"))
    assert max(seconds for *_, seconds in cases) < 1
