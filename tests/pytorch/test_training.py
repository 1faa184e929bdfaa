import copy

import numpy as np
import pytest

import resrun
from resrun.engine.reference import compute
from resrun.engine.verify import relative_error
from resrun.graph.graph import Node
from resrun.graph.ops import MaxPool
from resrun.graph.training_ops import AvgPoolGrad, InputGrad, MaxPoolGrad, WeightGrad
from tests.graphs import assert_close, seeded
from tests.pytorch.layers import torch_conv, torch_pool
from tests.shapes import random_conv, random_pool

pytestmark = pytest.mark.pytorch


def reference(op, **values):
    return compute(Node("op", op, {role: role for role in values}, ("out",)), values)["out"]


@pytest.mark.parametrize("seed", range(30))
def test_reference_convolution_gradients(torch, seed):
    op, x, weight = random_conv(seed)
    values = seeded({"x": x, "weight": weight, "dy": op.shapes(x, weight)[0]})
    leaves = [torch.tensor(values[name], requires_grad=True) for name in ("x", "weight")]
    dx, dw = torch.autograd.grad(torch_conv(torch, op, *leaves), leaves, torch.from_numpy(values["dy"]))
    assert_close(reference(InputGrad(op, x), dy=values["dy"], weight=values["weight"]), dx.numpy())
    assert_close(reference(WeightGrad(op, weight), dy=values["dy"], x=values["x"]), dw.numpy())


@pytest.mark.parametrize("seed", range(30))
def test_reference_pooling_gradients_with_ties(torch, seed):
    op, shape = random_pool(seed)
    x, dy = seeded({"x": shape, "dy": op.shapes(shape)[0]}).values()
    leaf = torch.tensor(x.round(), requires_grad=True)
    y = torch_pool(torch, op, leaf)
    y.backward(torch.from_numpy(dy))
    if isinstance(op, MaxPool):
        assert_close(reference(MaxPoolGrad(op), dy=dy, x=x.round(), y=y.detach().numpy()), leaf.grad.numpy())
    else:
        assert_close(reference(AvgPoolGrad(op, shape), dy=dy), leaf.grad.numpy())


def torch_steps(torch, net, batches, *, freeze_bn=False, label_smoothing=0.0, **sgd):
    optimiser, losses = torch.optim.SGD(net.train(not freeze_bn).parameters(), **sgd), []
    for x, labels in batches:
        optimiser.zero_grad()
        logits = net(torch.from_numpy(x).to(net.fc.weight.dtype))
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels), label_smoothing=label_smoothing)
        )
        losses[-1].backward()
        optimiser.step()
    return [loss.item() for loss in losses], {name: value.double().numpy() for name, value in net.state_dict().items()}


@pytest.mark.parametrize("freeze_bn", [False, True])
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnext50_32x4d"])
def test_one_step_moves_every_tensor_as_pytorchs_does(torch, twin, name, freeze_bn):
    """A ReLU input that rounds to the other side of zero changes a whole gradient term, in PyTorch as here.

    So the truth is PyTorch in float64, and the yardstick is how far its own float32 is from that.
    """
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4, "freeze_bn": freeze_bn}
    net, model, batch = twin.load(name), resrun.load(twin.weights_file(name)), twin.photos(4)
    before = {name: tensor.astype(np.float64) for name, tensor in model.state_dict().items()}
    (loss,), exact = torch_steps(torch, copy.deepcopy(net).double(), [batch], **settings)
    theirs = torch_steps(torch, net, [batch], **settings)[1]
    assert resrun.Trainer(model, **settings).step(*batch) == pytest.approx(loss, rel=1e-4)

    def errors(after):
        moves = {name: (after[name] - before[name], exact[name] - before[name]) for name in before}
        return {
            name: np.linalg.norm(got - true) / max(np.linalg.norm(true), 1e-30) for name, (got, true) in moves.items()
        }

    ours, yardstick = errors(model.state_dict()), errors(theirs)
    print(f"worst {max(ours.values()):.1e} against {max(yardstick.values()):.1e}")
    assert max(ours.values()) <= max(1e-2, 2 * max(yardstick.values()))
    assert all(
        relative_error(model_tensor, exact[name]) < 1e-4
        for name, model_tensor in model.state_dict().items()
        if "running" in name or "tracked" in name
    )


@pytest.mark.parametrize("settings", [{}, {"nesterov": True, "weight_decay": 1e-2, "label_smoothing": 0.1}])
def test_ten_steps_follow_pytorchs_loss(torch, twin, settings):
    """At ten times this rate the curve is chaotic: PyTorch's float32 strays 6% from its own float64."""
    batches = [twin.photos(8, skip=8 * (step % 3)) for step in range(10)]
    expected, _ = torch_steps(torch, twin.load("resnet18"), batches, lr=3e-4, momentum=0.9, **settings)
    trainer = resrun.Trainer(resrun.load("resnet18"), lr=3e-4, momentum=0.9, **settings)
    assert [trainer.step(*batch) for batch in batches] == pytest.approx(expected, rel=1e-2)
    assert expected[-1] < expected[0]


def test_pytorch_agrees_with_a_trained_file(torch, twin, shared_data, tmp_path):
    from safetensors.torch import load_file

    rows = (shared_data / "flowers" / "train.txt").read_text().splitlines()[::12]
    (tmp_path / "list.txt").write_text("\n".join(rows))
    output = tmp_path / "flowers.safetensors"
    model = resrun.train(tmp_path / "list.txt", "resnet18", root=shared_data / "flowers", epochs=1, output=output).model
    assert model.classes == ("daisy", "dandelion", "roses", "sunflowers", "tulips")
    net = twin.Twin("resnet18", 5).eval()
    net.load_state_dict(load_file(output))
    for result in model.classify(sorted((shared_data / "flowers" / "images").glob("*/*.jpg"))[::40]):
        with torch.no_grad():
            expected = net(torch.from_numpy(twin.preprocess(result.path)[None])).softmax(1)[0].tolist()
        assert {p.index: p.probability for p in result.predictions} == pytest.approx(
            dict(enumerate(expected)), abs=1e-4
        )
