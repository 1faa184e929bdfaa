"""Runs a list of steps without returning to Python between them.

Each thread goes through the steps in order. It waits for a step's prerequisites, then claims tasks from an atomic
counter until none is left. A thread holds no task while it waits, and waits only for tasks that have been claimed, so
any number of threads may join late, sleep, or never start.

Threads claim a step's tasks from opposite ends. With two threads, each therefore stays on the same half of the batch
from step to step, and finds its inputs in its own caches.
"""

from resrun.kernels import tickets as t
from resrun.kernels.intrinsics import threads
from resrun.kernels.intrinsics.primitive import floats_at, jit
from resrun.kernels.intrinsics.threads import FLUSH_DENORMALS
from resrun.kernels.pointer import Floats, Ints

SPINS = 500  # some microseconds; a longer wait may be for a thread that needs this core
YIELDS = 300  # some hundreds of microseconds, where no other thread wants it
MIN_SLEEP, MAX_SLEEP = 50, 2000  # microseconds


@jit
def _wait(finished: Ints, tasks: int, shared: Ints) -> None:
    """Wait until the counter `finished` reaches `tasks`: first spinning, then yielding the core, then sleeping."""
    turns, sleep = 0, MIN_SLEEP
    while threads.read_counter(finished) < tasks:
        turns += 1
        if turns < SPINS:
            threads.pause()
        elif turns < SPINS + YIELDS:
            threads.call_procedure(shared[t.YIELD_CORE], 0)
        else:
            threads.call_procedure(shared[t.SLEEP], 1 + sleep // shared[t.SLEEP_UNIT])
            sleep = min(MAX_SLEEP, sleep + sleep // 8)  # so that it wakes at most an eighth of its wait too late


@jit
def _work(steps: Ints, end: int, counters: Ints, shared: Ints, place: Ints, scratch: Floats, max_tasks: int) -> int:
    """The loop of `run`. `place` holds this thread's progress, so that a later call can resume from it."""
    at, done = place[t.STEP], place[t.DONE]
    while at < end:
        if max_tasks == 0 or threads.read_counter(shared + t.STOPPED) != 0:
            break
        step, own = steps + at * t.STEP_WORDS, counters + at * t.COUNTER_WORDS
        tasks = step[t.TASKS]
        if threads.read_counter(own + t.TAKEN) >= tasks:
            at += 1
        elif done < step[t.AFTER]:
            _wait(counters + (done * t.COUNTER_WORDS + t.FINISHED), steps[done * t.STEP_WORDS + t.TASKS], shared)
            done += 1
        else:
            if threads.fetch_and_add(own + t.TAKEN, 1) >= tasks:
                continue
            turn, count = threads.fetch_and_add(own + (t.TAKEN_AT_ENDS + place[t.BACKWARDS]), 1), 1
            task = tasks - 1 - turn if place[t.BACKWARDS] else turn
            # The flag is read only after claiming a task, since its memory is reused once the step is finished.
            if step[t.CONDITION] and floats_at(step[t.CONDITION])[0] == 0:
                count += max(0, tasks - threads.fetch_and_add(own + t.TAKEN, tasks))
            else:
                threads.call_kernel(step[t.KERNEL], step[t.ARGUMENTS], task, scratch)
            threads.fetch_and_add(own + t.FINISHED, count)
            max_tasks -= 1
    place[t.STEP], place[t.DONE] = at, done
    return 0 if max_tasks else 1


def run(steps: Ints, end: int, counters: Ints, shared: Ints, place: Ints, scratch: Floats, max_tasks: int) -> int:
    """Run tasks of the steps before `end`. Returns 1 if it stopped early, after `max_tasks` tasks, else 0."""
    callers_mode = threads.swap_float_mode(FLUSH_DENORMALS)
    more = _work(steps, end, counters, shared, place, scratch, max_tasks)
    threads.swap_float_mode(callers_mode)
    return more
