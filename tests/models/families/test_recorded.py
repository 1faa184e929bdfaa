"""Every family against its own library's results, and through each thing that a model can do."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file

import resrun
from resrun.graph.head import Head
from resrun.graph.passes.backward import SETTINGS, TARGETS, training_step
from resrun.graph.passes.recompute import Keep, Partitioner, backward_of, peak_of
from resrun.kernels.isa import current_isa
from resrun.training.freezing import what_learns
from resrun.training.head import with_classes
from tests.graphs import assert_close, run_guarded
from tests.models.families.recorded import IMAGES, LABELS, cases, state_of, summary

CASES = cases()
ONE_OF_EACH = (
    "seresnext",
    "ecaresnet",
    "resnetblur",
    "res2net",
    "resnest_4s2x",
    "bit",
    "regnetv",
    "transformers_regnety",
)
DEPTHWISE = "convnext", "transformers_convnextv2", "tf_efficientnetv2", "mobilenetv3"


def loaded(name, **options):
    return resrun.load(state_of(CASES[name]), variant=CASES[name]["variant"], image_size=64, **options)


@pytest.mark.parametrize("name", CASES)
def test_logits_and_a_training_step(name):
    case, model = CASES[name], loaded(name)
    assert_close(model(IMAGES), np.array(case["logits"]), 1e-4)
    before = model.state_dict()
    assert resrun.Trainer(model, lr=1).step(IMAGES, LABELS) == pytest.approx(case["loss"], rel=1e-4)
    if name == "transformers_resnet":  # which takes torchvision's names
        return
    after = model.state_dict()
    assert {key for key in after if "num_batches" not in key} == case["tensors"].keys()
    for key, (shape, length, product) in case["tensors"].items():
        assert after[key].shape == tuple(shape)
        assert summary(after[key] - before[key]) == pytest.approx((length, product), abs=0.02 * length + 1e-5), key


@pytest.mark.parametrize("name", ONE_OF_EACH + DEPTHWISE)
def test_a_saved_model_and_an_export_give_the_same(name, tmp_path):
    model, wanted = loaded(name), np.array(CASES[name]["logits"])
    model.save(tmp_path / "m.safetensors")
    np.testing.assert_array_equal(resrun.load(tmp_path / "m.safetensors")(IMAGES), model(IMAGES))
    np.testing.assert_equal(load_file(tmp_path / "m.safetensors"), model.state_dict())
    model.save(tmp_path / "m.onnx")
    assert_close(resrun.load(tmp_path / "m.onnx")(IMAGES), wanted, 1e-4)
    evaluator = ReferenceEvaluator(str(tmp_path / "m.onnx"))
    assert_close(evaluator.run(None, {evaluator.input_names[0]: IMAGES[:1]})[0], wanted[:1], 1e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH + DEPTHWISE)
def test_the_reference_and_bfloat16_agree(name):
    wanted = np.array(CASES[name]["logits"])
    assert_close(loaded(name, backend="Interpreter")(IMAGES[:1]), wanted[:1], 1e-5)
    assert_close(loaded(name, precision="bfloat16")(IMAGES), wanted, 0.05)


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "regnetv"])  # int8 needs a ReLU
def test_int8_stays_near(name, tmp_path):
    small = loaded(name).quantize(IMAGES)
    noisy = name == "bit"  # its last groups have 8 values each, whose norm magnifies any rounding
    assert_close(small(IMAGES), np.array(CASES[name]["logits"]), 0.2 if noisy else 0.05)
    small.save(tmp_path / "small.safetensors")
    np.testing.assert_array_equal(resrun.load(tmp_path / "small.safetensors")(IMAGES), small(IMAGES))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_stages_and_the_map_behind_the_scores(name):
    model = loaded(name)
    assert [model.features(IMAGES, f"layer{stage}").shape[2] for stage in (1, 2, 3, 4)] == [16, 8, 4, 2]
    graph = model._session.network.graph
    assert Head(graph).pooled == (graph.nodes[-2].inputs["x"], (), graph.nodes[-1].inputs["weight"])


@pytest.mark.parametrize(
    "name",
    [
        *("legacy_seresnet18", "bit", "regnety", "torchvision_regnety", "transformers_regnetx"),
        *("convnext", "torchvision_convnext", "transformers_convnextv2", "mobilenetv4"),
        *("torchvision_efficientnet", "torchvision_mobilenetv2", "torchvision_mobilenetv3"),
    ],
)
def test_a_backbone_gets_its_own_librarys_classifier(name, tmp_path):
    state = state_of(CASES[name])
    *body, _, _ = state
    backbone = resrun.load({f"module.encoder.{key}": state[key] for key in body})
    backbone.save(tmp_path / "m.safetensors")
    assert not backbone.classes
    assert not resrun.load(tmp_path / "m.safetensors").classes
    graph = with_classes(backbone._session.network, ("a", "b", "c")).graph
    assert graph.parameters == {key: tensor.shape for key, tensor in state.items()}


@pytest.mark.parametrize("name", ["resnetblur", "bit", "regnetv", "convnext", "tf_efficientnet_lite"])
def test_weights_load_from_under_a_prefix(name):
    model = loaded(name)
    halved = {key: tensor / 2 for key, tensor in state_of(CASES[name]).items()}
    model.load_state_dict({f"encoder.{key}": tensor for key, tensor in halved.items()})
    assert all(np.array_equal(model.state_dict()[key], tensor) for key, tensor in halved.items())


@pytest.mark.parametrize("name", ["regnety", "resnest", "bit", "convnextv2", "mobilenetv3"])
def test_recomputing_gives_the_same_bits(name):
    network = loaded(name)._session.network
    step = training_step(network.graph, IMAGES.shape, what_learns(network, None, False))
    inputs = {"x": IMAGES, TARGETS: np.eye(3, dtype=np.float32)[LABELS], SETTINGS: np.float32([1, 0, 0, 0, 1])}
    weights = dict(network.weights) | {name: np.zeros(shape, np.float32) for name, shape in step.state.items()}
    partitioner, floats, least = Partitioner(step), np.inf, None
    while partitions := partitioner.cheapest(floats):
        least, floats = partitions, 0.9 * peak_of(partitions)
    assert any(partition.keep != Keep.ALL for partition in least)
    graphs = step.graph(), step.graph(backward_of(least))
    np.testing.assert_equal(*(run_guarded(graph, inputs, weights, current_isa(), training=True) for graph in graphs))
