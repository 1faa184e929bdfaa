"""An arena with a plan bound to it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import groupby, pairwise
from types import EllipsisType, MappingProxyType

from resrun.engine.backend import NamedTensors
from resrun.engine.plan import Buffer, Plan, Step, Storage, Tensor
from resrun.engine.program import Memory, Program, allocate
from resrun.engine.trace import Trace
from resrun.kernels.library import Library

FEW_PLANES = 4


class Workspace:
    """The memory for one run of a plan. `kept` holds its constants and parameters, and `weights` the streamed ones.

    `stops` are step counts at which `run` reports its progress.
    """

    def __init__(
        self,
        plan: Plan,
        kept: Mapping[Buffer, Memory],
        weights: NamedTensors,
        libraries: Sequence[Library],
        stops: Sequence[int] = (),
    ) -> None:
        self.plan, self._kept, self._weights, self._libraries = plan, kept, weights, libraries
        self._arena = allocate(plan.arena_bytes)
        starts = (plan.activation_bytes + thread * plan.scratch_bytes for thread in range(plan.threads))
        self._scratch = [self._arena[start : start + plan.scratch_bytes] for start in starts]
        # A step with streamed weights is bound only while it runs, since they have no address before then.
        self._stages: list[list[Program | Step]] = []
        for first, end in pairwise([0, *stops, len(plan.steps)]):
            self._stages.append([])
            for streams, group in groupby(plan.steps[first:end], lambda step: step.bytes_in(Storage.STREAMED) > 0):
                steps = list(group)
                self._stages[-1] += steps if streams else [self._bind(steps, self._memory)]

    @classmethod
    def on_arrays(
        cls, plan: Plan, parameters: NamedTensors, libraries: Sequence[Library], stops: Sequence[int] = ()
    ) -> "Workspace":
        """A workspace for a plan without set-up steps, which uses the `parameters` arrays in place."""
        kept = {b: parameters[b.name] if b.storage is Storage.PARAMETER else b.at(allocate(b.size)) for b in plan.kept}
        return cls(plan, kept, {}, libraries, stops)

    def view(self, tensor: Tensor) -> Memory:
        return tensor.indexed(self._memory(tensor.buffer))

    def fill(self, tensor: Tensor, values: Memory, rows: slice | EllipsisType = ...) -> None:
        """Copy `values`, or only its images `rows`, into an input tensor."""
        view, values = self.view(tensor)[rows], values[rows]
        if tensor.channels_last and values.flags.c_contiguous and view.shape[1] <= FEW_PLANES:
            for channel in range(view.shape[1]):  # five times as fast as NumPy's loop, which goes pixel by pixel
                view[:, channel] = values[:, channel]
        else:
            view[...] = values

    def run(
        self,
        helpers: Executor,
        trace: Trace | None = None,
        in_place: NamedTensors = MappingProxyType({}),
        reached: Callable[[int], None] | None = None,
    ) -> None:
        """Run the plan. `in_place` holds its streamed inputs, and `reached` is called with each stop's number."""

        def memory(buffer: Buffer) -> Memory:
            is_input = buffer.storage is Storage.STREAMED and buffer.name in in_place
            return in_place[buffer.name] if is_input else self._memory(buffer)

        for stops, stretches in enumerate(self._stages):
            if reached:
                reached(stops)
            for stretch in stretches:
                (self._bind([stretch], memory) if isinstance(stretch, Step) else stretch).run(helpers, trace)

    def _bind(self, steps: Sequence[Step], memory: Callable[[Buffer], Memory]) -> Program:
        return Program(steps, memory, self._scratch, self._libraries)

    def _memory(self, buffer: Buffer) -> Memory:
        if buffer.storage is Storage.ARENA:
            return buffer.at(self._arena, self.plan.offsets[buffer])
        return self._weights[buffer.name] if buffer.storage is Storage.STREAMED else self._kept[buffer]
