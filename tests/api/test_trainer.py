import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import resrun
from resrun.engine.workspace import Workspace
from tests.graphs import assert_close, seeded
from tests.models.tiny import assert_same_weights

X, LABELS = seeded({"x": (6, 3, 24, 21)})["x"], np.array([0, 1, 2, 3, 1, 0])


def trained(model, steps=3, **settings):
    trainer = resrun.Trainer(model, 0.02, 0.9, 1e-2, **settings)
    return [trainer.step(X, LABELS) for _ in range(steps)], model.state_dict()


@pytest.mark.parametrize("settings", [{}, {"nesterov": True, "label_smoothing": 0.2}, {"freeze_bn": True}])
def test_both_backends_take_the_same_steps(start_file, settings):
    losses, weights = trained(resrun.load(start_file), **settings)
    expected_losses, expected = trained(resrun.load(start_file, backend="Interpreter"), **settings)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert losses[-1] < losses[0]
    for name in expected:
        assert_close(weights[name], expected[name], 1e-4, name)
    assert weights["bn1.num_batches_tracked"] == (0 if "freeze_bn" in settings else 3)


def test_the_model_answers_with_its_new_weights_and_training_goes_on(start_file):
    model = resrun.load(start_file)
    trainer = resrun.Trainer(model, 0.02, 0.9, 1e-2)
    for _ in range(3):
        before = model(X)
        trainer.step(X, LABELS)
        np.testing.assert_array_equal(model(X), resrun.load(model.state_dict())(X))
        assert not np.array_equal(model(X), before)
    assert_same_weights(model.state_dict(), trained(resrun.load(start_file))[1])


@pytest.mark.parametrize(
    ("stage", "moving"), [("stem", ("layer", "fc")), ("layer1", ("layer2", "fc")), ("layer2", "fc")]
)
def test_freezing(start_file, stage, moving):
    before, (_, after) = resrun.load(start_file).state_dict(), trained(resrun.load(start_file), freeze=stage)
    assert {n for n in before if not np.array_equal(before[n], after[n])} == {n for n in before if n.startswith(moving)}


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_a_split_batch_gives_the_same_step_when_batch_norm_is_frozen(start_file, micro_batch):
    model = resrun.load(start_file)
    trainer = resrun.Trainer(model, 0.02, 0.9, 1e-2, freeze_bn=True)
    trainer._stepper.micro_batch = micro_batch
    losses = [trainer.step(X, LABELS) for _ in range(3)]
    expected_losses, expected = trained(resrun.load(start_file), freeze_bn=True)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for name, tensor in model.state_dict().items():
        assert_close(tensor, expected[name], 1e-5, name)


def test_a_batch_of_one_and_changing_shapes(start_file):
    fast, reference = (resrun.Trainer(resrun.load(start_file, backend=name)) for name in ("CPU", "Interpreter"))
    for count, size in (6, 9), (1, 20), (6, 9):
        batch = X[:count, :, :size, :size], LABELS[:count]
        assert fast.step(*batch) == pytest.approx(reference.step(*batch), rel=1e-4)
    weights = fast.model.state_dict()
    for name, expected in reference.model.state_dict().items():
        assert_close(weights[name], expected, 1e-4, name)


def test_one_value_for_each_channel_leaves_the_running_statistics(start_file):
    before, model = resrun.load(start_file).state_dict(), resrun.load(start_file)
    loss = resrun.Trainer(model).step(X[:1, :, :1, :1], LABELS[:1])
    # Each BatchNorm then gives its bias, which is zero here, so only the classifier's bias reaches the loss.
    assert loss == pytest.approx(np.logaddexp.reduce(before["fc.bias"]) - before["fc.bias"][0], rel=1e-3)
    after = model.state_dict()
    assert all(np.array_equal(after[name], before[name]) for name in before if "running" in name)
    assert all(np.isfinite(tensor).all() for tensor in after.values())


@pytest.mark.parametrize("threads", [5, 16, 64])
def test_many_threads_take_the_same_steps(start_file, threads):
    (losses, weights), (expected_losses, expected) = (trained(resrun.load(start_file, each)) for each in (threads, 1))
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for name in expected:
        assert_close(weights[name], expected[name], 1e-4, name)


@pytest.mark.parametrize("backend", ["CPU", "Interpreter"])
def test_a_loss_that_is_not_finite_raises_and_changes_nothing(start_file, backend):
    model = resrun.load(start_file, backend=backend)
    with pytest.raises(resrun.TrainingError, match="learning rate"):
        resrun.Trainer(model).step(np.sign(X) * np.float32(3e38), LABELS)
    assert_same_weights(model.state_dict(), resrun.load(start_file).state_dict())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_images_that_are_not_finite_are_blamed_and_not_the_rate(start_file, value):
    model, x = resrun.load(start_file), X.astype(np.float64)
    x[3, 1, 2, 2] = value
    with pytest.raises(resrun.TrainingError, match="the images hold NaN or infinity"):
        resrun.Trainer(model).step(x, LABELS)
    assert_same_weights(model.state_dict(), resrun.load(start_file).state_dict())


def test_ctrl_c_waits_for_the_step(start_file, monkeypatch):
    expected, model, run = trained(resrun.load(start_file), 1)[1], resrun.load(start_file), Workspace.run
    monkeypatch.setattr(Workspace, "run", lambda *given: signal.raise_signal(signal.SIGINT) or run(*given))
    with pytest.raises(KeyboardInterrupt):
        trained(model, 1)
    assert_same_weights(model.state_dict(), expected)


@pytest.mark.parametrize("labels", [LABELS[:5], LABELS + 1, LABELS - 1, LABELS.astype(float), np.eye(4)[LABELS]])
def test_wrong_labels(start_file, labels):
    with pytest.raises(resrun.UsageError, match="label"):
        resrun.Trainer(resrun.load(start_file)).step(X, labels)


@pytest.mark.parametrize("settings", [{"lr": -1}, {"lr": float("nan")}, {"momentum": 2}, {"freeze": "layer4"}])
def test_wrong_settings(start_file, settings):
    with pytest.raises(resrun.UsageError, match=r"lr|momentum|layer4"):
        resrun.Trainer(resrun.load(start_file), **settings)


def test_calls_during_a_step_leave_no_stale_weights(start_file):
    model = resrun.load(start_file)
    trainer = resrun.Trainer(model)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            calls = [pool.submit(model, X) for _ in range(4)]
            trainer.step(X, LABELS)
            assert all(call.result().shape == (6, 4) for call in calls)
            trainer.step(X, LABELS)
            np.testing.assert_array_equal(model(X), resrun.load(model.state_dict())(X))


def test_a_stream_never_mixes_old_and_new_weights(start_file):
    model = resrun.load(start_file)
    results = model.classify_stream([np.zeros((4, 4, 3), np.uint8)] * 50)
    next(results)
    resrun.Trainer(model).step(X, LABELS)
    with pytest.raises(resrun.UsageError, match="training step"):
        next(results)


def test_a_variance_that_overflows_is_divergence_and_changes_nothing(start_file):
    trainer = resrun.Trainer(model := resrun.load(start_file), 0.02, 0.9, 1e-2)
    trainer.step(X, LABELS)
    with pytest.raises(resrun.TrainingError, match="no longer finite"):
        trainer.step(np.where(X > 3, np.float32(1e25), X), LABELS)
    model.save("saved.safetensors")
    trainer.step(X, LABELS)  # the momentum too is as it was
    assert_same_weights(model.state_dict(), trained(resrun.load(start_file), 2)[1])
