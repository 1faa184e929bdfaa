"""Checkpoints as people save them. tests/pytorch/test_saved_forms.py holds the results to PyTorch's."""

import json
import pickle
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import resrun
from resrun.errors import ModelError
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from resrun.models.tasks.single_label import SINGLE_LABEL
from tests.commands import call
from tests.models.formats.torch.writer import Tensor, zip_format
from tests.models.tiny import BASIC, TIMM_CONFIG, assert_same_weights, seeded_state, write_folder
from tests.training.stripes import CLASSES as STRIPES

STATE = seeded_state(BASIC)
BODY = {name: tensor for name, tensor in STATE.items() if not name.startswith("fc.")}
FEATURES = 8
NAMES = "cat", "dog", "eel"
X = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)


def under(prefix, state=BODY):
    return {prefix + name: tensor for name, tensor in state.items()}


def numbered(prefix):
    numbers = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5}
    return {prefix + re.sub(r"^\w+", lambda top: str(numbers[top[0]]), name): each for name, each in BODY.items()}


def as_in_transformers(name):
    for ours, theirs in (
        (r"^(conv|bn)1", r"embedder.embedder.\1"),
        (r"\.(conv|bn)(\d)", lambda found: f".layer.{int(found[2]) - 1}.{found[1]}"),
        (r"downsample\.(\d)", lambda found: f"shortcut.{('conv', 'bn')[int(found[1])]}"),
        (r"^layer(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers"),
    ):
        name = re.sub(ours, theirs, name)
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def head(name):
    return {f"{name}.weight": STATE["fc.weight"], f"{name}.bias": STATE["fc.bias"]}


def ones(name, *shape):
    return {name: np.ones(shape, np.float32)}


def linear(name, outputs, inputs=FEATURES):
    return ones(f"{name}.weight", outputs, inputs) | ones(f"{name}.bias", outputs)


def saved(state, **beside):
    tensors = {name: Tensor.of(tensor) for name, tensor in state.items()}
    Path("m.pth").write_bytes(zip_format({"state_dict": tensors, **beside}))
    return "m.pth"


def advised(source):
    with pytest.raises(ModelError, match="#") as refusal:
        open_network(source)
    return source + re.search(r"#[\w.]+", str(refusal.value).split("add")[-1])[0]


RESNET_MODEL = {as_in_transformers(name): tensor for name, tensor in BODY.items()}
CLASSIFIERS = {
    "transformers": under("resnet.", RESNET_MODEL) | head("classifier.1"),
    **{
        name: BODY | head(name) for name in ("fc.1", "fc.0", "head.fc", "head", "classifier.1", "last_linear", "linear")
    },
    **{top: under(top) | head("head.fc") for top in ("backbone.", "encoder.", "model.", "backbone.body.")},
    **{top: under(top, STATE) for top in ("attention_pool.", "metric_loss.", "ema.", "teacher.cnn.")},
    "numbered": numbered("features.") | head("classifier"),
    "all numbered": numbered("0.") | head("2"),
    "unused fc": under("resnet.", BODY | linear("fc", 1000)) | head("out"),
    "loss and average": under("net.") | head("fc") | ones("criterion.weight", 3) | under("ema.", STATE),
    "shortcut": {name.replace("downsample", "shortcut"): tensor for name, tensor in STATE.items()},
}
BACKBONES = {
    "none": RESNET_MODEL,
    "two layers": BODY | linear("fc.0", 5) | linear("fc.2", 3, 5),
    "on top of fc": under("resnet.", BODY | linear("fc", 1000)) | linear("out", 3, 1000),
    "two heads": under("resnet.", STATE) | linear("out", 3),
    "projection": under("backbone.") | linear("projection_head", 4),
    "margin loss": STATE | ones("loss.W", 3, 7),
    "moco": under("encoder_q.", STATE) | under("encoder_k.", STATE) | ones("queue", 3, 9) | ones("queue_ptr", 1),
    "concatenated pools": numbered("0.") | linear("1.4", 3, 2 * FEATURES),
    "detector": under("backbone.body.") | ones("backbone.fpn.0.weight", 4, 8, 1, 1) | linear("roi_heads.fc6", 3),
}


@pytest.mark.parametrize("form", CLASSIFIERS)
def test_a_classifier_gets_torchvisions_names(form):
    model = resrun.load(saved(CLASSIFIERS[form]))
    assert open_network("m.pth").graph == BASIC.graph(3)
    assert_same_weights(model.state_dict(), STATE)
    other = resrun.load(seeded_state(BASIC, seed=1))
    other.load_state_dict("m.pth")
    assert_same_weights(other.state_dict(), STATE)


