"""How tensors are stored, and files that are damaged or absurd."""

import os
import time
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import resrun
from tests.commands import measure
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved, small_classifier

X = noise(1, 3, 16, 16)


@pytest.fixture(scope="module")
def expected():
    return reference(small_classifier(), x=X)["y"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "net.onnx"


def with_external_data(path, **changes):
    saved(small_classifier(), path, save_as_external_data=True, location="net.data", size_threshold=100)
    file = onnx.load(path, load_external_data=False)
    for entry in file.graph.initializer[0].external_data:
        entry.value = str(changes.get(entry.key, entry.value))
    path.write_bytes(file.SerializeToString())
    return path


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("raw", [True, False])
def test_every_kind_of_float_loads_as_float32(path, dtype, raw):
    file = small_classifier(dtype=dtype)
    for tensor in [] if raw else file.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, values.shape, values.ravel().tolist()))
    weight = resrun.load(saved(file, path)).state_dict()["layer1.0.conv1.weight"]
    np.testing.assert_array_equal(weight, (noise(16, 16, 3, 3) / 12).astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(path, expected, monkeypatch, one_file):
    monkeypatch.setattr("resrun.models.formats.onnx.storage.MOST_OPEN_FILES", 3)
    saved(small_classifier(), path, save_as_external_data=True, all_tensors_to_one_file=one_file, size_threshold=0)
    monkeypatch.chdir(path.parent)
    model = resrun.load(path.name)
    monkeypatch.chdir("/")
    assert_close(model(X), expected)


def test_links_as_in_hugging_faces_cache(path, expected, tmp_path):
    with_external_data(path)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([path, path.with_name("net.data")]):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_close(resrun.load(path)(X), expected)


@pytest.mark.parametrize("location", ["../secret", "sub/../../secret", "link", "{folder}/secret"])
def test_external_data_stays_in_the_folder(path, tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(10_000))
    path.with_name("link").symlink_to(tmp_path / "secret")
    with pytest.raises(resrun.ModelError, match="outside the model's folder"):
        resrun.load(with_external_data(path, location=location.format(folder=tmp_path)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"location": "gone"}, "gone: No such file"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": ""}, "not a regular file"),
        ({"location": "a\0b"}, "stem.weight"),
        ({"offset": 10**9}, "cut short"),
        ({"offset": -4}, "lies outside"),
        ({"offset": "first"}, "stem.weight"),
        ({"length": 8}, "takes 1728 bytes, but it has 8"),
    ],
)
def test_wrong_places(path, changes, cause):
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(resrun.ModelError, match=cause):
        resrun.load(with_external_data(path, **changes))


def test_a_file_may_be_removed_but_not_overwritten(path, expected):
    first, second = (resrun.load(saved(small_classifier(), p)) for p in (path, path.with_name("other.onnx")))
    path.unlink()
    assert_close(first(X), expected)
    path.with_name("other.onnx").write_bytes(b"new")
    with pytest.raises(resrun.ModelError, match="overwritten while in use"):
        second(X)


def test_a_weight_is_read_late_and_once_even_to_transpose_it(path):
    head = noise(3 * 32 * 32, 1500)
    nodes = [node("Flatten", "x", "flat"), node("MatMul", "flat head", "y")]
    saved(model_of(nodes, {"x": (1, 3, 32, 32)}, "y", {"head": head}), path)
    resrun.load(path)
    tracemalloc.start()
    try:
        weights = resrun.load(path)._session.network.weights
        opening = tracemalloc.get_traced_memory()[1]
        weight = weights["y.weight"]
        assert max(opening, tracemalloc.get_traced_memory()[1] - head.nbytes) < head.nbytes / 8
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(weight, head.T)


def test_a_memory_cap_holds_or_is_refused_at_once(path, pictures):
    nodes = [node("Flatten", "x", "a0"), *(node("MatMul", f"a{i} w", f"a{i + 1}") for i in range(8))]
    file = model_of(nodes, {"x": (1, 3, 32, 32)}, "a8", {"w": noise(3072, 3072) / 55})  # 302 MB of layers
    resrun.load(saved(small_classifier(), path))(X)  # compiling needs more
    resrun.load(saved(model_of([node("Exp", "x", "y")], {"x": [1]}), path))([0.0])
    ending = measure("classify", pictures, "--model", saved(file, path), "--memory", "280MB")
    assert (ending.status, ending.peak < 280e6) == (0, True), ending
    file.doc_string = "." * 40_000_000
    ending = measure("classify", pictures, "--model", saved(file, path), "--memory", "280MB")
    assert (ending.status, ending.peak < 280e6) == (1, True), ending
    assert "opening this ONNX file needs at least" in ending.err


