"""What planning itself takes, as Python objects. Python seldom gives such memory back, so it is reserved for good.

It is predicted and not measured, so that it is the same under every limit, and a refusal can count it.
"""

from resrun.graph.graph import Graph
from resrun.graph.passes.expansion import expanded

INFERENCE_PLANS, STEP_PLANS = "inference plans", "step plans"  # the reservations' names
MOST_PLANS = 16  # inference plans that a backend caches, for callers whose shapes vary
JOB_PLANS = 4  # enough for a job over images of one size

# For each node of the forward graph: a little over the most that a network of scripts/tools/memory_sweep.py takes.
INFERENCE_PLAN_BYTES = 3_000
STEP_PLAN_BYTES = 12_000  # bound to its addresses
STEP_SEARCH_BYTES = 22_000  # the partitioner's choices, and two candidate plans


def inference_plans_bytes(graph: Graph, kept: int) -> int:
    """The memory of `kept` cached inference plans, and of one more that is being tried."""
    return _nodes(graph) * (kept + 1) * INFERENCE_PLAN_BYTES


def inference_plans_within(graph: Graph, size: int) -> int:
    """How many plans to cache in `size` bytes. It rounds, since a backend's graph has a few extra nodes."""
    return max(JOB_PLANS, min(MOST_PLANS, round(size / max(1, inference_plans_bytes(graph, 0))) - 1))


def step_plans_bytes(graph: Graph, kept: int) -> int:
    return _nodes(graph) * (STEP_SEARCH_BYTES + kept * STEP_PLAN_BYTES)


def _nodes(graph: Graph) -> int:
    """The graph's size in nodes. The small nodes that a GroupNorm expands into count as half each."""
    return (len(graph.nodes) + len(expanded(graph).nodes)) // 2