@pytest.mark.parametrize("form", BACKBONES)
def test_a_head_that_the_file_does_not_determine_leaves_a_backbone(form, caplog):
    caplog.set_level("INFO", "resrun")
    model = resrun.load(BACKBONES[form], multi_label=True)
    assert (model.classes, "left out" in caplog.text) == ((), form != "none")
    assert_same_weights(model.state_dict(), BODY)
    with pytest.raises(ModelError, match="with no head" if form == "none" else "ONNX"):
        model(X)


@pytest.mark.parametrize(
    "extra",
    [
        ones("pool.p", 1),
        ones("neck.p", 1),
        linear("se1.fc.0", 2),
        ones("ema.conv.weight", 8, 8, 1, 1),
        ones("normalize.mean", 1, 3, 1, 1),
        ones("input_proj.weight", 3, 4, 1, 1),
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_may_change_the_features_is_refused(extra):
    with pytest.raises(ModelError, match=f"{min(extra)}.*ONNX.*delete them"):
        open_network(STATE | extra)
    source = saved(under("module.", under("backbone.") | head("head") | extra))
    assert_same_weights(open_network(advised(source)).weights, BODY)


def test_advice_can_be_followed_twice():
    pair = {name: Tensor.of(tensor) for name, tensor in (under("module.left.") | under("module.right.")).items()}
    Path("m.pth").write_bytes(zip_format({"teacher": pair, "student": dict(pair)}))
    for source in advised(advised("m.pth")), "m.pth#teacher.left":
        assert_same_weights(open_network(source).weights, BODY)


def test_a_shortcut_that_hides_a_choice_is_refused():
    with pytest.raises(ModelError, match=r"shortcut has no weights.*ONNX"):
        open_network({name: tensor for name, tensor in STATE.items() if "downsample" not in name})
    with pytest.raises(ModelError, match="may have a stride"):
        open_network(STATE | ones("layer1.0.downsample.0.weight", 4, 4, 1, 1))


def test_a_backbone_embeds_and_travels(pictures, stripes):
    model = resrun.load(BACKBONES["two layers"], image_size=32)
    whole = resrun.load(STATE, image_size=32)
    model.save("b.safetensors")
    model.save("b.onnx")
    for each in model, pickle.loads(pickle.dumps(model)), resrun.load("b.safetensors"), resrun.load("b.onnx"):
        np.testing.assert_allclose(each.embed(pictures), whole.embed(pictures), atol=1e-6)
        for use in (
            lambda m: m.classify(pictures),
            lambda m: m.submit(pictures / "a.png").result(),
            lambda m: m.run({"x": X}),
            lambda m: resrun.evaluate(stripes, m),
            lambda m: resrun.train(stripes, model=m, keep_head=True),
            resrun.Trainer,
        ):
            with pytest.raises(ModelError, match="no classifier"):
                use(each)
    np.testing.assert_array_equal(model.features(X, "layer2"), whole.features(X, "layer2"))
    np.testing.assert_allclose(model.quantize(pictures).embed(pictures), whole.embed(pictures), atol=0.05)
    trained = resrun.train(stripes, model=model, epochs=1).model
    assert (trained.classes, trained.state_dict().keys()) == (("across", "blank", "down"), STATE.keys())


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ("classify DATA --output out.csv --report out.html", "no classifier"),
        ("evaluate DATA", "no classifier"),
        ("quantize DATA --output out.safetensors", "no classifier"),
        ("profile --train", "no classifier"),
        ("plan --train", "--classes"),
        ("plan --train --classes 3", ""),
        ("plan", ""),
        ("profile --rounds 1", ""),
        ("verify", ""),
        ("embed DATA --output out.npy", ""),
        ("export --output out.safetensors", ""),
        ("train DATA --epochs 0 --output out.safetensors --report out.html", ""),
    ],
)
def test_each_command_takes_a_backbone_or_says_why_not(words, refusal, stripes):
    words = [stripes if word == "DATA" else word for word in words.split()]
    ending = call(*words, "--model", saved(BODY), "--image-size", 32)
    assert (bool(ending.status), refusal in ending.err) == (bool(refusal), True), ending.err
    assert bool(list(Path().glob("out*"))) == ("--output" in words and not refusal)


@pytest.mark.parametrize("stem", [(1, 7, 7), (3, 3, 3)])
def test_other_stems_train_on_pictures(stem, stripes):
    source = saved(STATE | {"conv1.weight": np.random.default_rng(0).standard_normal((4, *stem), np.float32)})
    assert open_network(source).preprocessing.shape == ((1, 224, 224) if stem[0] == 1 else (3, 32, 32))
    for words in (
        ["train", stripes, "--model", source, "--image-size", 32, "--epochs", 1, "--output", "t.safetensors"],
        ["export", "--model", "t.safetensors", "--output", "t.onnx"],
        ["evaluate", stripes, "--model", "t.onnx", "--report", "t.html"],
    ):
        assert (ending := call(*words)).status == 0, ending.err


