import gzip
import io
import os
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors import TensorSpec, serialize_file
from safetensors.numpy import save, save_file

from resrun.errors import ModelError
from resrun.models.formats.tensor_file import TensorFile
from resrun.models.sources import open_network
from tests.models.tiny import assert_same_weights, seeded_state


@pytest.fixture
def path(tmp_path):
    save_file(seeded_state(), tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True).stdout


def test_each_read_is_a_fresh_array(path):
    weights = open_network(path).weights
    weights["conv1.weight"][:] = 0
    assert_same_weights(weights, seeded_state())


def test_threads_read_at_once(path):
    weights = open_network(path).weights
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_same_weights(weights, seeded_state()), range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_read_at_once(path):
    script = """
import os, sys
from resrun.models.sources import open_network
weights = open_network(sys.argv[1]).weights
read = lambda: [tensor.tobytes() for tensor in weights.values()]
first, child = read(), os.fork()
same = all(read() == first for _ in range(20))
print(same, os.waitpid(child, 0)[1]) if child else os._exit(not same)
"""
    assert python(script, path) == "True 0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_not_mapped(path):
    file = TensorFile(path)
    file.read("conv1.weight")
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_bfloat16_loads_in_a_fresh_process(tmp_path):
    halves = {
        name: (tensor.view(np.uint32) >> 16).astype(np.uint16) for name, tensor in seeded_state().items() if tensor.ndim
    }
    halves["fc.bias"][:] = 0x3FC0, 0xC000, 0x7F00
    specs = {
        name: TensorSpec(dtype="bfloat16", shape=bits.shape, data_ptr=bits.ctypes.data, data_len=bits.nbytes)
        for name, bits in halves.items()
    }
    serialize_file(specs, tmp_path / "m.safetensors")
    script = """
import sys
from resrun.models.sources import open_network
bias = open_network(sys.argv[1]).weights["fc.bias"]
print(bias.dtype, bias.tolist())
"""
    assert python(script, tmp_path / "m.safetensors") == f"float32 {[1.5, -2.0, 2.0**127]}\n"


@pytest.mark.skipif(os.name != "posix", reason="removes an open file")
def test_a_replaced_or_removed_file_stays_readable(path):
    weights = open_network(path).weights
    save_file(seeded_state(seed=1), path.with_name("new"))
    path.with_name("new").replace(path)
    assert_same_weights(weights, seeded_state())
    path.unlink()
    assert_same_weights(weights, seeded_state())


def test_a_file_overwritten_in_place_is_noticed(path):
    os.utime(path, (0, 0))
    weights = open_network(path).weights
    path.write_bytes(save(seeded_state(seed=1)))
    with pytest.raises(ModelError, match="overwritten while in use"):
        weights["fc.bias"]
    path.write_bytes(b"")
    with pytest.raises(ModelError, match="overwritten while in use"):
        weights["fc.bias"]


def zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("m.safetensors", lambda: b"", "the file is empty"),
        ("m.safetensors", lambda: save(seeded_state())[:5], "cut short"),
        ("m.safetensors", lambda: save(seeded_state())[:500], "cut short"),
        ("m.safetensors", lambda: save(seeded_state())[:-1], "cut short"),
        ("m.safetensors", lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("m.safetensors", lambda: b"<!DOCTYPE html><html>", "not a .safetensors file"),
        ("m.pth", zip_archive, "its pickle is cut short"),
        ("m.pth", lambda: b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "its pickle is cut short"),
        ("m.pth", lambda: pickle.dumps(seeded_state()), "a pickle that torch.save did not write"),
        ("m.pth.gz", lambda: gzip.compress(zip_archive()), "Unpack it first"),
        ("m.onnx", lambda: b"\x08\x07\x12\x07pytorch", "no graph with an output"),
    ],
)
def test_other_files_are_told_apart(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents())
    with pytest.raises(ModelError, match=message) as caught:
        open_network(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)
