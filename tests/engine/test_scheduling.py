"""The choice of schedule, on plans alone: nothing is compiled or run."""

from dataclasses import replace

import pytest

from resrun.engine import scheduling
from resrun.engine.backend import Schedule, Workload
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.errors import BudgetError
from resrun.graph.graph import Builder
from resrun.graph.ops import Dense
from resrun.graph.tensor_ops import FLATTEN
from resrun.kernels.isa import INSTRUCTION_SETS
from resrun.models.families.table import MODELS
from resrun.system.cores import Cores

GRAPH = MODELS["resnet18"].spec.graph(10)
IMAGES = Workload((3, 224, 224), "fc", 1000)


def backend(threads, limit=10**11):
    return CpuBackend(GRAPH, {}, threads, Budget(limit, chosen=True), INSTRUCTION_SETS["avx2"])


@pytest.mark.parametrize(
    ("threads", "limits", "expected"),
    [
        (2, {}, Schedule(2, 1, 3)),
        (64, {}, Schedule(64, 1, 3)),
        (16, {"count": 1}, Schedule(1, 16, 1)),
        (16, {"count": 4}, Schedule(4, 4, 1)),
        (16, {"count": 9}, Schedule(3, 5, 3)),
        (16, {"count": 32}, Schedule(16, 1, 2)),
        (16, {"most_workers": 2}, Schedule(2, 8, 3)),
        (16, {"batch": 500}, Schedule(2, 8, 500)),
        (16, {"batch": 8, "count": 5}, Schedule(1, 16, 5)),
    ],
)
def test_with_room_each_thread_takes_its_own_images_if_there_are_enough(threads, limits, expected):
    assert backend(threads).schedule(replace(IMAGES, **limits)) == expected


@pytest.mark.parametrize(("count", "batch"), [(2, 1), (7, 3), (16, 4), (1000, 3)])
def test_an_array_gets_even_batches_and_a_place_for_a_helper(monkeypatch, count, batch):
    monkeypatch.setattr("resrun.engine.cpu.host_cores", Cores)
    planner = backend(2)
    assert (schedule := planner.schedule(replace(IMAGES, count=count, in_memory=True))) == Schedule(2, 2, batch)
    assert planner.lane(schedule) is planner._helpers is not planner.lane(Schedule(1, 2))


def test_a_few_images_that_are_the_only_ones_keep_no_weights():
    few = replace(IMAGES, count=7, only=True)
    planner = backend(2)
    schedule = planner.schedule(few)
    assert (schedule.workers, schedule.threads, schedule.batch, schedule.winograd) == (1, 2, 7, True)
    assert planner.plan(few, schedule).kept_bytes < 10**6
    assert len(planner.memory_plan(few, schedule).partitions) == 1
    for other in {"count": 8}, {"batch": 2}, {"only": False}:
        assert not planner.schedule(replace(few, **other)).streamed
    assert not backend(2, 70 * 10**6).schedule(few).once


def test_a_shrinking_budget_gives_up_the_batch_then_workers_then_winograd_then_resident_weights():
    chosen = []
    for megabytes in 400, 200, 130, 110, 90, 70, 55:
        planner = backend(8, megabytes * 10**6)
        chosen.append(schedule := planner.schedule(IMAGES))
        assert scheduling.needed_bytes(IMAGES, schedule, planner.plan(IMAGES, schedule)) <= planner._budget.room
        assert schedule.workers * schedule.threads == 8
    steps = [(each.workers > 1, each.workers, each.winograd, -len(each.streamed)) for each in chosen]
    assert steps == sorted(steps, reverse=True)
    assert chosen[:2] == [Schedule(8, 1, 3), Schedule(8, 1, 1)]
    assert Schedule(1, 8, 1, winograd=False) in chosen
    assert "fc.weight" in chosen[-1].streamed
    assert "conv1.weight" not in chosen[-1].streamed


def test_the_limit_that_a_refusal_names_is_nearly_the_least_that_works(monkeypatch):
    monkeypatch.setattr("resrun.engine.budget.is_compiled", lambda *_: True)
    with pytest.raises(BudgetError, match="running this model needs at least") as refusal:
        backend(4, 10**6).schedule(IMAGES)
    least = int(str(refusal.value).split("least ")[1].partition("MB")[0]) * 10**6
    assert backend(4, least).schedule(IMAGES).streamed
    with pytest.raises(BudgetError):
        backend(4, least - 5 * 10**6).schedule(IMAGES)


def test_the_callers_own_bytes_count():
    roomy = backend(8, 400 * 10**6)
    assert roomy.schedule(replace(IMAGES, bytes_per_image=10**7)) == Schedule(8, 1, 1)
    assert roomy.schedule(replace(IMAGES, spare_bytes=3 * 10**8)).workers < 8


def test_a_large_dense_layer_gets_a_large_batch():
    net = Builder()
    flat = net.add("flat", FLATTEN, x="x")
    dense = net.finish(net.add("fc", Dense(), x=flat, weight=net.parameter("weight", 1000, 3 * 32 * 32)))
    assert scheduling.best_batch(dense, (3, 32, 32)) == scheduling.LARGEST_BATCH
    assert scheduling.best_batch(GRAPH, IMAGES.image) == scheduling.BATCH
