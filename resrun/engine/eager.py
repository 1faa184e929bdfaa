"""Running a small graph once, on arrays that stay where the caller has them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache

from resrun.engine.backend import Array
from resrun.engine.lowering import Target, lower
from resrun.engine.plan import Plan
from resrun.engine.tuning import tuned
from resrun.engine.workspace import Workspace
from resrun.errors import BudgetError
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.kernels.isa import current_isa
from resrun.kernels.library import load_library
from resrun.system import machine
from resrun.system.cores import host_cores
from resrun.system.pool import Lane

KEPT_PLANS = 256
UNCHECKED_BYTES = 1 << 28  # asking the system what is free would take longer than a small call


@dataclass(frozen=True)
class EagerCall:
    """`build` makes a fused graph whose parameters are the call's arrays. Equal keys must mean equal graphs."""

    key: object
    build: Callable[[Mapping[str, Shape]], Graph] = field(compare=False)


@cache
def _target() -> Target:
    return Target(tuned(current_isa())[0], machine.usable_threads(), training=True, cores=host_cores())


@cache
def _helpers() -> Lane:
    return Lane(_target().threads)


@lru_cache(KEPT_PLANS)
def _plan(call: EagerCall, shapes: tuple[tuple[str, Shape], ...]) -> Plan:
    return lower(call.build(dict(shapes)), {}, _target())


def run_once(call: EagerCall, arrays: Mapping[str, Array]) -> list[Array]:
    """Run the call's graph on `arrays`, which must be C-contiguous float32, and return its outputs."""
    plan = _plan(call, tuple((name, array.shape) for name, array in arrays.items()))
    needed = plan.arena_bytes + sum(tensor.buffer.nbytes for tensor in plan.outputs.values())
    if needed > UNCHECKED_BYTES and needed > (free := machine.usable_memory() - machine.resident_memory()):
        size, has = map(machine.format_bytes, (needed, free))
        raise BudgetError(f"this call needs {size} of memory, but this machine can spare {has}")
    workspace = Workspace.on_arrays(plan, arrays, [load_library(name, _target().isa) for name in plan.kernel_sets])
    workspace.run(_helpers())
    return [workspace.view(tensor).copy() for tensor in plan.outputs.values()]
