import gc
import threading
import time
import weakref
from itertools import count, islice

import pytest

from resrun.system.pool import Lane, ordered_map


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


def test_a_lane_keeps_its_width_busy_and_no_more():
    lane, together, running, most = Lane(3), threading.Barrier(3, timeout=60), set(), []

    def work(number):
        running.add(number)
        together.wait()
        most.append(len(running))
        together.wait()
        running.remove(number)

    list(lane.map(work, range(30)))
    assert set(most) == {3}


def test_a_lane_of_one_keeps_the_order_and_skips_what_is_cancelled():
    lane, go, done = Lane(1), threading.Event(), []
    lane.submit(go.wait)
    calls = [lane.submit(done.append, number) for number in range(5)]
    assert calls[2].cancel()
    go.set()
    calls[-1].result(timeout=60)
    assert done == [0, 1, 3, 4]


def test_lanes_share_their_threads_and_may_wait_for_each_other():
    before = threading.active_count()
    for number in range(300):
        assert Lane(1).submit(lambda n: Lane(1).submit(abs, n).result(), -number).result() == number
    assert threading.active_count() < before + 20


def test_a_failed_call_frees_its_arguments_without_the_collector():
    held = weakref.ref(argument := threading.Event())
    gc.disable()
    try:
        lane = Lane(1)
        assert isinstance(lane.submit(len, argument).exception(), TypeError)
        lane.submit(int).result()
        del argument
        assert held() is None
    finally:
        gc.enable()
