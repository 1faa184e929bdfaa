import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError, OutputError
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.sources import open_network
from tests.models.tiny import assert_same_weights, tiny_network
from tests.nets import tensor_graph

# Never write these files again: they stand for the files that users already have.
VERSION_1 = Path(__file__).parents[2] / "fixtures" / "model-v1.safetensors"


def assert_same_network(network, expected):
    for field in "name", "graph", "classes", "preprocessing", "integer_labels":
        assert getattr(network, field) == getattr(expected, field)
    assert_same_weights(network.weights, expected.weights)


def test_version_1_opens_whole():
    assert_same_network(open_network(VERSION_1), tiny_network())


def test_version_1_with_tensor_ops_opens_whole():
    graph, weights = tensor_graph()
    expected = Network(
        "tensors", graph, weights | {"bn.num_batches_tracked": np.int64(0)}, tuple("abc"), Preprocessing(22, 22)
    )
    assert_same_network(open_network(VERSION_1.with_name("model-v1-tensor-ops.safetensors")), expected)


def test_a_saved_network_comes_back(tmp_path):
    network = replace(tiny_network(seed=3), classes=("-1", "10", "200"), integer_labels=True)
    save_network(network, tmp_path / "m.safetensors")
    assert_same_network(open_network(tmp_path / "m.safetensors"), network)
    assert_same_weights(load_file(tmp_path / "m.safetensors"), network.weights)


def test_strided_weights_and_undecodable_names_are_kept(tmp_path):
    expected = replace(tiny_network(), classes=("a", "caf\udce9", "c"))
    strided = {name: tensor.copy(order="F") for name, tensor in expected.weights.items()}
    save_network(replace(expected, weights=strided), tmp_path / "m")
    assert_same_network(open_network(tmp_path / "m"), expected)


@pytest.mark.skipif(os.name != "posix", reason="replaces an open file")
def test_saving_over_the_source_gives_the_same_bytes(tmp_path):
    path = tmp_path / "m.safetensors"
    save_network(tiny_network(), path)
    before, network = path.read_bytes(), open_network(path)
    save_network(network, path)
    assert path.read_bytes() == before
    assert_same_network(network, tiny_network())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4, "novelty": 1}, "format version 4.*Upgrade resrun"),
        ({"version": "1"}, "must be an integer"),
        ({"version": 0}, "no format version 0"),
        ({"novelty": 1}, "unknown entry 'novelty'"),
        ({"classes": ["a", "b"]}, "2 class names"),
        ({"classes": [1, 2, 3]}, "must be text"),
        ({"integer_labels": True}, "integer labels"),
        ({"graph": None}, "the graph must be"),
        ({"preprocessing": {}}, "lacks 'size'"),
        (lambda file: file["preprocessing"].update(size=10**6), "image size"),
        (lambda file: file["preprocessing"].update(mean=["0", 0, 0]), "mean must be a number"),
        (lambda file: file["graph"]["nodes"][0].update(groups=2), "layer conv1"),
        (lambda file: file["graph"]["parameters"].update({"fc.bias": [4]}), "fc.bias has shape"),
        (lambda file: file["graph"].update(outputs=["fc", "avgpool"]), "one input and one output"),
        ("{", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, change, message):
    description = json.loads(safe_open(VERSION_1, "numpy").metadata()["resrun"])
    if callable(change):
        change(description)
    elif isinstance(change, dict):
        description |= change
    text = change if isinstance(change, str) else json.dumps(description)
    save_file(load_file(VERSION_1), tmp_path / "m.safetensors", {"resrun": text})
    with pytest.raises(ModelError, match=f"cannot load .*m.safetensors: .*{message}"):
        open_network(tmp_path / "m.safetensors")


def test_a_flipped_header_byte_never_escapes_as_another_error(tmp_path):
    whole, random, refused = VERSION_1.read_bytes(), np.random.default_rng(0), 0
    for place in random.integers(8 + int.from_bytes(whole[:8], "little"), size=200):
        (tmp_path / "m").write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << random.integers(7)]) + whole[place + 1 :]
        )
        try:
            dict(open_network(tmp_path / "m").weights)
        except ModelError:
            refused += 1
    assert refused > 180


def test_a_changed_weight_byte_is_refused_on_every_use(tmp_path):
    save_network(tiny_network(), path := tmp_path / "m")
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for place in random.integers(8 + int.from_bytes(whole[:8], "little"), len(whole), size=30):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        network = open_network(path)
        for _ in range(2):
            with pytest.raises(ModelError, match=r"m is damaged: \S+ does not match its checksum"):
                dict(network.weights)


def test_edited_weights_open_once_the_checksums_are_deleted(tmp_path):
    save_network(tiny_network(), path := tmp_path / "m")
    description, edited = json.loads(safe_open(path, "numpy").metadata()["resrun"]), load_file(path)
    edited["fc.bias"] = edited["fc.bias"] + 1
    save_file(edited, path, {"resrun": json.dumps(description)})
    with pytest.raises(ModelError, match='delete "checksums"'):
        dict(open_network(path).weights)
    del description["checksums"]
    save_file(edited, path, {"resrun": json.dumps(description)})
    assert_same_weights(open_network(path).weights, edited)


def test_a_network_that_would_not_load_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m").write_bytes(b"old")
    diverged = tiny_network()
    diverged.weights["fc.bias"][0] = np.nan
    for network, message in (diverged, "fc.bias holds NaN"), (replace(tiny_network(), classes=("a",)), "1 class names"):
        with pytest.raises(OutputError, match=message):
            save_network(network, path)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(("name", "message"), [("absent/m", "No such file"), ("", "folder")])
def test_an_unwritable_place_is_named(tmp_path, name, message):
    with pytest.raises(OutputError, match=f"cannot write .*{message}"):
        save_network(tiny_network(), tmp_path / name)


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m").write_bytes(b"old")
    script = """
import resource, sys
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
network = open_network(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
save_network(network, sys.argv[2])
"""
    result = subprocess.run([sys.executable, "-c", script, VERSION_1, path], capture_output=True, text=True)
    assert f"OutputError: cannot write {path}: File too large" in result.stderr
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]
