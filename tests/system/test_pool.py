import time
from itertools import count, islice

import pytest

from resrun.system.pool import ordered_map


def test_results_keep_their_order():
    assert list(ordered_map(lambda i: time.sleep(0.002 * (i % 3)) or i, range(20), 4, 8)) == list(range(20))


def test_an_endless_input_is_taken_only_a_little_ahead():
    source = count()
    assert list(islice(ordered_map(str, source, 2, ahead=4), 3)) == ["0", "1", "2"]
    assert next(source) <= 3 + 4


def test_an_error_arrives_in_its_place():
    results = ordered_map(lambda i: 1 // i, [1, 0, 1], 2, 4)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
