import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image

import resrun
from resrun import nn
from resrun.data.images.loader import load_pixels
from resrun.engine.backend import Schedule
from resrun.engine.reference import Interpreter
from tests.commands import call
from tests.graphs import assert_close
from tests.models.tiny import tiny_network

POOL = helper.make_node("GlobalAveragePool", ["x"], ["pooled"])
FLAT = helper.make_node("Flatten", ["pooled"], ["flat"])


def onnx_file(path, nodes, y=("N", 4), **shapes):
    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.standard_normal(shape, np.float32), name) for name, shape in shapes.items()]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in (("x", ("N", 3, 8, 8)), ("y", y)))
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def normalised(model, images):
    preprocessing = model._session.network.preprocessing
    return preprocessing.normalize(np.stack([load_pixels(image, preprocessing) for image in images]))


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_features_are_the_mean_of_the_last_map(tiny_file, pictures, backend):
    model, network = resrun.load(tiny_file, backend=backend), tiny_network()
    last = next(node for node in network.graph.nodes if node.name == "avgpool").inputs["x"]
    x = normalised(model, [result.path for result in model.classify(pictures)])
    (maps,) = Interpreter(network.graph, network.weights).run({"x": x}, [last], Schedule())
    features = model.embed(pictures)
    assert (features.dtype, features.flags.c_contiguous) == (np.float32, True)
    assert_close(features, maps.mean((2, 3), np.float64))
    assert_close(model(x), features.astype(np.float64) @ network.weights["fc.weight"].T + network.weights["fc.bias"])


def test_it_takes_what_classify_takes(tiny_file, pictures):
    model, path = resrun.load(tiny_file), pictures / "a.png"
    with Image.open(path) as picture:
        rows = model.embed([path, picture, np.array(picture)], batch_size=2)
    np.testing.assert_array_equal(rows, model.embed(str(path)).repeat(3, 0), strict=True)
    assert model.embed([]).shape == (0, rows.shape[1])
    others = [model.embed(path, **options) for options in ({"fit": "crop"}, {"image_size": 50})]
    assert all(other.shape == rows[:1].shape and not np.array_equal(other, rows[:1]) for other in others)
    with pytest.raises(resrun.ImageError, match=r"gone\.png"):
        model.embed([path, pictures / "gone.png"])


def test_a_network_of_layers_and_its_onnx_file(pictures, tmp_path):
    layers = nn.Conv2d(3, 4, 3, stride=4), nn.Flatten(), nn.Linear(64, 7), nn.ReLU(), nn.Linear(7, 2)
    model, images = resrun.create(nn.Sequential(*layers), image_size=16), [pictures / "a.png", pictures / "b.jpg"]
    state, features = model.state_dict(), model.embed(images)
    assert_close(model(normalised(model, images)), features.astype(np.float64) @ state["4.weight"].T + state["4.bias"])
    model.save(tmp_path / "m.onnx")
    assert_close(resrun.load(tmp_path / "m.onnx").embed(images), features)


@pytest.mark.parametrize(
    ("head", "shapes"),
    [
        (
            [FLAT, helper.make_node("MatMul", ["flat", "w"], ["z"]), helper.make_node("Add", ["b", "z"], ["y"])],
            {"w": (3, 4), "b": (4,)},
        ),
        (
            [helper.make_node("Conv", ["pooled", "w"], ["z"]), helper.make_node("Flatten", ["z"], ["y"])],
            {"w": (4, 3, 1, 1)},
        ),
    ],
)
def test_other_ways_to_write_a_classifier(pictures, tmp_path, head, shapes):
    model, images = resrun.load(onnx_file(tmp_path / "m.onnx", [POOL, *head], **shapes)), [pictures / "a.png"] * 2
    assert_close(model.embed(images), normalised(model, images).mean((2, 3), np.float64))


@pytest.mark.parametrize("pooled", [True, False])
def test_a_network_with_no_such_layer_is_refused(pictures, tmp_path, pooled):
    nodes = [helper.make_node("Conv", ["x", "w"], ["z" if pooled else "y"])]
    if pooled:  # as SqueezeNet ends
        nodes += helper.make_node("GlobalAveragePool", ["z"], ["p"]), helper.make_node("Flatten", ["p"], ["y"])
    path = onnx_file(tmp_path / "m.onnx", nodes, ("N", 4) if pooled else ("N", 4, 8, 8), w=(4, 3, 1, 1))
    cause = "has no features to embed" if pooled else "is not an image classifier"
    with pytest.raises(resrun.ModelError, match=cause):
        resrun.load(path).embed(pictures)
    ending = call("embed", pictures, "--model", path, "--output", tmp_path / "e.npy")
    assert (ending.status, list(tmp_path.glob("e.*"))) == (1, [])
    assert cause in ending.err
