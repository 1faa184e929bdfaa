import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pytest

import resrun
from resrun import nn
from resrun.engine.cpu import CpuBackend
from resrun.runtime.predictor import Predictor

IMAGES = list(np.random.default_rng(0).integers(0, 256, (200, 20, 30, 3), np.uint8))


@pytest.mark.parametrize("threads", [5, 16, 64])
def test_many_threads_give_the_same_bits(tiny_file, threads):
    one, many = (resrun.load(tiny_file, each) for each in (1, threads))
    for count in 1, 7, 200:
        assert many.classify(IMAGES[:count]) == one.classify(IMAGES[:count])
    x = np.random.default_rng(1).standard_normal((3, 3, 150, 130), np.float32)
    np.testing.assert_array_equal(many(x), one(x))


def test_each_caller_gets_its_own_result(tiny_file):
    model = resrun.load(tiny_file)
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda image: model.submit(image, topk=2).result(timeout=60), IMAGES))
    assert results == model.classify(IMAGES, topk=2)


def test_images_that_wait_share_batches_and_may_be_cancelled(tiny_file, monkeypatch):
    model, run, sizes, started, go = resrun.load(tiny_file, 2), CpuBackend.run, [], threading.Event(), threading.Event()

    def held_back(self, inputs, *rest):
        sizes.append(inputs["x"].shape[0])
        started.set()
        assert go.wait(60)
        return run(self, inputs, *rest)

    monkeypatch.setattr(CpuBackend, "run", held_back)
    first = model.submit(IMAGES[0])
    assert started.wait(60)
    futures = [model.submit(image) for image in IMAGES[:13]]
    assert futures.pop(4).cancel()
    go.set()
    assert not wait([first, *futures], timeout=60).not_done
    assert sizes == [1, 3, 3, 3, 3]


def test_a_bad_image_fails_only_its_own_future(tiny_file):
    model = resrun.load(tiny_file)
    before, bad, after = map(model.submit, (IMAGES[0], "missing.png", IMAGES[1]))
    assert (bad.exception(60).name, bad.exception().cause) == ("missing.png", "not found")
    assert [before.result(60), after.result(60)] == model.classify(IMAGES[:2])


def test_a_model_that_cannot_run_fails_every_future(tiny_file):
    model = resrun.load(tiny_file, memory="5MB")
    futures = [model.submit(image) for image in IMAGES[:30]]
    assert {type(future.exception(60)) for future in futures} == {resrun.BudgetError}


@pytest.mark.parametrize("method", ["classify", "embed"])
def test_errors_that_the_caller_keeps_hold_none_of_the_budget(tiny_file, method):
    model, errors = resrun.load(tiny_file), []
    ledger = model._session.backend._process.get().ledger
    total = ledger.total
    for _ in range(3):
        with pytest.raises(resrun.ImageError) as caught:
            getattr(model, method)(["missing.png", *IMAGES])
        errors.append(caught.value)
    assert ledger.total == total


def test_a_long_stream_of_callers_leaves_no_backlog(tiny_file, monkeypatch):
    model, started, go = resrun.load(tiny_file), threading.Event(), threading.Event()
    monkeypatch.setattr(CpuBackend, "prepare", lambda self: started.set() or go.wait(60))
    futures = [model.submit(IMAGES[0])]
    assert started.wait(60)
    futures += map(model.submit, IMAGES)
    turns = len(model._batcher._dispatcher._backlog.get().calls)
    go.set()
    assert (turns, wait(futures, timeout=60).not_done) == (1, set())


def test_futures_finish_before_python_exits(tiny_file, pictures):
    script = """
import os, resrun, sys
model = resrun.load(sys.argv[1])
for _ in range(30):
    model.submit(sys.argv[2], 2).add_done_callback(lambda done: os.write(1, b"%d " % len(done.result().predictions)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_file, pictures / "a.png"]).split() == [b"2"] * 30


@pytest.mark.parametrize("memory", [None, "70MB", "90MB", "110MB"])
def test_no_job_holds_more_waiting_images_than_training_plans_for(memory, monkeypatch):
    wide = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3 * 28 * 28, 500))
    monkeypatch.setattr("resrun.system.machine.resident_memory", lambda: 1)  # or earlier tests would move the room
    predictor = Predictor(resrun.create(wide, threads=2, memory=memory)._session)
    schedules = [predictor.schedule(count) for count in range(1, 140, 3)]
    most = max(each.workers * each.batch for each in schedules)
    assert most > 2 * 3
    assert most * predictor.workload(1).bytes_per_image <= predictor.most_waiting_bytes()


def test_a_callback_may_wait_for_another_image(tiny_file):
    model, second = resrun.load(tiny_file, threads=1), Future()
    model.submit(IMAGES[0]).add_done_callback(lambda _: second.set_result(model.submit(IMAGES[1]).result(60)))
    assert second.result(120) == model.classify([IMAGES[1]])[0]
