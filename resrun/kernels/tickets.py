"""The layout of the tables that `runner.run` reads."""

# A step is a row of: the kernel's address, its arguments' address, its first ticket, and its end ticket.
STEP_WORDS = 4

# The threads of one run share these counters, each on a cache line of its own.
NEXT_TICKET, FINISHED = 0, 16
COUNTER_WORDS = 32
