import logging
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import resrun
from resrun.engine.backend import Schedule
from resrun.engine.budget import Budget
from resrun.engine.lowering import Target
from resrun.engine.step_planning import plan_step
from resrun.graph.ops import BatchNorm
from resrun.graph.passes.backward import Learning
from resrun.kernels.isa import current_isa
from resrun.models.families.table import MODELS
from resrun.runtime import settings
from tests.commands import call
from tests.models.tiny import BASIC, DEEP, GROUPED, assert_same_weights
from tests.quantization.lively import X, error_beside_spread, lively_state

LABELS = np.arange(len(X)) % 3


@pytest.mark.parametrize("spec", [BASIC, GROUPED, DEEP])
def test_logits_are_close_and_the_same_in_any_batch(spec):
    model = resrun.load(lively_state(spec), precision="bfloat16")
    y = model(X)
    assert 1e-4 < error_beside_spread(y, resrun.load(lively_state(spec), backend="Interpreter")(X)) < 0.05
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X[5:6]), y[5:6])
    assert_same_weights(model.state_dict(), lively_state(spec))


def test_an_int8_model_takes_it_too(tmp_path):
    small = resrun.load(lively_state(GROUPED)).quantize(X, keep_float=["layer2"])
    small.save("small.safetensors")
    assert error_beside_spread(resrun.load("small.safetensors", precision="bfloat16")(X), small(X)) < 0.05


def test_asking_for_a_stage_changes_no_result():
    session = resrun.load(lively_state(GROUPED), precision="bfloat16")._session
    graph = session.network.graph
    stage = next(node.output for node in graph.nodes if node.name == "maxpool")
    logits, _ = session.backend.run({graph.inputs[0]: X}, [*graph.outputs, stage], Schedule())
    np.testing.assert_array_equal(logits, session(X))


@pytest.mark.parametrize("freeze_bn", [False, True])
@pytest.mark.parametrize("spec", [BASIC, GROUPED, DEEP])
def test_a_step_moves_the_weights_as_float32_does(spec, freeze_bn):
    """Rounding flips ReLUs, so the yardstick is what it does to an exact step, when only weights and images have it."""

    def moves(x, state, **how):
        model = resrun.load(state, **how)
        resrun.Trainer(model, lr=0.01, momentum=0, weight_decay=0, freeze_bn=freeze_bn).step(x, LABELS)
        learnt = (name for name in state if name.endswith((".weight", ".bias")))
        return np.concatenate([(model.state_dict()[name] - state[name]).ravel() for name in learnt])

    def rounded(x):
        return x.astype(bfloat16).astype(np.float32) if x.ndim == 4 else x

    state = lively_state(spec)
    exact = moves(X, state, backend="Interpreter")
    disturbed = moves(rounded(X), {name: rounded(each) for name, each in state.items()}, backend="Interpreter")
    assert 0.5 < np.linalg.norm(moves(X, state, precision="bfloat16") - exact) / np.linalg.norm(disturbed - exact) < 3


def planned(name, bfloat16):
    graph = MODELS[name].spec.graph(10)
    norms = frozenset(node.name for node in graph.nodes if isinstance(node.op, BatchNorm))
    learning = Learning(dict.fromkeys((each for each in graph.parameters if "running" not in each), 1.0), norms)
    target = Target(current_isa(), 2, training=True, bfloat16=bfloat16)
    return plan_step(graph, (32, 3, 224, 224), learning, target, Budget(10**11, chosen=True))


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnext50_32x4d"])
def test_activations_take_at_most_60_percent(name):
    assert planned(name, True).plan.activation_bytes <= 0.6 * planned(name, False).plan.activation_bytes


def test_bad_requests_are_refused(tiny_file):
    with pytest.raises(resrun.UsageError, match="auto, float32 or bfloat16"):
        resrun.load(tiny_file, precision="float16")
    with pytest.raises(resrun.UsageError, match="use the CPU backend"):
        resrun.load(tiny_file, precision="bfloat16", backend="Interpreter")


@pytest.mark.parametrize(
    ("precision", "gains", "told"),
    [
        (None, True, ""),
        ("float32", True, ""),
        ("bfloat16", True, ""),
        (None, False, ""),
        ("bfloat16", False, "only"),
    ],
)
def test_the_log_says_once_what_this_cpu_gains(tiny_file, monkeypatch, caplog, precision, gains, told):
    monkeypatch.setattr(settings, "gains_from_bfloat16", lambda _: gains)
    settings._log_if_bfloat16_is_no_faster.cache_clear()
    with caplog.at_level(logging.INFO, "resrun"):
        for _ in range(2):
            resrun.load(tiny_file, precision=precision)(X[:1])
    lines = [line for line in caplog.messages if "multiplies bfloat16" in line]
    assert [told in line for line in lines] == [True] * bool(told)


def test_the_commands_take_it(tiny_file, pictures):
    plain, mixed = (
        call("classify", pictures, "--model", tiny_file, "--format=jsonl", *flags).out
        for flags in ([], ["--precision=bfloat16"])
    )
    assert len(plain.splitlines()) == len(mixed.splitlines()) == 5
    assert plain != mixed
    assert call("verify", "--model=resnet18", "--fresh", "--image-size=96", "--precision=bfloat16").status == 0
