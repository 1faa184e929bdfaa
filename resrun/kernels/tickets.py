"""The layout of the tables that `runner.run` reads."""

# Each step is a row. AFTER steps must finish before it starts. CONDITION is the address of a flag, or 0.
KERNEL, ARGUMENTS, TASKS, AFTER, CONDITION = range(5)
STEP_WORDS = 5

# The threads of one run share a row of counters for each step, with FINISHED on a cache line of its own.
TAKEN, TAKEN_AT_ENDS, FINISHED = 0, 1, 8  # TAKEN_AT_ENDS is two counters: from the front, and from the back
COUNTER_WORDS = 16

# They share these too: whether to stop, and the system's functions that give up the core and that sleep.
STOPPED, YIELD_CORE, SLEEP, SLEEP_UNIT = range(4)

# Each thread's `place`: its current step, the steps it knows are finished, and 1 if it claims from the back.
STEP, DONE, BACKWARDS = range(3)
