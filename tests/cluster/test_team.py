"""Checks that need to be inside a job. pytest starts this file as three ranks, which run each `check_` in turn."""

import sys
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from resrun.cluster.joining import joined
from resrun.cluster.launch import launched
from resrun.engine import step_planning
from resrun.errors import Error, ImageError
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.system.checksums import checksums
from resrun.system.ranks import ALONE
from resrun.training import shared_stepper
from resrun.training.freezing import what_learns
from resrun.training.shared_stepper import SharedStepper
from resrun.training.stepper import Sgd, Stepper
from tests.cluster import mpiexec
from tests.commands import finish
from tests.graphs import assert_close
from tests.models.tiny import tiny_network

SGD = Sgd(0.01, 0.9, 0.01, True)
X = np.random.default_rng(0).standard_normal((8, 3, 32, 32), np.float32)
TARGETS = SINGLE_LABEL.targets(np.arange(8) % 3, 3, 0.1, 1 / 8)
KEYS = np.zeros(len(X), np.float32)  # for Dropout, which the network lacks


def test_three_ranks():
    line = sys.executable, "-m", "tests.cluster.test_team"
    ending = finish(mpiexec.launch(*[line] * 3, flags=["-wdir", Path(__file__).parents[2]]))
    assert (ending.status, ending.err, ending.out.split()) == (0, "", [check.__name__ for check in checks()])


def reading_ahead(ranks, ahead, pause=0):
    def work(order, items):
        items = iter(items)
        while held := list(islice(items, ahead)):
            time.sleep(pause)
            yield from ((order * item, ranks.rank) for item in held)

    return work


def check_results_keep_their_order_however_far_work_reads_ahead(ranks):
    for ahead, total in (1, 0), (1, 3), (5, 200), (300, 1000):
        work = reading_ahead(ranks, ahead)
        results = ranks.lead(lambda: list(ranks.map(work, 2, range(total), 1)), work)  # noqa: B023
        assert [value for value, _ in results] == list(range(0, 2 * total, 2))
    assert {rank for _, rank in results} == {0, 1, 2}


def check_a_slow_rank_or_reader_holds_back_an_endless_input(ranks):
    work, taken = reading_ahead(ranks, 4, 0.02 * (ranks.rank == 2)), []
    source = (taken.append(item) or item for item in count())

    def read():
        for done, _ in enumerate(islice(ranks.map(work, 1, source, 1), 600)):
            time.sleep(0.0002)
            assert len(taken) - done <= ranks.max_buffered_results(1)

    ranks.lead(read, work)


def check_one_ranks_error_is_raised_on_all_and_the_job_can_go_on(ranks):
    def fail(error, culprit):
        with ranks.together(), ranks.all_reducing([np.ones(5)]):
            if ranks.rank == culprit:
                raise error

    for culprit in range(3):
        with pytest.raises(ImageError, match=f"^a.png: lost{' .rank' * bool(ranks.rank or culprit)}"):
            fail(ImageError("a.png", "lost"), culprit)
    with pytest.raises(Error, match=r"out of memory.*rank 2"):
        fail(MemoryError(), 2)
    with pytest.raises(Error, match=r"(?s)rank 1 on .* failed.*KeyError"):
        fail(KeyError(), 1)
    assert ranks.gather(ranks.rank) == [0, 1, 2]


def check_waiting_takes_little_of_a_core(ranks):
    start = time.process_time()
    ranks.lead(lambda: time.sleep(0.5))
    with ranks.all_reducing([np.ones(5)]):
        time.sleep(0.5 * ranks.leads)
    assert time.process_time() - start < 0.5  # spinning would take all of the second


def check_align_mends_a_rank_that_has_drifted(ranks):
    tensors = {"same": np.ones(3), "other": np.full((2, 2), ranks.rank // 2, np.float32), "count": np.array(ranks.rank)}
    assert (ranks.align(tensors), tensors["other"].sum(), tensors["count"]) == (2, 0, 0)


def stepper(freeze_bn, ranks=ALONE, micro_batch=None):
    session = Session(network := tiny_network(), Runtime(1, None, "CPU", ranks=ranks))
    learning = replace(what_learns(network, None, freeze_bn), accumulates=True)
    return network.weights, (Stepper if ranks is ALONE else SharedStepper)(session, learning, 0, micro_batch, 1)


def step(ranks, shared, **settings):
    rows = list(ranks.share(len(X)))
    return shared.step(X[rows], TARGETS[rows], KEYS[rows], SGD, **settings)[0]


def assert_agree(ranks, weights, expected):
    assert ranks.unlike_the_leader(lambda: checksums(weights)) is None
    for name in expected:
        assert_close(weights[name], expected[name], 1e-5, name)


def check_ranks_may_split_and_recompute_differently(ranks):
    expected, alone = stepper(True)
    weights, shared = stepper(True, ranks, micro_batch=[2, 1, None][ranks.rank])
    if ranks.rank == 2:
        tightest = mock.patch.object(step_planning._Planner, "keeping_all", lambda self, _: self.recomputing(0))
        with tightest:
            assert shared.plan((2, 3, 32, 32)).extra_work
    for apply in False, True, True:
        assert step(ranks, shared, apply=apply) == pytest.approx(
            alone.step(X, TARGETS, KEYS, SGD, apply=apply)[0], rel=1e-5
        )
        shared.gather_accumulated_grads()
    assert_agree(ranks, weights, expected)


def check_batch_statistics_are_per_rank_and_running_ones_are_averaged(ranks):
    expected, alone = stepper(False)
    start, moved = {name: tensor.copy() for name, tensor in expected.items() if "running" in name}, []
    for rows in slice(0, 3), slice(3, 6), slice(6, 8):
        for name, tensor in start.items():
            expected[name][...] = tensor
        alone.step(X[rows], TARGETS[rows], KEYS[rows], SGD, apply=rows.stop == 8)
        moved.append({name: expected[name] * len(X[rows]) / 8 for name in start})
    expected |= {name: sum(each[name] for each in moved) for name in start}
    expected |= {name: np.array(8) for name in expected if "tracked" in name}
    weights, shared = stepper(False, ranks)
    step(ranks, shared)
    assert_agree(ranks, weights, expected)


def check_buckets_are_summed_while_the_backward_pass_runs(ranks):
    weights, shared = stepper(True, ranks)
    first = shared._buckets[0]

    class HoldingBack:
        """Lets the stem's gradient start only when the first bucket holds the other ranks' gradients too."""

        waited = False

        def span(self, name, *_, **__):
            if name.startswith("conv1:back") and not self.waited:
                deadline, self.waited = time.monotonic() + 60, True
                while not first.any():
                    assert time.monotonic() < deadline
                    time.sleep(0.001)
            return mock.MagicMock()

    trace = HoldingBack()
    shared.step(X, TARGETS * (ranks.rank > 0), KEYS, SGD, trace=trace)  # the leader's own gradients are zero
    assert (trace.waited, ranks.unlike_the_leader(lambda: checksums(weights))) == (True, None)


def checks():
    return [check for name, check in globals().items() if name.startswith("check_")]


if __name__ == "__main__":
    shared_stepper.BUCKET_FLOATS, shared_stepper.LAST_BUCKET_FLOATS = 300, 100
    with joined(launched()) as team:
        for each in checks():
            each(team)
            team.lead(lambda: print(each.__name__, flush=True))  # noqa: B023