def test_unsupported_ops_are_listed_together_and_printably(path):
    nodes = [
        node("Elu", "x", "a"),
        node("Elu", "a", "b"),
        node("Bell\a\x1b[2J", "b", "c"),
        node("Conv", "c c", "d", domain="com.vendor"),
        node("Relu", "d", "y", leak=1),
        node("Sin", "x", "unused"),
    ]
    with pytest.raises(resrun.ModelError) as error:
        resrun.load(saved(model_of(nodes, {"x": [1]}), path))
    assert str(error.value).endswith(r"support: Bell\x07\x1b[2J, Elu (2 times), Relu with leak, com.vendor.Conv")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x b", "a"), node("Relu", "a", "b"), node("Relu", "b", "y")], "depends on its own output"),
        ([node("Add", "x gho\x1bst", "y")], r"nothing computes the value gho\\x1bst"),
        ([node("Relu", "x", "y"), node("Abs", "x", "y")], "two layers compute"),
        ([node("ConstantOfShape", "huge", "a"), node("Add", "x a", "y")], "beyond all reason"),
        ([node("Expand", "x huge", "y")], "beyond all reason"),
        ([node("Tile", "x trillion", "y")], "beyond all reason"),
        ([node("Range", "zero trillion one", "y")], "beyond all reason"),
        ([node("Reshape", "x x", "y")], "known before the run"),
        ([node("Relu", "x x", "y")], "make no sense"),
        ([node("LeakyRelu", "x", "y", alpha="steep")], "make no sense"),
        ([node("Conv", "x x", "y")], "only 2-D convolutions"),
    ],
)
def test_absurd_graphs(path, nodes, cause):
    constants = {"huge": [10**6, 10**6], "trillion": [10**12], "zero": 0, "one": 1}
    saved(model_of(nodes, {"x": [1]}, "y", constants), path)
    start = time.process_time()
    with pytest.raises(resrun.ModelError, match=f"cannot load .*net.onnx: .*{cause}"):
        resrun.load(path)
    assert time.process_time() - start < 1


def test_constants_beyond_the_budget_are_not_computed(path):
    nodes = [node("ConstantOfShape", "sizes", "a"), node("Exp", "a", "b"), node("Add", "x b", "y")]
    with pytest.raises(resrun.BudgetError, match="opening this ONNX file"):
        resrun.load(saved(model_of(nodes, {"x": [1]}, "y", {"sizes": [10**9]}), path), memory="1GB")


def test_nodes_out_of_order_run(path):
    file = model_of([node("Neg", "a", "y"), node("Abs", "x", "a")], {"x": [2]})
    assert resrun.load(saved(file, path))([1.0, -2.0]).tolist() == [-1, -2]


def test_weights_that_are_not_finite_are_refused(path):
    file = small_classifier()
    file.graph.initializer[0].raw_data = np.full(16 * 27, np.nan, np.float32).tobytes()
    with pytest.raises(resrun.ModelError, match=r"stem\.weight holds NaN"):
        resrun.load(saved(file, path))(X)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not an ONNX file"),
        (bytes(10**6), "not an ONNX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files(path, contents, cause):
    path.write_bytes(contents)
    with pytest.raises(resrun.ModelError, match=cause):
        resrun.load(path)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole = small_classifier().SerializeToString()
    for length in *range(0, len(whole), 211), *range(len(whole) - 10, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(resrun.ModelError, match="download it again"):
            resrun.load(path)


def test_random_damage_gives_only_our_errors(path):
    file = small_classifier(ending=[node("Softmax", "scores", "y")])
    saved(file, path, save_as_external_data=True, location="net.data", size_threshold=100)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for _ in range(int(os.environ.get("RESRUN_FUZZ", 300))):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([random.integers(8), random.integers(256)])
        path.write_bytes(damaged)
        try:
            resrun.load(path)
        except resrun.ModelError as error:
            assert str(error).isprintable()  # noqa: PT017


def test_strings_are_refused(path):
    with pytest.raises(resrun.ModelError, match=r"input x: .*STRING"):
        resrun.load(saved(model_of([node("Identity", "x", "y")], {"x": [1]}, dtype=TensorProto.STRING), path))
