import json

import pytest

from resrun.engine import tuning
from resrun.kernels.isa import current_isa, strip_widths


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_file", lambda _: tmp_path / "choices.json")
    return tmp_path / "choices.json"


def test_the_faster_strip_skips_up_to_where_it_meets_the_dense_kernel():
    seconds = {(0, 0.3): 10, (8, 0.3): 9, (8, 0.7): 15, (4, 0.3): 6, (4, 0.7): 14}
    assert tuning.choose(seconds | {(4, 0.3): 8.9})["strip_vectors"] == 8
    assert tuning.agreed(tuning.choose(seconds), tuning.choose(seconds) | {"strip_vectors": 8}) == {}
    assert tuning.choose(seconds) == {"strip_vectors": 4, "most_nonzero": pytest.approx(0.5)}
    assert tuning.choose(seconds | {(0, 0.3): 99})["most_nonzero"] == tuning.LIMITS[1]
    assert tuning.choose(seconds | {(4, 0.7): 5}) == {}


def test_trials_that_disagree_leave_the_derived_values(file, monkeypatch):
    limits = iter([0.3, 0.8])
    monkeypatch.setattr(tuning, "choose", lambda _: {"strip_vectors": 8, "most_nonzero": next(limits)})
    monkeypatch.setattr(tuning, "_layer", lambda *_: lambda: sum(range(1000)))
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.UNMEASURED)
    tuning.tune(current_isa())
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.NOISY)


def test_what_is_measured_is_kept_and_used(file, monkeypatch):
    monkeypatch.setattr(tuning, "agreed", lambda first, _: {"most_nonzero": 0.33, "strip_vectors": width})
    width = strip_widths(current_isa())[-1]
    tuning.tune(current_isa())
    isa, source = tuning.tuned(current_isa())
    assert (isa.strip_vectors, isa.most_nonzero, source) == (width, 0.33, tuning.MEASURED)


@pytest.mark.parametrize("text", ["{", "[1]", json.dumps({"strip_vectors": 99, "most_nonzero": 0.5})])
def test_a_damaged_file_is_measured_again(file, text):
    file.write_text(text)
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.UNMEASURED)
