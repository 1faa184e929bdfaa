import ctypes
import platform
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from resrun.engine.lowering import Target, lower
from resrun.engine.plan import Buffer, Step, Storage
from resrun.engine.program import MAX_OVERLAPPED, Program, allocate, prerequisites
from resrun.graph.ops import Affine, Dense
from resrun.kernels.isa import current_isa
from resrun.kernels.library import load_library
from resrun.kernels.pointer import Pointer
from resrun.kernels.tickets import KERNEL, TASKS
from tests.graphs import run_guarded, single


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 needs denormals flushed")
def test_denormals_are_flushed_in_kernels_and_not_for_the_caller():
    tiny = np.full((1, 1), 1e-40, np.float32)
    x = np.full((1, 1), 1e30, np.float32)
    assert run_guarded(single(Dense(), weight=(1, 1)), {"x": x}, {"weight": tiny}, current_isa())["y"] == 0
    assert (tiny * x).item() == pytest.approx(1e-10, rel=1e-3, abs=0)


def test_a_helper_that_never_joined_holds_no_memory():
    plan = lower(single(Affine(activation="relu")), {"x": (64, 4096)}, Target(current_isa(), threads=2))
    x, busy = np.zeros(64 * 4096, np.float32), threading.Event()
    with ThreadPoolExecutor(1) as helpers:
        helpers.submit(busy.wait)
        libraries = [load_library("inference", current_isa())]
        Program(plan.steps, {plan.inputs["x"].buffer: x}.get, [allocate(64)] * 2, libraries).run(helpers)
        held = weakref.ref(x)
        del x
        freed = held() is None
        busy.set()
    assert freed


@pytest.mark.parametrize(("threads", "tasks"), [(2, 2), (2, 9), (3, 50), (4, 7)])
def test_threads_start_at_both_ends_and_take_each_task_once(threads, tasks):
    plan = lower(single(Affine(activation="relu")), {"x": (64, 4096)}, Target(current_isa(), threads=threads))
    x, scratch = np.zeros(64 * 4096, np.float32), [allocate(64) for _ in range(threads)]
    taken, all_joined = {area.ctypes.data: [] for area in scratch}, threading.Barrier(threads, timeout=60)

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    def kernel(arguments, task, area):
        taken[area].append(task)
        if len(taken[area]) == 1:
            all_joined.wait()

    program = Program(plan.steps, {plan.inputs["x"].buffer: x}.get, scratch, [load_library("inference", current_isa())])
    program._table[0, [KERNEL, TASKS]] = ctypes.cast(kernel, ctypes.c_void_p).value, tasks
    with ThreadPoolExecutor(threads) as helpers:
        program.run(helpers)
    lists = list(taken.values())
    front, back = (sorted(task for own in lists[end::2] for task in own) for end in (0, 1))
    assert front[0] == 0
    assert back[-1] == tasks - 1
    assert front + back == list(range(tasks))


def test_a_step_waits_only_for_those_whose_memory_it_shares():
    a, b, c, reused = (Buffer(name, 16, Storage.ARENA) for name in ("a", "b", "c", "reused"))
    addresses = {a: 0, b: 64, c: 128, reused: 60}

    def step(read, written):
        return Step("layer", (Pointer(read), Pointer(written)), 1, written=frozenset([written]))

    steps = [step(a, b), step(a, c), step(b, b), step(c, c), step(c, reused)]
    assert list(prerequisites(steps, addresses)) == [0, 0, 1, 2, 4]
    readers = [Step("layer", (Pointer(a),), 1)] * (MAX_OVERLAPPED + 3)
    assert list(prerequisites(readers, addresses))[-4:] == [0, 0, 1, 2]
