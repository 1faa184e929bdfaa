"""An arena with a plan bound to it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import groupby
from types import MappingProxyType

from resrun.engine.backend import Weights
from resrun.engine.plan import FLOAT_BYTES, Buffer, Home, Plan, Step, Tensor
from resrun.engine.program import Memory, Program, allocate
from resrun.engine.trace import Trace
from resrun.kernels.library import Library


class Workspace:
    """The memory of one run at a time. `kept` holds the plan's kept buffers, and `weights` its streamed ones."""

    def __init__(
        self, plan: Plan, kept: Mapping[Buffer, Memory], weights: Weights, libraries: Sequence[Library]
    ) -> None:
        self.plan, self._kept, self._weights, self._libraries = plan, kept, weights, libraries
        self._arena = allocate(plan.arena_bytes)
        starts = (plan.activation_bytes + thread * plan.scratch_bytes for thread in range(plan.threads))
        self._scratch = [self._slice(start, plan.scratch_bytes // FLOAT_BYTES) for start in starts]
        # A step that streams is bound only while it runs, since its weights have no address before.
        self._stretches: list[Program | Step] = []
        for streams, group in groupby(plan.steps, lambda step: step.bytes_in(Home.STREAMED) > 0):
            steps = list(group)
            self._stretches += steps if streams else [self._bind(steps, self._memory)]

    @classmethod
    def on_arrays(cls, plan: Plan, parameters: Weights, libraries: Sequence[Library]) -> "Workspace":
        """For a plan with no set-up, which reads its parameters where they lie. Its only constants are zeros."""
        kept = {
            b: parameters[b.name] if b.home is Home.PARAMETER else allocate(b.nbytes)[: b.floats] for b in plan.kept
        }
        return cls(plan, kept, {}, libraries)

    def view(self, tensor: Tensor) -> Memory:
        return tensor.indexed(self._memory(tensor.buffer))

    def run(self, helpers: Executor, trace: Trace | None = None, in_place: Weights = MappingProxyType({})) -> None:
        """`in_place` holds the inputs that the plan streams, as C-contiguous float32."""

        def memory(buffer: Buffer) -> Memory:
            is_input = buffer.home is Home.STREAMED and buffer.name in in_place
            return in_place[buffer.name] if is_input else self._memory(buffer)

        for stretch in self._stretches:
            (self._bind([stretch], memory) if isinstance(stretch, Step) else stretch).run(helpers, trace)

    def _bind(self, steps: Sequence[Step], memory: Callable[[Buffer], Memory]) -> Program:
        return Program(steps, memory, self._scratch, self._libraries)

    def _slice(self, offset: int, floats: int) -> Memory:
        return self._arena[offset // FLOAT_BYTES : offset // FLOAT_BYTES + floats]

    def _memory(self, buffer: Buffer) -> Memory:
        if buffer.home is Home.ARENA:
            return self._slice(self.plan.offsets[buffer], buffer.floats)
        return self._weights[buffer.name] if buffer.home is Home.STREAMED else self._kept[buffer]