def test_four_channels_run_on_arrays_only(pictures, stripes):
    source = saved(STATE | ones("conv1.weight", 4, 4, 7, 7))
    assert resrun.load(source)(np.ones((1, 4, 32, 32))).shape == (1, 3)
    for words in ["verify"], ["profile", "--rounds", 1], ["plan"]:
        assert call(*words, "--model", source, "--image-size", 32).status == 0
    with pytest.raises(resrun.Error, match="takes 4 channels"):
        resrun.load(source).classify(pictures)
    for command in "train", "quantize", "evaluate":
        more = [] if command == "evaluate" else ["--output", "out.safetensors"]
        ending = call(
            command, stripes, "--model", saved(STATE | ones("conv1.weight", 4, 4, 7, 7), classes=STRIPES), *more
        )
        assert (bool(ending.status), "takes 4 channels" in ending.err) == (True, True), ending.err


@pytest.mark.parametrize(
    "beside",
    [
        {"class_to_idx": {"eel": 2, "cat": 0, "dog": 1}, "classes": ["x", "y", "z"]},
        {"idx_to_class": {2: "eel", 0: "cat", 1: "dog"}},
        {"classes": 3, "labels": list(NAMES)},
        {"meta": {"CLASSES": NAMES}},
        {"meta": {"dataset_meta": {"classes": NAMES}}},
        {"hyper_parameters": {"class_names": list(NAMES)}},
    ],
)
def test_class_names_in_a_checkpoint_are_used(beside):
    assert resrun.load(saved(STATE, **beside)).classes == NAMES
    assert resrun.load({"model": STATE, **beside}).classes == NAMES
    assert resrun.load("m.pth", class_names=list("abc")).classes == tuple("abc")


def test_names_that_do_not_fit_are_not_used(caplog):
    assert resrun.load(saved(STATE, labels=["a", "b", "a"])).classes == tuple("012")
    assert resrun.load(saved(STATE, classes=["a", "b"])).classes == tuple("012")
    assert "--class-names" in caplog.text
    assert resrun.load(saved(seeded_state(BASIC, 1000), classes=["a", "b"])).classes[:2] == ("0", "1")  # not ImageNet's


def test_class_names_in_safetensors_metadata_are_used():
    save_file(STATE, "m.safetensors", {"classes": json.dumps(NAMES)})
    assert resrun.load("m.safetensors").classes == NAMES


def test_one_logit_takes_two_names():
    network = open_network(saved(seeded_state(BASIC, 1), class_to_idx={"ill": 1, "well": 0}))
    assert (network.classes, network.task.name) == (("well", "ill"), "binary")


@pytest.mark.parametrize(("mean", "bgr"), [((123.675, 116.28, 103.53), False), ((103.53, 116.28, 123.675), True)])
def test_openmmlabs_statistics_are_used(mean, bgr):
    statistics = {"mean": np.reshape(mean, (3, 1, 1)), "std": np.full((3, 1, 1), 51.0)}
    seen = open_network(CLASSIFIERS["backbone."] | under("data_preprocessor.", statistics)).preprocessing
    assert (*seen.mean, *seen.std, seen.bgr) == pytest.approx((0.485, 0.456, 0.406, 0.2, 0.2, 0.2, bgr))


@pytest.mark.parametrize(
    ("labels", "problem", "classes"),
    [(NAMES, "multi_label_classification", NAMES), (["ill"], None, ("not ill", "ill"))],
)
def test_a_config_may_call_for_sigmoids(labels, problem, classes, tmp_path, pictures):
    config = {"model_type": "resnet", "id2label": dict(enumerate(labels)), "problem_type": problem}
    model = resrun.load(write_folder(tmp_path / "m", seeded_state(BASIC, len(labels)), config=config), image_size=32)
    (result,) = model.classify(pictures / "a.png")
    found = [each.probability for each in sorted(result.predictions, key=lambda each: each.index)]
    logits = model(model.preprocess(pictures / "a.png"))[0]
    assert (model.classes, found[-len(labels) :]) == (classes, pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5))


@pytest.mark.parametrize(
    "configs",
    [
        {"config": TIMM_CONFIG | {"model_args": {"in_chans": 1}, "pretrained_cfg": {"mean": [0.4, 0.5, 0.6]}}},
        {"config": TIMM_CONFIG | {"pretrained_cfg": {"input_size": [1, 32, 32], "mean": [0.5], "std": [0.2]}}},
        {"config": {"model_type": "resnet", "num_channels": 1}, "preprocessor_config": {"size": 32}},
    ],
)
def test_a_config_may_have_one_channel(configs, tmp_path):
    folder = write_folder(tmp_path / "m", STATE | ones("conv1.weight", 4, 1, 7, 7), **configs)
    assert open_network(folder).preprocessing.mean == pytest.approx((0.5,))


