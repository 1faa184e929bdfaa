import numpy as np
import pytest

from resrun.training.recipe import Recipe


@pytest.mark.parametrize("updates", [1, 2, 7, 200])
def test_the_rate_rises_to_its_peak_then_falls_and_is_never_zero(updates):
    recipe = Recipe.from_choices({"model": "m", "lr": 0.5}, 100)
    rates = np.array([recipe.sgd(update, updates).lr for update in range(updates)])
    peak = rates.argmax()
    assert (rates[peak], rates.min() > 0, peak <= updates // 5) == (0.5, True, True)
    assert (np.diff(rates[: peak + 1]) > 0).all()
    assert (np.diff(rates[peak:]) < 0).all()
