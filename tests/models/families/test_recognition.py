from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from resrun.errors import ModelError
from resrun.models.families.resnet import torchvision_names
from resrun.models.sources import open_network
from tests.models.families.recorded import cases, state_of
from tests.models.tiny import BASIC, DEEP, GROUPED, assert_same_weights, seeded_state


@pytest.mark.parametrize(
    "spec", [BASIC, GROUPED, DEEP, replace(BASIC, deep_stem=(2, 2, 8)), replace(BASIC, pooled_shortcuts=True)]
)
def test_the_graph_follows_from_the_tensors(spec):
    assert open_network(seeded_state(spec, 5)).graph == spec.graph(5)


def test_any_prefix_that_all_tensors_share_is_dropped():
    state = {f"encoder.cnn.{name}": tensor for name, tensor in seeded_state().items()}
    assert_same_weights(open_network(state).weights, seeded_state())
    with pytest.raises(ModelError, match=r"but also head\.weight.*#encoder\.cnn"):
        open_network(state | {"head.weight": np.zeros(4, np.float32)})


def test_shortcuts_of_both_kinds_are_refused():
    with pytest.raises(ModelError, match=r"layer2\.0\.downsample\.1\.weight has shape"):
        open_network(seeded_state() | {"layer2.0.downsample.2.weight": np.zeros(4, np.float32)})


def test_a_tensor_under_two_names_is_refused():
    with pytest.raises(ModelError, match="under two names"):
        open_network(seeded_state() | {"layer1.0.shortcut.1.bias": np.zeros(16, np.float32)})


def test_transformers_names_map_to_torchvisions():
    block = "resnet.encoder.stages.2.layers.10"
    expected = {
        "conv1.weight": "resnet.embedder.embedder.convolution.weight",
        "bn1.running_var": "resnet.embedder.embedder.normalization.running_var",
        "layer3.10.conv1.weight": f"{block}.layer.0.convolution.weight",
        "layer3.10.bn3.bias": f"{block}.layer.2.normalization.bias",
        "layer3.10.downsample.0.weight": f"{block}.shortcut.convolution.weight",
        "layer3.10.downsample.1.weight": f"{block}.shortcut.normalization.weight",
    }
    assert torchvision_names(expected.values()) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layer1.0.se.fc.0.weight", "squeeze-and-excitation of another form"),
        ("layer1.0.norm1.v", "EvoNorm"),
        ("conv1.3.weight", "no layer uses"),
        ("maxpool.1.filt", "blur pooling"),
        ("bit.encoder.stages.0.layers.0.norm1.weight", "BiT under transformers"),
        ("vit.embeddings.cls_token", "transformer"),
        ("layer1.0.gate.weight", "no layer uses"),
    ],
)
def test_a_foreign_layer_is_refused_by_name(name, message):
    with pytest.raises(ModelError, match=message) as caught:
        open_network(seeded_state() | {name: np.zeros(4, np.float32)})
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("dropped", "message"), [("running", "GroupNorm"), ("fc.weight", "no layer uses: fc.bias"), ("", "no tensors")]
)
def test_absent_parts_are_named(dropped, message):
    with pytest.raises(ModelError, match=message):
        open_network({name: tensor for name, tensor in seeded_state().items() if dropped not in name})


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("conv1.weight", (4, 3, 5, 5), "5x5 filters"),
        ("conv1.weight", (4,), "needs 4 sizes"),
        ("fc.weight", (0, 32), "needs 2 sizes"),
        ("layer1.0.conv2.weight", (4, 0, 3, 3), "needs 4 sizes"),
        ("layer1.0.conv2.weight", (4, 3, 3, 3), "where the network needs"),
    ],
)
def test_odd_shapes_are_refused(name, shape, message):
    with pytest.raises(ModelError, match=message):
        open_network(seeded_state() | {name: np.zeros(shape, np.float32)})


@pytest.mark.parametrize(
    ("name", "dropped", "added", "message"),
    [
        ("efficientnet", "blocks.6.", "", "its strides are unknown"),
        ("torchvision_mobilenetv2", "features.17.", "", "its strides are unknown"),
        ("efficientnet", "blocks.3.1.conv_dw", "", "no block of a known"),
        ("efficientnet", "", "blocks.4.0.routing_fn.weight", "conditional convolutions"),
        ("convnext", "stem.1.bias", "", "RMSNorm"),
        ("convnext", "", "stages.1.blocks.0.gamma_xca", "no layer uses"),
    ],
)
def test_an_unknown_architecture_is_sent_to_onnx(name, dropped, added, message):
    state = {key: tensor for key, tensor in state_of(cases()[name]).items() if not (dropped and dropped in key)}
    with pytest.raises(ModelError, match=rf"{message}.*torch\.onnx\.export"):
        open_network(state | ({added: np.zeros(4, np.float32)} if added else {}))


@pytest.mark.parametrize(("name", "lost"), [("convnext", "gamma"), ("convnextv2", "mlp.grn")])
def test_a_layer_that_one_block_lacks_is_missed(name, lost):
    state = {key: tensor for key, tensor in state_of(cases()[name]).items() if f"1.blocks.1.{lost}" not in key}
    with pytest.raises(ModelError, match=f"it lacks stages.1.blocks.1.{lost}"):
        open_network(state)


@pytest.mark.parametrize("name", ["torchvision_convnext", "torchvision_mobilenetv3", "torchvision_efficientnet"])
def test_a_users_own_head_is_not_taken_for_torchvisions(name):
    body = {key: tensor for key, tensor in state_of(cases()[name]).items() if key.startswith("features")}
    width = open_network(body).width
    hidden = {"classifier.0.weight": np.ones((7, width), np.float32)}
    assert len(open_network(body | hidden).classes) == 7
    assert not open_network(body | hidden | {"classifier.3.weight": np.ones((2, 7), np.float32)}).classes


@pytest.mark.parametrize(("hidden", "last"), [(256, 1), (256, 2), (256, 4), (192, 3)])
def test_a_head_that_only_resembles_mobilenetv3s_gets_no_hardswish(hidden, last):
    body = {key: tensor for key, tensor in state_of(cases()["torchvision_mobilenetv3"]).items() if "features" in key}
    head = {"classifier.0.weight": (hidden, 144), f"classifier.{last}.weight": (3, hidden)}
    network = open_network(body | {name: np.ones(shape, np.float32) for name, shape in head.items()})
    assert (network.classes, network.graph) == ((), open_network(body).graph)


@pytest.mark.parametrize("name", ["convnext", "efficientnet", "mobilenetv2", "mobilenetv3"])
def test_torchvisions_features_open_under_any_name(name, tmp_path):
    state = state_of(cases()[f"torchvision_{name}"])
    body = {key: tensor for key, tensor in state.items() if key.startswith("features")}
    graph = open_network(body).graph
    assert open_network({key.replace("features", "trunk"): tensor for key, tensor in body.items()}).graph == graph
    save_file(state | {"pool.p": np.ones(1, np.float32)}, path := tmp_path / "gem.safetensors")
    with pytest.raises(ModelError, match=r"pool\.p"):
        open_network(path)
    assert open_network(f"{path}#features").graph == graph
