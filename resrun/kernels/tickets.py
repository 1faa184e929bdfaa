"""The layout of the tables that `runner.run` reads."""

# A step is a row of: the kernel's address, its arguments' address, its first ticket, its end ticket, and the
# address of its gate or else 0.
STEP_WORDS = 5

# The threads of one run share these counters, each on a cache line of its own.
NEXT_TICKET, FINISHED = 0, 16
COUNTER_WORDS = 32
