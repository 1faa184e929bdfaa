"""Placing buffers in one block of memory, so that those alive together never overlap."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from resrun.engine.plan import Buffer, Step, Storage

Lifetimes = Mapping[Buffer, tuple[int, int]]


def lifetimes(steps: Sequence[Step], inputs: Iterable[Buffer], outputs: Iterable[Buffer]) -> Lifetimes:
    """The indices of the first and the last step that need each arena buffer."""
    uses = [(buffer, 0) for buffer in inputs]
    uses += [(buffer, index) for index, step in enumerate(steps) for buffer in step.buffers]
    uses += [(buffer, len(steps)) for buffer in outputs]
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer, index in uses:
        if buffer.storage is Storage.ARENA:
            spans[buffer] = spans.get(buffer, (index,))[0], index
    return spans


def place(spans: Lifetimes) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's offset and the total size. Largest first, each takes the lowest gap free for its life."""
    order = sorted(spans, key=lambda buffer: -buffer.size)
    first, last = np.array([spans[buffer] for buffer in order], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros(len(order), np.int64), np.zeros(len(order), np.int64)
    for index, buffer in enumerate(order):
        neighbours = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        neighbours = neighbours[np.argsort(starts[neighbours])]
        gap_starts = np.maximum.accumulate(np.append(0, ends[neighbours]))
        fits = np.append(starts[neighbours] - gap_starts[:-1] >= buffer.nbytes, True)
        starts[index] = gap_starts[fits.argmax()]
        ends[index] = starts[index] + buffer.nbytes
    return dict(zip(order, starts.tolist(), strict=True)), int(ends.max(initial=0))
