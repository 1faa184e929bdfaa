import pytest

from resrun.models.results import Coverage
from resrun.models.tasks.confidence import Confidence


def test_the_error_and_the_coverage_by_hand():
    confidence = Confidence()
    confidence.add([1.0, 0.95, 0.55], [True, False, True])
    confidence.add(0.56, False)
    assert confidence.ece == pytest.approx((abs(1.95 - 1) + abs(1.11 - 1)) / 4)
    rows = {row.threshold: row for row in confidence.coverage}
    assert (rows[0.5], rows[0.99]) == (Coverage(0.5, 1, 0.5), Coverage(0.99, 0.25, 1))
