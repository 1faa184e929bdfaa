"""The layout of the tables that `runner.run` reads."""

# A step is a row. AFTER is the number of steps that must be finished before it starts, and GATE an address or 0.
KERNEL, ARGUMENTS, TASKS, AFTER, GATE = range(5)
STEP_WORDS = 5

# The threads of one run share a row of counters for each step, with FINISHED on a cache line of its own.
TAKEN, TAKEN_AT_ENDS, FINISHED = 0, 1, 8  # the second is a pair: from the first task on, and from the last
COUNTER_WORDS = 16

# They share these too: whether to stop, and the system's functions that give up the core and that sleep.
STOPPED, YIELD_CORE, SLEEP, SLEEP_UNIT = range(4)

# Each has its own place: the step that it is at, how many it has seen finished, and 1 if it starts at the last task.
STEP, DONE, BACKWARDS = range(3)
