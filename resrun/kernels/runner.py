"""Runs a list of steps without returning to Python between them.

A thread goes through the steps in order. At each it waits for those that the step depends on, then takes tickets for
tasks until none is left. It holds no task while it waits, and waits only for tasks that have been taken, so any number
of threads may join late, sleep, or not come at all.

Threads take a step's tasks from its two ends. So each of two stays on its half of an image or batch from step to step,
and finds its inputs in its own caches.
"""

from resrun.kernels import tickets as t
from resrun.kernels.intrinsics.primitive import floats_at, jit
from resrun.kernels.intrinsics.threads import (
    FLUSH_DENORMALS,
    call_kernel,
    call_procedure,
    fetch_and_add,
    pause,
    read_counter,
    swap_float_mode,
)
from resrun.kernels.pointer import Floats, Ints

SPINS = 500  # some microseconds; a longer wait may be for a thread that needs this core
YIELDS = 300  # some hundreds of microseconds, where no other thread wants it
LEAST_SLEEP, MOST_SLEEP = 50, 2000  # microseconds


@jit
def _wait(finished: Ints, tasks: int, shared: Ints) -> None:
    turns, sleep = 0, LEAST_SLEEP
    while read_counter(finished) < tasks:
        turns += 1
        if turns < SPINS:
            pause()
        elif turns < SPINS + YIELDS:
            call_procedure(shared[t.YIELD_CORE], 0)
        else:
            call_procedure(shared[t.SLEEP], 1 + sleep // shared[t.SLEEP_UNIT])
            sleep = min(MOST_SLEEP, sleep + sleep // 8)  # so that it wakes at most an eighth of its wait too late


@jit
def _work(steps: Ints, end: int, counters: Ints, shared: Ints, place: Ints, scratch: Floats, most_tasks: int) -> int:
    at, done = place[t.STEP], place[t.DONE]
    while at < end:
        if most_tasks == 0 or read_counter(shared + t.STOPPED) != 0:
            break
        step, own = steps + at * t.STEP_WORDS, counters + at * t.COUNTER_WORDS
        tasks = step[t.TASKS]
        if read_counter(own + t.TAKEN) >= tasks:
            at += 1
        elif done < step[t.AFTER]:
            _wait(counters + (done * t.COUNTER_WORDS + t.FINISHED), steps[done * t.STEP_WORDS + t.TASKS], shared)
            done += 1
        else:
            if fetch_and_add(own + t.TAKEN, 1) >= tasks:
                continue
            turn, count = fetch_and_add(own + (t.TAKEN_AT_ENDS + place[t.BACKWARDS]), 1), 1
            task = tasks - 1 - turn if place[t.BACKWARDS] else turn
            if step[t.GATE] and floats_at(step[t.GATE])[0] == 0:  # its memory is its own only while a task is open
                count += max(0, tasks - fetch_and_add(own + t.TAKEN, tasks))
            else:
                call_kernel(step[t.KERNEL], step[t.ARGUMENTS], task, scratch)
            fetch_and_add(own + t.FINISHED, count)
            most_tasks -= 1
    place[t.STEP], place[t.DONE] = at, done
    return 0 if most_tasks else 1


def run(steps: Ints, end: int, counters: Ints, shared: Ints, place: Ints, scratch: Floats, most_tasks: int) -> int:
    """Take the tasks of the steps below `end`. Returns 1 if `most_tasks` ran out first, else 0."""
    callers_mode = swap_float_mode(FLUSH_DENORMALS)
    more = _work(steps, end, counters, shared, place, scratch, most_tasks)
    swap_float_mode(callers_mode)
    return more