@pytest.mark.parametrize(
    "beside",
    [
        {"config": {"problem_type": "multi_label_classification"}},
        {"hyper_parameters": {"multi_label": True}},
        {"args": Namespace(task="multilabel")},
        {"meta": {"cfg": "model = dict(head=dict(type='MultiLabelLinearClsHead'))"}},
    ],
)
def test_a_saved_config_that_says_multi_label(beside):
    assert open_network(saved(STATE, **beside)).task.name == "multi-label"
    assert open_network(saved(STATE, config={"multi_label": False})).task.name == "single-label"


DOUBTFUL = {
    "pos_weight": lambda: saved(under("model.", STATE) | ones("criterion.pos_weight", 3)),
    "Sequential": lambda: saved(BODY | head("fc.0")),
    "regression": lambda: write_folder(Path("m"), STATE, config={"model_type": "resnet", "problem_type": "regression"}),
}


@pytest.mark.parametrize("sign", DOUBTFUL)
def test_outputs_of_unknown_activation_are_refused_until_an_option_says_it(sign, pictures):
    source, image = DOUBTFUL[sign](), pictures / "a.png"
    model = resrun.load(source, class_names=NAMES, image_size=32)
    for each in model, pickle.loads(pickle.dumps(model)), model.quantize(pictures):
        for use in lambda m: m.classify(image), lambda m: m.save("out.safetensors"), lambda m: m.save("out.onnx"):
            with pytest.raises(resrun.Error, match=f"{sign}.*--scores logits.*--multi-label"):
                use(each)
    assert "--scores logits" in call("classify", image, "--model", source).err
    odds = np.exp(model(model.preprocess(image))[0].astype(np.float64))
    for flags, options, expected in (
        (["--scores", "logits"], {"scores": "logits"}, odds / odds.sum()),
        (["--multi-label"], {"multi_label": True}, odds / (1 + odds)),
    ):
        best = resrun.load(source, image_size=32, **options).classify(image)[0].predictions[0]
        row = call("classify", image, "--model", source, "--image-size", 32, "--topk", 1, "--format", "jsonl", *flags)
        found = best.probability, json.loads(row.out)["predictions"][0]["probability"]
        assert found == pytest.approx([expected.max()] * 2, abs=1e-4)


def test_such_a_checkpoint_embeds_and_takes_a_new_head(pictures, stripes):
    source = DOUBTFUL["pos_weight"]()
    assert resrun.load(source).embed(pictures).shape == (5, FEATURES)
    assert len(resrun.train(stripes, model=source, image_size=32, epochs=1).model.classify(pictures)) == 5


def test_a_regression_of_one_value_is_no_binary_classifier(pictures):
    source = saved(seeded_state(BASIC, 1), config={"problem_type": "regression"})
    assert resrun.load(source)(X).shape == (2, 1)
    with pytest.raises(ModelError, match=r"regression.*--scores logits"):
        resrun.load(source).classify(pictures)
    assert len(resrun.load(source, scores="logits").classify(pictures)) == 5


def test_a_linear_layer_gives_no_probabilities(tiny_file):
    for source in STATE, tiny_file:
        with pytest.raises(ModelError, match="--scores logits"):
            resrun.load(source, scores="probabilities")
        assert len(resrun.load(source, scores="logits").classes) == 3


def test_a_single_class_is_refused_until_it_gets_a_sigmoid(pictures):
    single = replace(open_network(seeded_state(BASIC, 1)), classes=("ill",), task=SINGLE_LABEL)
    save_network(single, "m.safetensors")
    with pytest.raises(ModelError, match=r"single class.*--multi-label"):
        resrun.load("m.safetensors").classify(pictures)
    assert "--multi-label" in call("classify", pictures, "--model", "m.safetensors").err
    assert call("classify", pictures, "--model", "m.safetensors", "--multi-label").status == 0
    assert resrun.load("m.safetensors", multi_label=True).classes == ("not ill", "ill")


@pytest.mark.parametrize(
    "beside",
    [
        {"names": dict(enumerate(NAMES))},
        {"class2idx": {"eel": 2, "cat": 0, "dog": 1}},
        {"vocab": list(NAMES)},
        {"args": Namespace(classes=NAMES)},
    ],
)
def test_class_names_under_rarer_keys(beside):
    assert open_network(saved(STATE, **beside)).classes == NAMES


@pytest.mark.parametrize(
    "root",
    [
        {"encoder": BODY, "classifier": {"weight": STATE["fc.weight"], "bias": STATE["fc.bias"]}},
        {"model": under("module."), "head_state_dict": head("module.fc")},
        STATE | {"fc.weight": STATE["fc.weight"][:, :, None, None]},
    ],
)
def test_a_head_saved_apart_or_as_a_convolution(root):
    assert_same_weights(open_network(root).weights, STATE)
