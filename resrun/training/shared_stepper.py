"""Data-parallel SGD: steps on a batch that several ranks share.

A rank's backward pass only adds to its accumulated gradients, which are one flat array in order of completion. Each
bucket of that array is all-reduced while the pass goes on. Then every rank makes the same update.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from resrun.engine.backend import Array
from resrun.engine.plan import FLOAT_BYTES
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import LOSS, SETTINGS, Learning, training_step
from resrun.runtime.session import Session
from resrun.training.stepper import Batch, Sgd, Stepper

BUCKET_FLOATS = 1 << 20  # large enough to hide a network's latency, when cut into a piece for each of 64 ranks
LAST_BUCKET_FLOATS = 1 << 17  # no work is left to hide this one behind


class SharedStepper(Stepper):
    """Each rank steps on its own images, which may be none, with targets that are weighted for the whole batch."""

    transfer_bytes = 3 * FLOAT_BYTES * BUCKET_FLOATS  # MPI's own buffers
    saves_exactly = False  # gathering changes the order of the ranks' additions

    def __init__(
        self, session: Session, learning: Learning, reserved: int, micro_batch: int | None, shapes: int
    ) -> None:
        super().__init__(session, replace(learning, accumulates=True), reserved, micro_batch, shapes)
        self._ranks, network = session.runtime.ranks, session.network
        step = training_step(network.scoring_graph, (1, *network.preprocessing.shape), self._learning)
        self._updates, self._state_shapes = step.updates(), step.state
        names = [node.inputs["accumulated"] for node in self._updates.nodes]
        ends = list(accumulate((math.prod(step.state[name]) for name in names), initial=0))
        self._places = {name: slice(*place) for name, place in zip(names, pairwise(ends), strict=True)}
        self._borders = [0, *reversed(range(ends[-1] - LAST_BUCKET_FLOATS, 0, -BUCKET_FLOATS)), ends[-1]]
        self._bucket_names = [
            [name for name, at in self._places.items() if first <= at.start < end]
            for first, end in pairwise(self._borders)
        ]
        norms = (node for node in network.graph.nodes if node.name in learning.batch_statistics)
        self._running = [node.inputs[role] for node in norms for role in ("mean", "variance")]

    @cached_property
    def _accumulated(self) -> Array:
        return np.zeros(self._borders[-1], np.float32)

    @cached_property
    def _buckets(self) -> list[Array]:
        return [self._accumulated[first:end] for first, end in pairwise(self._borders)]

    def _weights_and_state(self, state: Mapping[str, Shape]) -> dict[str, Array]:
        if not self.state:
            self.state = {
                name: self._accumulated[at].reshape(self._state_shapes[name]) for name, at in self._places.items()
            }
        return super()._weights_and_state(state)

    def _step(
        self, batch: Batch, sgd: Sgd, apply: bool, completed: Callable[[int], None] | None = None
    ) -> tuple[float, Array]:
        tensors = self._weights_and_state(self._state_shapes)
        running = [tensors[name] for name in self._running]
        statistics = np.zeros(sum(map(len, running)))
        with self._ranks.all_reducing([*(self._buckets if apply else []), *([statistics] if running else [])]) as send:
            loss, logits = 0.0, np.zeros((0, len(self.session.network.classes)), np.float32)
            if len(batch.x):
                loss, logits = super()._step(batch, sgd, False, send if apply else None)
            if running:  # average the BatchNorm statistics that each rank has updated
                statistics[:] = len(batch.x) * np.concatenate(running, dtype=np.float64)
        # A rank that failed has sent its buckets all the same. This is where the others learn of it.
        loss, images = map(sum, zip(*self._ranks.gather((loss, len(batch.x))), strict=True))
        for vector in running:
            vector[:], statistics = statistics[: len(vector)] / images, statistics[len(vector) :]
        if apply:
            self._backend.update(self._updates, {SETTINGS: sgd.settings(True), LOSS: np.zeros(1, np.float32)}, tensors)
        return loss, logits

    def restore(self, state: Mapping[str, Array]) -> None:
        if state:
            self._weights_and_state(self._state_shapes)
        for name in state.keys() & self.state.keys():
            self.state[name][...] = state[name]

    def gather_accumulated_grads(self) -> None:
        with self._ranks.all_reducing(self._buckets):
            pass
        if not self._ranks.leads:
            self._accumulated.fill(0)
