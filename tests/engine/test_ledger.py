import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from resrun.engine.ledger import Ledger


class Space:
    def __init__(self, size):
        self.plan = SimpleNamespace(arena_bytes=size)


def test_borrowers_never_hold_more_than_the_total():
    ledger, lock, holding, seen = Ledger(100, most_idle=2), threading.Lock(), [], []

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
    assert all(sum(sizes) <= 100 or sizes == [150] for sizes in seen)


def test_an_idle_workspace_is_reused_until_its_room_is_wanted():
    ledger, space = Ledger(100, most_idle=2), Space(60)
    with ledger.borrow(60, space.plan) as held:
        held.append(space)
    for other, expected in (40, [space]), (41, []):
        with ledger.borrow(other):
            pass
        with ledger.borrow(60, space.plan) as held:
            assert held == expected
