"""Runs a list of steps without returning to Python between them.

Every task of every step has a ticket, in order. A thread takes the next ticket, waits until all earlier
steps are finished, and runs the task. No thread waits for another to arrive, only for tasks that have been
taken, so any number of threads may join late or not at all.
"""

from resrun.kernels.intrinsics.primitive import floats_at
from resrun.kernels.intrinsics.threads import (
    FLUSH_DENORMALS,
    call_kernel,
    call_procedure,
    fetch_and_increment,
    pause,
    read_counter,
    swap_float_mode,
)
from resrun.kernels.pointer import Floats, Ints
from resrun.kernels.tickets import FINISHED, NEXT_TICKET, STEP_WORDS

SPINS = 500  # some microseconds; a longer wait may be for a thread that needs this core


def run(steps: Ints, counters: Ints, end: int, scratch: Floats, most_tasks: int, yield_core: int) -> int:
    """Take tickets below `end`. Returns 1 if `most_tasks` ran out first, else 0."""
    callers_mode = swap_float_mode(FLUSH_DENORMALS)
    step, more = steps, 1
    for _ in range(most_tasks):
        ticket = fetch_and_increment(counters + NEXT_TICKET)
        if ticket >= end:
            more = 0
            break
        while ticket >= step[3]:
            step = step + STEP_WORDS
        spins = 0
        while read_counter(counters + FINISHED) < step[2]:
            spins += 1
            if spins < SPINS:
                pause()
            else:
                call_procedure(yield_core)
        if not step[4] or floats_at(step[4])[0] != 0:
            call_kernel(step[0], step[1], ticket - step[2], scratch)
        fetch_and_increment(counters + FINISHED)
    swap_float_mode(callers_mode)
    return more
