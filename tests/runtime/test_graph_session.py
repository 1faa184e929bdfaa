import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import resrun
from resrun.runtime.graph_session import KEPT_GRAPHS
from tests.commands import call
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved

FILE = model_of(
    [node("Conv", "x w", "y", pads=[1, 1, 1, 1]), node("Shape", "y", "size"), node("Identity", "x", "same")],
    {"x": ("n", 4, "h", "w"), "w": ("filters", 4, 3, 3)},
    "y size same",
)


@pytest.fixture
def path(tmp_path):
    return saved(FILE, tmp_path / "pair.onnx")


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_several_inputs_and_outputs(path, backend):
    x, w = noise(2, 4, 5, 12)[..., ::2], noise(3, 4, 3, 3)
    outputs = resrun.load(path, backend=backend).run({"w": w.astype(np.float64), "x": x})
    assert list(outputs) == ["y", "size", "same"]
    assert_close(outputs["y"], reference(FILE, x=x, w=w)["y"])
    np.testing.assert_array_equal(outputs["size"], np.array([2, 3, 5, 6]), strict=True)
    np.testing.assert_array_equal(outputs["same"], x)
    assert not np.shares_memory(outputs["same"], x)


def test_threads_with_many_shapes(path):
    model, w = resrun.load(path), noise(3, 4, 3, 3)
    images = [noise(1, 4, 3, 3 + index % 7, seed=index) for index in range(28)]
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(images, pool.map(lambda x: model.run({"x": x, "w": w}), images), strict=True):
            assert_close(outputs["y"], reference(FILE, x=x, w=w)["y"])
    assert len(model._runner._kept) == KEPT_GRAPHS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": None}, "'w' is missing. The model's inputs are: 'x', 'w'"),
        ({"style": noise(1)}, "'style' is not an input"),
        ({"x": noise(1, 5, 3, 3)}, r"input 'x' must have shape \(n, 4, h, w\), not \(1, 5, 3, 3\)"),
        ({"x": noise(4, 3, 3)}, "input 'x' must have shape"),
        ({"x": np.zeros((1, 4, 3, 3), np.uint8)}, "input 'x' must hold floats, not uint8"),
        ({"x": [[1.0], []]}, "input 'x' is not an array"),
        ({"x": noise(0, 4, 3, 3)}, r"'x' \(0, 4, 3, 3\).*layer y \(Conv\).*empty"),
    ],
)
def test_wrong_inputs_are_named(path, changes, message):
    inputs = {"x": noise(1, 4, 3, 3), "w": noise(3, 4, 3, 3)} | changes
    with pytest.raises(resrun.UsageError, match=message):
        resrun.load(path).run({name: value for name, value in inputs.items() if value is not None})


def test_what_needs_a_classifier_says_why_this_is_none(path, pictures, tmp_path):
    model = resrun.load(path)
    assert isinstance(model, resrun.Model)
    assert "'x' (n, 4, h, w)" in repr(model)
    for use in (
        lambda: model.classify(pictures),
        lambda: model.classes,
        model.state_dict,
        lambda: model.save(tmp_path / "m.safetensors"),
        lambda: resrun.Trainer(model),
        lambda: resrun.load(path, mean=0.5),
    ):
        with pytest.raises(resrun.ModelError, match="is not an image classifier: it has 2 inputs") as error:
            use()
        assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    ending = call("classify", pictures, "--model", path)
    assert (ending.status, "it has 2 inputs" in ending.err) == (1, True)
    with pytest.raises(resrun.UsageError, match=r"Use model\.run"):
        model(noise(1, 4, 3, 3))


def test_a_run_beyond_the_budget_is_refused(path):
    resrun.load(path).run({"x": noise(1, 4, 3, 3), "w": noise(3, 4, 3, 3)})  # compiling needs more
    model = resrun.load(path, memory="100MB")
    with pytest.raises(resrun.BudgetError, match="needs at least"):
        model.run({"x": noise(1, 4, 300, 300), "w": noise(512, 4, 3, 3)})
    for side in range(80, 84):  # each holds about 13 MB, and needs as much again for its result
        model.run({"x": noise(2, 4, side, side), "w": noise(512, 4, 3, 3)})
        assert sum(ready.held for ready in model._runner._kept) < 50e6


def test_a_large_weight_is_read_where_it_lies(tmp_path):
    file = model_of([node("Conv", "x w", "y", group=4)], {"x": (1, 1024, 3, 3), "w": (1024, 256, 3, 3)})
    model, inputs = (
        resrun.load(saved(file, tmp_path / "m.onnx")),
        {"x": noise(1, 1024, 3, 3), "w": noise(1024, 256, 3, 3)},
    )
    assert_close(model.run(inputs)["y"], reference(file, **inputs)["y"])
    tracemalloc.start()
    model.run(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (ready,) = model._runner._kept
    assert peak + ready.held + ready.passing < 1.1 * inputs["w"].nbytes  # the kernels' packed copy, and no other
