import logging

import pytest

from resrun.errors import ModelError
from resrun.models.formats.unwrap import MAX_STATE_DICTS, MAX_TENSORS, unwrap

STATE, OTHER = {"fc.weight": b"1", "fc.bias": b"2"}, {"fc.weight": b"3", "fc.bias": b"4"}


def found(root, part=""):
    return unwrap(root, lambda value: isinstance(value, bytes), "It", part)


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "root",
    [
        STATE | {"epoch": 3, "fc.total_ops": b""},
        {"anything": STATE, "best": b"", "optimizer": {"state": {0: {"exp_avg": b""}}}, "criterion": {"weight": b""}},
        {"best_loss": STATE},
        [STATE, {"state": {}}, 3],
        {"model": {"state_dict": STATE}, "classifier": OTHER},
        {"ema": {"module": OTHER}, "state_dict_ema": OTHER, "student": STATE},
        {"net": OTHER, "model_state_dict": STATE},
        {"model": None, "ema": STATE},
        under("module._orig_mod.model."),
        {"fc.module.weight": b"1", "fc.module.bias": b"2"},
        under("module.") | {"n_averaged": b""},
        {"state_dict": under("model.") | under("model_ema.module.", OTHER) | {"loss_fn.weight": b""}},
    ],
)
def test_the_state_dict_is_found(root):
    assert found(root) == STATE


@pytest.mark.parametrize(
    "state", [under("features."), under("model.") | under("head."), STATE | under("module."), {"w": b""}, {"net": b""}]
)
def test_names_that_mean_something_stay(state):
    assert found(state) == state


def test_a_choice_is_logged_and_can_be_made(caplog):
    caplog.set_level(logging.INFO, "resrun")
    root = {"model": STATE, "model_ema": under("module.", OTHER)}
    assert (found(root), found(root, "model_ema")) == (STATE, OTHER)
    assert caplog.text.count("Using model and not model_ema") == 1
    assert found({"state_dict": under("q.") | under("k.", OTHER)}, "k") == OTHER
    with pytest.raises(ModelError, match=r"no key or prefix 'ema'\. It has .*model_ema"):
        found(root, "ema")


def test_a_tie_is_refused():
    with pytest.raises(ModelError, match=r"under student, teacher\. Choose one by adding #teacher"):
        found({"teacher": STATE, "student": OTHER})


def test_limits():
    cycle, wide = {}, [STATE]
    cycle["model"] = cycle
    for _ in range(50):
        wide = [wide] * 100
    for root, message in [
        (cycle, "no state dict"),
        (wide, "no state dict"),
        ([dict(STATE) for _ in range(MAX_STATE_DICTS + 1)], "over 1,000 state dicts"),
        ({f"{n}.weight": b"" for n in range(MAX_TENSORS + 1)}, "over 20,000 tensors"),
    ]:
        with pytest.raises(ModelError, match=message):
            found(root)
