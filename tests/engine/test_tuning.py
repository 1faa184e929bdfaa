import json

import pytest

from resrun.engine import tuning
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.graph.ops import Affine, Conv, Window
from resrun.kernels.isa import current_isa, strip_widths
from resrun.kernels.library import COMPILER_BYTES
from tests.graphs import seeded, single


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_file", lambda _: tmp_path / "choices.json")
    return tmp_path / "choices.json"


def test_the_faster_strip_skips_up_to_where_it_meets_the_dense_kernel():
    seconds = {(0, 0.3): 10, (8, 0.3): 9, (8, 0.7): 15, (4, 0.3): 6, (4, 0.7): 14}
    assert tuning.choose(seconds | {(4, 0.3): 8.9})["strip_vectors"] == 8
    assert tuning.agreed(tuning.choose(seconds), tuning.choose(seconds) | {"strip_vectors": 8}) == {}
    assert tuning.choose(seconds) == {"strip_vectors": 4, "max_density": pytest.approx(0.5)}
    assert tuning.choose(seconds | {(0, 0.3): 99})["max_density"] == tuning.LIMITS[1]
    assert tuning.choose(seconds | {(4, 0.7): 5}) == {}


def test_trials_that_disagree_leave_the_derived_values(file, monkeypatch):
    limits = iter([0.3, 0.8])
    monkeypatch.setattr(tuning, "choose", lambda _: {"strip_vectors": 8, "max_density": next(limits)})
    monkeypatch.setattr(tuning, "_layer", lambda *_: lambda: sum(range(1000)))
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.UNMEASURED)
    tuning.tune(current_isa())
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.NOISY)


def test_the_density_at_which_the_times_cross_is_saved_and_used(file, monkeypatch):
    fastest = strip_widths(current_isa())[-1]

    def seconds(width, density):
        return 1.0 if width == 0 else (0.2 + 2 * density) * (1 if width == fastest else 2)

    monkeypatch.setattr(tuning, "_layer", lambda _, *variant: variant)
    monkeypatch.setattr(tuning, "timeit", lambda variant, number: seconds(*variant) / 1000)
    tuning.tune(current_isa())
    isa, source = tuning.tuned(current_isa())
    assert (isa.strip_vectors, isa.max_density, source) == (fastest, 0.4, tuning.MEASURED)


def test_only_the_timed_sparse_layer_is_faster_on_more_zeros():
    isa = current_isa()
    variants = [(width, density) for width in (0, isa.strip_vectors) for density in (0.02, 0.98)]
    times = tuning._typical_times({variant: tuning._layer(isa, *variant) for variant in variants}, 2)
    dense, sparse = (times[width, 0.98] / times[width, 0.02] for width in (0, isa.strip_vectors))
    assert dense < 2 < sparse


@pytest.mark.parametrize("text", ["{", "[1]", json.dumps({"strip_vectors": 99, "max_density": 0.5})])
def test_a_damaged_file_is_measured_again(file, text, monkeypatch):
    trials, choose = [], tuning.choose
    monkeypatch.setattr(tuning, "choose", lambda times: trials.append(times) or choose(times))
    monkeypatch.setattr(tuning, "MAX_SECONDS", 0.2)
    file.write_text(text)
    assert tuning.tuned(current_isa()) == (current_isa(), tuning.UNMEASURED)
    for _ in range(2):  # the second backend finds the first one's file
        CpuBackend(single(Affine()), {}, 1, Budget(10**10, chosen=True), current_isa()).prepare()
        assert [min(times.values()) > 0 for times in trials] == [True, True]
        assert json.loads(file.read_text()) == tuning.agreed(*map(choose, trials))


def test_a_budget_too_small_for_the_models_compiler_does_not_tune(file, monkeypatch):
    """Tuning may compile, and a refusal would stop a run whose own kernels are cached."""
    graph = single(Conv(Window.square(3, 1, 1), 32), weight=(32, 1, 3, 3))
    monkeypatch.setattr(Budget, "libraries", lambda *_, **__: [])
    monkeypatch.setattr(tuning, "tune", lambda _: pytest.fail("it tuned"))
    budget = Budget(int(1.2 * COMPILER_BYTES), chosen=True)
    assert budget.room > COMPILER_BYTES
    CpuBackend(graph, seeded(graph.parameters), 1, budget, current_isa()).prepare()
