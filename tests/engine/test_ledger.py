import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

from resrun.engine.ledger import Ledger


class Space:
    def __init__(self, size):
        self.plan = SimpleNamespace(arena_bytes=size)


def test_borrowers_never_hold_more_than_the_total():
    ledger, lock, holding, seen = Ledger(100, max_idle=2), threading.Lock(), [], []

    def work(size):
        with ledger.borrow(size):
            with lock:
                holding.append(size)
                seen.append(list(holding))
            threading.Event().wait(0.001)
            with lock:
                holding.remove(size)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, [30, 60, 45, 150, 10] * 10))
    assert len(seen) == 50
    assert all(sum(sizes) <= 100 or sizes == [150] for sizes in seen)


def test_a_borrower_waits_only_for_room_that_it_lacks():
    ledger = Ledger(100, max_idle=2)
    ledger.kept = 10

    def borrow(size):
        with ledger.borrow(size):
            return size

    with ThreadPoolExecutor(2) as pool:
        with ledger.borrow(60):
            too_large, fitting = pool.submit(borrow, 31), pool.submit(borrow, 30)
            assert fitting.result(timeout=60) == 30
            assert not wait([too_large], timeout=0.05).done
        assert too_large.result(timeout=60) == 31


def test_an_idle_workspace_is_reused_until_its_room_is_wanted():
    ledger, space = Ledger(100, max_idle=2), Space(60)
    with ledger.borrow(60, space.plan) as held:
        held.append(space)
    for other, expected in (40, [space]), (41, []):
        with ledger.borrow(other):
            pass
        with ledger.borrow(60, space.plan) as held:
            assert held == expected
