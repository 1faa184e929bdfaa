"""Models whose outputs have sigmoids, against float64 NumPy on their own logits."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import resrun
from resrun.graph.serialize import graph_to_json
from resrun.graph.tensor_ops import Unary
from resrun.models.formats.model_file import save_network
from tests.commands import call
from tests.models.tiny import GROUPED, seeded_state, tiny_network

IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 3, 3, 3), np.uint8))


def sigmoid(z):
    return 1 / (1 + np.exp(-z.astype(np.float64)))


def opened(classes, **options):
    return resrun.load(seeded_state(classes=classes), image_size=32, **options)


def probabilities(model):
    results = model.classify(IMAGES, topk=10)
    return np.array([[p.probability for p in sorted(r.predictions, key=lambda p: p.index)] for r in results])


def description_of(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["resrun"])


def rewritten(path, change):
    save_file(load_file(path), path, {"resrun": json.dumps(change(description_of(path)))})
    return path


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_one_logit_tells_two_classes_apart(backend, multi_label):
    model = opened(1, backend=backend, multi_label=multi_label)
    z = model(model.preprocess(IMAGES))
    assert (z.shape, model.classes, model(np.empty((0, 3, 8, 8))).shape) == ((4, 1), ("0", "1"), (0, 1))
    assert_allclose(probabilities(model), np.hstack([sigmoid(-z), sigmoid(z)]), rtol=1e-5)


@pytest.mark.parametrize(("names", "expected"), [(["ill"], ("not ill", "ill")), (["cat", "dog"], ("cat", "dog"))])
def test_one_logit_takes_one_name_or_two(names, expected):
    assert opened(1, class_names=names).classes == expected


def test_each_of_several_labels_has_its_own_sigmoid():
    model = opened(4, multi_label=True)
    assert_allclose(probabilities(model), sigmoid(model(model.preprocess(IMAGES))), rtol=1e-5)


@pytest.mark.parametrize("options", [{"classes": 1}, {"classes": 4, "multi_label": True}, {"classes": 3, "bgr": True}])
def test_files_and_pickles_keep_the_task_and_the_channel_order(options):
    model = opened(**options)
    model.save("m.safetensors")
    model.save("m.onnx")
    assert description_of("m.safetensors")["version"] == 3
    for again in resrun.load("m.safetensors"), resrun.load("m.onnx"), pickle.loads(pickle.dumps(model)):
        assert again.classes == model.classes
        assert_allclose(probabilities(again), probabilities(model), rtol=1e-4)


def test_a_plain_classifier_is_written_as_the_current_version_and_states_its_task(tiny_file):
    description = description_of(tiny_file)
    assert (description["version"], description["task"], description["bgr"]) == (3, "single-label", False)


def test_an_unknown_task_is_refused():
    opened(1).save("m.safetensors")
    with pytest.raises(resrun.ModelError, match=r"its task is 'boxes'.*Upgrade"):
        resrun.load(rewritten("m.safetensors", lambda old: old | {"task": "boxes"}))


def test_version_1_of_a_lone_logit_or_of_sigmoids_gets_no_softmax():
    def as_version_1(**changes):
        return lambda old: (
            {k: v for k, v in old.items() if k not in ("task", "bgr", "checksums")} | {"version": 1} | changes
        )

    (binary := opened(1)).save("one.safetensors")
    again = resrun.load(rewritten("one.safetensors", as_version_1(classes=["0"])))
    assert_allclose(probabilities(again), probabilities(binary))
    (multi_label := opened(4, multi_label=True)).save("four.safetensors")
    graph = graph_to_json(GROUPED.graph(4).followed_by("end", Unary("sigmoid"), "end"))
    again = resrun.load(rewritten("four.safetensors", as_version_1(graph=graph)))
    assert_allclose(probabilities(again), probabilities(multi_label))
    assert_allclose(*again.run({"x": again.preprocess(IMAGES)}).values(), probabilities(multi_label), rtol=1e-5)


def test_a_model_of_one_named_class_is_refused_and_its_advice_works():
    save_network(
        replace(tiny_network(), graph=GROUPED.graph(1), weights=seeded_state(classes=1), classes=("ill",)),
        "m.safetensors",
    )
    with pytest.raises(resrun.ModelError, match=r"single class.*--multi-label"):
        probabilities(resrun.load("m.safetensors"))
    model = resrun.load("m.safetensors", multi_label=True)
    assert_allclose(probabilities(model)[:, 1:], sigmoid(model(model.preprocess(IMAGES))), rtol=1e-5)


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_one_logit_trains_on_binary_cross_entropy(backend):
    model, labels = opened(1, backend=backend), np.array([0, 1, 1, 1])
    x, bias = model.preprocess(IMAGES), model.state_dict()["fc.bias"]
    p = sigmoid(model(x))[:, 0]
    loss = resrun.Trainer(model, lr=0.5, freeze_bn=True).step(x, labels)
    assert loss == pytest.approx(-np.log(np.where(labels, p, 1 - p)).mean(), rel=1e-5)
    assert_allclose(model.state_dict()["fc.bias"], bias - 0.5 * (p - labels).mean(), rtol=1e-4)


def test_in_a_step_an_index_stands_for_a_row_with_one_label():
    models = opened(4, multi_label=True), opened(4, multi_label=True)
    x, labels = models[0].preprocess(IMAGES), ([0, 1, 2, 3], np.eye(4))
    first, second = (resrun.Trainer(model).step(x, each) for model, each in zip(models, labels, strict=True))
    assert first == second
    with pytest.raises(resrun.UsageError, match="from 0 to 1"):
        resrun.Trainer(models[0]).step(x, 2 * np.eye(4))


@pytest.mark.parametrize("classes", [1, 3])
def test_the_commands_score_report_and_retrain_them(classes, pictures):
    save_file(seeded_state(classes=classes), "m.safetensors")
    (pictures / "list.txt").write_text("a.png,0\nb.jpg,1\nc.png,1\n")
    given = pictures / "list.txt", "--model=m.safetensors", "--image-size=64"
    ending = call("evaluate", *given, "--multi-label", "--format=json", "--report=page.html")
    model = resrun.load("m.safetensors", image_size=64)
    p = sigmoid(model(model.preprocess([pictures / name for name in ("a.png", "b.jpg", "c.png")])))
    truth = np.eye(3)[[0, 1, 1]] if classes > 1 else np.array([[0], [1], [1]])
    assert json.loads(ending.out)["loss"] == pytest.approx(-np.log(np.where(truth, p, 1 - p)).mean(), rel=1e-4)
    for head in [], ["--keep-head"]:
        assert call("train", *given, "--epochs=1", "--output=new.safetensors", "--overwrite", *head).status == 0
        assert_allclose(probabilities(resrun.load("new.safetensors")).sum(1), 1, rtol=1e-5)


def test_bgr_gives_the_answers_of_the_same_network_in_rgb(pictures):
    state = seeded_state()
    save_file(state | {"conv1.weight": state["conv1.weight"][:, ::-1].copy()}, "bgr.safetensors")
    save_file(state, "rgb.safetensors")
    job = "classify", pictures, "--format=jsonl", "--mean=0.1,0.5,0.9", "--std=0.2,0.3,0.4", "--fit=pad", "--model"
    rgb, bgr, wrong = (
        [json.loads(line)["predictions"][0]["probability"] for line in call(*job, *more).out.splitlines()]
        for more in (["rgb.safetensors"], ["bgr.safetensors", "--bgr"], ["bgr.safetensors"])
    )
    assert len(rgb) == 5
    assert bgr == pytest.approx(rgb, rel=1e-5)
    assert wrong != pytest.approx(rgb, rel=1e-5)
