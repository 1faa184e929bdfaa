"""Endings, layouts and several outputs, against onnx's reference."""

import pickle
import re

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

import resrun
from tests.commands import call
from tests.graphs import assert_close
from tests.models.formats.onnx.building import model_of, node, noise, reference, saved
from tests.models.formats.onnx.test_classifier import ops_of
from tests.training.stripes import write_images

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
SIGMOID = node("Sigmoid", "z", "p")
SOFTMAX = node("Softmax", "z", "p")
LABEL = node("ArgMax", "p", "label", axis=1, keepdims=0)
FIRST = [
    node("Conv", "x w", "raw", pads=[1, 1, 1, 1]),
    node("BatchNormalization", "raw gain shift shift gain", "a"),
    node("Relu", "a", "map"),
    node("ReduceMean", "map sides", "features", keepdims=0),
]
KERAS = [
    node("Sub", "x means", "centred"),
    node("Pad", "centred pads", "padded"),
    node("Transpose", "padded", "t", perm=[0, 3, 1, 2]),
    node("Conv", "t w", "raw"),
    node("Transpose", "raw", "back", perm=[0, 2, 3, 1]),
    node("Add", "back shift", "a"),
    node("Relu", "a", "map"),
    node("ReduceMean", "map middle", "features", keepdims=0),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def network(ending, outputs="y", classes=4, body=FIRST, batch="n", side=8, **changed):
    """Its logits are `z`."""
    constants = {"w": noise(8, 3, 3, 3) / 3, "gain": 2 + noise(8) / 4, "shift": noise(8, seed=1)}
    constants |= {"means": np.float32([0.55, 0.5, 0.4])}
    constants |= {"fc.weight": noise(classes, 8), "fc.bias": noise(classes), "other": noise(8, 2)}
    constants |= {"sides": [2, 3], "middle": [1, 2], "pads": [0, 1, 1, 0, 0, 1, 1, 0], "flat": [-1], "second": [1]}
    constants |= {"tall": [0, 1, 1, -1], "wide": [0, -1, 1, 1], "one": np.float32(1), "step": np.float32(1 / 255)}
    nodes = [*body, node("Gemm", "features fc.weight fc.bias", "z", transB=1), *ending]
    shape = (batch, side, side, 3) if body is KERAS else (batch, 3, side, side)
    return model_of(nodes, {"x": shape}, outputs, constants | changed)


def probabilities(model, count=4):
    rows = [sorted(result.predictions, key=lambda each: each.index) for result in model.classify(PICTURES, count)]
    return np.array([[each.probability for each in row] for row in rows])


def assert_runs_as(model, file, x):
    got, expected = model.run({"x": x}), reference(file, x=x)
    assert list(got) == list(expected)
    for name, y in expected.items():
        np.testing.assert_allclose(got[name], y, 1e-4, 1e-5, strict=True)


def chain(*steps):
    """Each step is an op and its other inputs, and reads the step before."""
    names = ["z", *(f"v{index}" for index in range(len(steps) - 1)), "y"]
    parts = (step.partition(" ") for step in steps)
    return [node(op, f"{x} {rest}", y) for (op, _, rest), x, y in zip(parts, names, names[1:], strict=False)]


SPELLED_SOFTMAX = [
    node("ReduceMax", "z second", "top"),
    node("Sub", "z top", "low"),
    node("Exp", "low", "e"),
    node("ReduceSum", "e second", "sum"),
    node("Div", "e sum", "y"),
]


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize(
    ("classes", "ending"),
    [
        (4, chain("Sigmoid")),
        (4, chain("Reshape wide", "Sigmoid", "Flatten")),
        (4, chain("Sigmoid", "Reshape tall")),
        (4, chain("Neg", "Exp", "Add one", "Reciprocal")),
        (1, chain("Sigmoid")),
        (1, chain("Sigmoid", "Squeeze second")),
        (1, chain("Reshape flat", "Sigmoid")),
        (1, chain("Squeeze", "Sigmoid")),
        (4, chain("Reshape tall", "Softmax")),
        (4, chain("Softmax", "Reshape flat")),
        (4, chain("Softmax", "Squeeze")),
        (4, SPELLED_SOFTMAX),
        (4, chain("LogSoftmax", "Exp")),
        (4, chain("HardSigmoid")),
        (4, [SOFTMAX, node("Neg", "z", "n"), node("Softmax", "n", "q"), node("Mean", "p q", "y")]),
    ],
)
def test_the_probabilities_are_the_files_own(path, batch, classes, ending):
    model = resrun.load(saved(file := network(ending, classes=classes, batch=batch), path))
    x = model.preprocess(PICTURES)
    expected = reference(file, x=x)["y"].reshape(3, classes)
    assert_close(probabilities(model)[:, -classes:], expected)
    assert_runs_as(model, file, x[: 3 if batch == "n" else 1])
    if classes == 1:
        assert_runs_as(model, file, x[:1])
    for name in "m.safetensors", "m.onnx":
        model.save(path.with_name(name))
        assert_close(probabilities(resrun.load(path.with_name(name)))[:, -classes:], expected)


def test_one_bare_logit_without_its_axis(path):
    model = resrun.load(saved(file := network(chain("Squeeze second"), classes=1), path))
    z = reference(file, x=(x := model.preprocess(PICTURES)))["y"]
    assert_close(probabilities(model)[:, 1], 1 / (1 + np.exp(-z)))
    np.testing.assert_allclose(model(x), z, 1e-4, strict=True)


@pytest.mark.parametrize("op", ["Softmax", "Sigmoid"])
def test_an_ending_behind_rounding(path, op):
    file = network(chain(op, "QuantizeLinear step", "DequantizeLinear step"))
    model = resrun.load(saved(file, path))
    x = model.preprocess(PICTURES)
    np.testing.assert_allclose(probabilities(model), reference(file, x=x)["y"], atol=0.51 / 255)
    assert_runs_as(model, file, x)


@pytest.mark.parametrize("side", [8, "s"])
def test_channels_last(path, side):
    model = resrun.load(saved(file := network([SOFTMAX], "p", body=KERAS, side=side), path))
    x = model.preprocess(PICTURES)
    own = x.transpose(0, 2, 3, 1)
    assert ops_of(model) == ["Binary", "Conv", "GlobalAvgPool", "Dense"]
    assert_close(probabilities(model), reference(file, x=own)["p"])
    assert_close(model(own), reference(file, x=own)["p"])
    assert_close(model(x), reference(network([], "z", body=KERAS), x=own)["z"])
    assert_runs_as(model, file, noise(2, 9, 5, 3))
    with pytest.raises(resrun.ShapeError, match=r"\(N, H, W, 3\)"):
        model.run({"x": x})


def test_the_options_express_caffes_preprocessing(path):
    saved(network([SOFTMAX], "p", body=KERAS), path)
    model = resrun.load(path, mean=(0.48502, 0.45796, 0.4076), std=0.00392157, bgr=True, resize=8)
    expected = PICTURES[..., ::-1] - np.float32([103.939, 116.779, 123.68])
    np.testing.assert_allclose(model.preprocess(PICTURES).transpose(0, 2, 3, 1), expected, atol=0.01)


@pytest.mark.parametrize("body", [FIRST, KERAS])
@pytest.mark.parametrize("outputs", ["z p", "features z", "label p", "raw map unit label z"])
def test_every_output_follows_the_weights(path, body, outputs):
    unit = [node("ReduceL2", "features second", "length"), node("Div", "features length", "unit")]
    model = resrun.load(saved(file := network([SOFTMAX, LABEL, *unit], outputs, body=body), path))
    x = model.preprocess(PICTURES)
    own = x.transpose(0, 2, 3, 1) if body is KERAS else x
    expected = reference(network([SOFTMAX], "p features", body=body), x=own)
    assert_close(probabilities(model), expected["p"])
    assert_close(model.embed(PICTURES), expected["features"])
    assert_runs_as(model, file, own)
    assert [len(y) for y in model.run({"x": own[:0]}).values()] == [0] * len(outputs.split())
    before = model.state_dict()
    resrun.Trainer(model, lr=0.1).step(x, [0, 1, 2])
    trained = pickle.loads(pickle.dumps(model))
    scores = model.run({"x": own})
    assert_close(scores.get("z", scores.get("p")), model(x) if "z" in scores else probabilities(model))
    assert np.abs(probabilities(model) - expected["p"]).max() > 0.01
    model.load_state_dict(before)
    assert_runs_as(model, file, own)
    np.testing.assert_equal(trained.run({"x": own}), scores)


def test_several_outputs_train_from_the_command_line(path, tmp_path):
    saved(network([SOFTMAX, LABEL], "label p features", body=KERAS, side=16), path)
    data, tuned = write_images(tmp_path / "stripes", 4, seed=0), tmp_path / "tuned.safetensors"
    ending = call("train", data, "--model", path, "--output", tuned, "--epochs", 1)
    assert ending.status == 0, ending.err
    assert len(resrun.load(tuned).classes) == len(list(data.iterdir()))


def test_the_best_score_alone_is_not_one_logit(path):
    ending = [SOFTMAX, LABEL, node("ReduceMax", "p second", "best")]
    assert len(resrun.load(saved(network(ending, "label best z"), path)).classes) == 4
    with pytest.raises(resrun.ModelError, match="not a row of scores"):
        resrun.load(saved(network(ending, "label best"), path)).classify(PICTURES)


def test_percentages(path):
    model = resrun.load(saved(file := network(chain("Softmax", "Mul hundred"), hundred=np.float32(100)), path))
    assert_close(100 * probabilities(model), reference(file, x=(x := model.preprocess(PICTURES)))["y"])
    assert_runs_as(model, file, x)


def test_a_branch_with_weights_of_its_own(path):
    model = resrun.load(
        saved(file := network([SOFTMAX, node("Conv", "map k", "mask")], "mask p", k=noise(2, 8, 3, 3)), path)
    )
    assert len(model.classes) == 4
    assert_runs_as(pickle.loads(pickle.dumps(model)), file, noise(2, 3, 8, 8))


@pytest.mark.parametrize(
    "second",
    [node("MatMul", "features other", "q"), node("ReduceSum", "map", "q"), node("Sigmoid", "z", "q")],
)
def test_where_the_scores_are_in_doubt_the_advice_chooses_them(path, second):
    model = resrun.load(saved(file := network([SOFTMAX, second], "p q"), path))
    assert_runs_as(model, file, noise(2, 3, 8, 8))
    with pytest.raises(resrun.ModelError, match="Choose") as refusal:
        model.classify(PICTURES)
    chosen = resrun.load(re.search(r"as in (\S+#\w+)", str(refusal.value))[1])
    assert_close(probabilities(chosen), reference(file, x=chosen.preprocess(PICTURES))["p"])
    with pytest.raises(resrun.ModelError, match="no output r, only p, q"):
        resrun.load(f"{path}#r")


def test_an_output_that_needs_an_unknown_op_can_be_left_out(path):
    saved(network([SOFTMAX, node("TopK", "p second", "best where")], "best p"), path)
    with pytest.raises(resrun.ModelError, match="TopK") as refusal:
        resrun.load(path)
    assert len(resrun.load(re.search(r"as in (\S+)", str(refusal.value))[1]).classes) == 4


def test_a_rare_form_that_depends_on_the_size_still_runs_at_any(path):
    ending = [node("Shape", "x", "width", start=3), node("Cast", "width", "by", to=TensorProto.FLOAT)]
    model = resrun.load(saved(file := network([*ending, node("Div", "z by", "y")], "y features", side="s"), path))
    assert_runs_as(model, file, noise(2, 3, 5, 5))
    with pytest.raises(resrun.ModelError, match="Give the image size"):
        model.classify(PICTURES)
    assert len(resrun.load(path, image_size=8).classify(PICTURES)) == 3


@pytest.mark.parametrize(
    ("classes", "metadata", "names"),
    [
        (3, {"names": "{0: 'a', 1: 'b', 2: 'c'}"}, "abc"),
        (3, {"id2label": '{"2": "c", "0": "a", "1": "b"}'}, "abc"),
        (3, {"labels": "a, b, c"}, "abc"),
        (3, {"classes": "3"}, "012"),
        (1, {"class_names": '["a", "b"]'}, "ab"),
        (1, {"class_names": '["a"]'}, ["not a", "a"]),
    ],
)
def test_class_names_in_the_metadata(path, classes, metadata, names):
    helper.set_model_props(file := network([SIGMOID], "p", classes), metadata)
    assert resrun.load(saved(file, path)).classes == tuple(names)


def test_class_names_that_do_not_fit_are_refused_until_others_are_given(path, tmp_path):
    helper.set_model_props(file := network([SOFTMAX], "p", side=16), {"names": '["a", "b"]'})
    model = resrun.load(saved(file, path))
    assert len(model.embed(PICTURES)) == 3
    with pytest.raises(resrun.ModelError, match=r"has names, but not a name for each output.*--class-names"):
        model.classify(PICTURES)
    copy = tmp_path / "m.onnx"
    assert call("export", "--model", path, "--output", copy).status == 1
    (names := tmp_path / "mine.txt").write_text("a\nb\nc\nd\n")
    assert call("export", "--model", path, "--output", copy, "--class-names", names).status == 0
    data = write_images(tmp_path / "stripes", 4, seed=0)
    tuned = resrun.train(data, model=path, output=tmp_path / "tuned.safetensors", epochs=0).model
    for each in resrun.load(copy), resrun.load(path, class_names=names), tuned:
        assert len(each.classify(PICTURES)) == 3


def test_ultralytics_takes_pixels_from_0_to_1(path):
    helper.set_model_props(file := network([SOFTMAX], "p"), {"author": "Ultralytics", "task": "classify"})
    assert_close(resrun.load(saved(file, path)).preprocess(PICTURES), PICTURES.transpose(0, 3, 1, 2) / 255)


def test_a_general_graph_pickles_with_its_weights(path):
    file, x = network([], "map", w=noise(8, 3, 9, 9)), noise(2, 3, 8, 8)
    pickled = pickle.dumps(resrun.load(saved(file, path)))
    saved(network([], "map"), path)
    assert_runs_as(pickle.loads(pickled), file, x)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_classifier_that_resizes_learns_and_saves(path, mode):
    body = [*FIRST[:3], node("Resize", "map roi scales", "big", mode=mode)]
    body += [node("Mul", "big big", "squares"), node("ReduceMean", "squares sides", "features", keepdims=0)]
    file = network([], "z", body=body, roi=np.float32([]), scales=np.float32([1, 1, 1.75, 0.625]))
    model, x = resrun.load(saved(file, path)), noise(3, 3, 8, 8)
    for name in "m.safetensors", "m.onnx":
        model.save(path.with_name(name))
        assert_close(resrun.load(path.with_name(name))(x), reference(file, x=x)["z"])
    before, direction = model.state_dict(), noise(8, 3, 3, 3, seed=5) / 1000

    def loss(w):
        z = reference(network([], "z", body=body, roi=np.float32([]), scales=scales, w=w), x=x)["z"].astype(float)
        return np.mean(np.logaddexp.reduce(z, 1) - z.diagonal())

    scales, w = np.float32([1, 1, 1.75, 0.625]), before["raw.weight"]
    resrun.Trainer(model, lr=1, momentum=0, freeze_bn=True).step(x, [0, 1, 2])
    slope = ((w - model.state_dict()["raw.weight"]) * direction).sum()
    assert slope == pytest.approx((loss(w + direction) - loss(w - direction)) / 2, rel=0.03)


BOTH = [SIGMOID, node("Softmax", "z", "q")]


@pytest.mark.parametrize(
    ("classes", "ending", "undo"),
    [
        (4, [*BOTH, node("Mul", "p q", "both"), node("Sqrt", "both", "y")], np.array),
        (4, [SIGMOID, node("ReduceSum", "p second", "sum"), node("Div", "p sum", "y")], np.array),
        (4, chain("Sigmoid", "Log"), np.exp),
        (1, chain("Sigmoid", "Log"), np.exp),
    ],
)
def test_what_is_made_of_probabilities_gets_no_second_ending(path, classes, ending, undo):
    model = resrun.load(saved(file := network(ending, classes=classes), path))
    y = reference(file, x=(x := model.preprocess(PICTURES)))["y"]
    assert_close(probabilities(model)[:, -classes:], undo(y))
    assert_close(model(x), y)


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


@pytest.mark.parametrize("ending", [chain("Sigmoid", "Mul shares"), chain("Tanh", "Abs")])
def test_an_unknown_ending_is_refused_until_an_option_says_what_it_gives(path, tmp_path, ending):
    saved(file := network(ending, shares=np.float32([0.9, 0.5, 1, 0.7])), path)
    model, names = resrun.load(path, class_names=list("abcd")), list("abcd")
    y = reference(file, x=(x := model.preprocess(PICTURES)))["y"]
    assert_runs_as(model, file, x)
    with pytest.raises(resrun.ModelError, match=r"--scores logits.*--multi-label.*--scores probabilities"):
        model.classify(PICTURES)
    with pytest.raises(resrun.OutputError, match="--scores logits"):
        model.save(tmp_path / "m.safetensors")
    Image.fromarray(PICTURES[0]).save(photo := tmp_path / "a.png")
    assert call("classify", photo, "--model", path).status == 1
    for flags, options, expected in (
        (["--scores", "logits"], {"scores": "logits"}, softmax(y)),
        (["--scores", "probabilities"], {"scores": "probabilities"}, y),
        (["--multi-label"], {"multi_label": True}, 1 / (1 + np.exp(-y))),
    ):
        said = resrun.load(path, class_names=names, **options)
        assert_close(probabilities(said), expected)
        assert_runs_as(said, file, x)
        assert call("export", "--model", path, "--output", tmp_path / "m.onnx", "--overwrite", *flags).status == 0
        assert_close(probabilities(resrun.load(tmp_path / "m.onnx")), expected)


def test_a_gate_is_no_ending(path):
    model = resrun.load(saved(file := network([SIGMOID, node("Mul", "z p", "y")]), path))
    assert_close(probabilities(model), softmax(reference(file, x=model.preprocess(PICTURES))["y"]))


def test_scores_that_contradict_the_ending_are_refused(path):
    saved(file := network([SOFTMAX], "p"), path)
    with pytest.raises(resrun.ModelError, match=r"Softmax's, not logits\. Leave out --scores"):
        resrun.load(path, scores="logits")
    model = resrun.load(path, scores="probabilities")
    assert_close(probabilities(model), reference(file, x=model.preprocess(PICTURES))["p"])


def test_a_maximum_over_a_map_of_one_pixel(path):
    model = resrun.load(saved(file := network([*chain("Reshape wide"), node("ReduceMax", "y sides", "m")], "m"), path))
    assert len(model.classes) == 4
    assert_runs_as(model, file, noise(2, 3, 8, 8))


RESIDUAL = [*FIRST[:2], node("Add", "a raw", "sum"), node("Relu", "sum", "map"), FIRST[-1]]
UNIT = [node("ReduceL2", "features second", "length"), node("Div", "features length", "unit")]


@pytest.mark.parametrize("output", ["features", "unit", "pooled"])
@pytest.mark.parametrize("body", [RESIDUAL, FIRST])
def test_a_backbone_embeds_and_never_classifies_silently(path, body, output):
    saved(file := network([*UNIT, node("GlobalAveragePool", "map", "pooled")], output, body=body), path)
    assert len(probabilities(resrun.load(path, class_names=list("abcdefgh")))) == 3
    model = resrun.load(path)
    y = reference(file, x=(x := model.preprocess(PICTURES)))[output].reshape(3, 8)
    assert_close(model.embed(PICTURES), y)
    assert_close(model(x), y)
    assert_runs_as(model, file, x)
    model.save(copy := path.with_suffix(".safetensors"))
    for each in model, resrun.load(copy):
        with pytest.raises(resrun.ModelError, match=r"backbone.*--class-names.*--scores logits.*--multi-label"):
            each.classify(PICTURES)
    assert_close(probabilities(resrun.load(path, multi_label=True), 8), 1 / (1 + np.exp(-y)))
    assert call("export", "--model", path, "--scores", "logits", "--output", copy, "--overwrite").status == 0
    for each in resrun.load(path, scores="logits"), resrun.load(copy):
        assert_close(probabilities(each, 8), softmax(y))


@pytest.mark.parametrize("last", [node("Relu", "z", "y"), node("Identity", "z", "image_embeds")])
def test_a_dense_layers_features_are_not_classes(path, last):
    model = resrun.load(saved(file := network([last], last.output[0]), path))
    with pytest.raises(resrun.ModelError, match="backbone"):
        model.classify(PICTURES)
    (y,) = reference(file, x=model.preprocess(PICTURES)).values()
    assert_close(probabilities(resrun.load(path, scores="logits")), softmax(y))


@pytest.mark.parametrize(("ending", "output"), [([], "features"), (chain("Sigmoid", "Log"), "y"), (chain("Tanh"), "y")])
def test_a_new_head_gives_plain_logits(path, tmp_path, ending, output):
    saved(network(ending, output, body=RESIDUAL, side=16), path)
    data, tuned = write_images(tmp_path / "stripes", 4, seed=0), tmp_path / "tuned.safetensors"
    model = resrun.train(data, model=path, output=tuned, epochs=1).model
    assert len(model.classify(PICTURES)) == 3
    assert_close(model(x := model.preprocess(PICTURES)), resrun.load(tuned)(x))


def test_metadata_gives_the_names_and_the_task(path):
    helper.set_model_props(
        file := network([], "z", classes=2),
        {"class_to_idx": '{"b": 1, "a": 0}', "problem_type": "multi_label_classification"},
    )
    model = resrun.load(saved(file, path))
    assert model.classes == ("a", "b")
    assert_close(probabilities(model), 1 / (1 + np.exp(-reference(file, x=model.preprocess(PICTURES))["z"])))


def test_a_thresholded_output_can_be_left_out(path):
    saved(network([SIGMOID, node("Greater", "p step", "present")], "present p"), path)
    with pytest.raises(resrun.ModelError, match="Greater") as refusal:
        resrun.load(path)
    assert len(resrun.load(re.search(r"as in (\S+)", str(refusal.value))[1]).classes) == 4


def test_a_sum_of_some_classes_is_one_probability(path):
    ending = [SOFTMAX, node("Gather", "p second", "b", axis=1), node("Gather", "p flat", "d", axis=1)]
    model = resrun.load(saved(file := network([*ending, node("Add", "b d", "y")]), path))
    assert_close(probabilities(model)[:, -1:], reference(file, x=model.preprocess(PICTURES))["y"])
