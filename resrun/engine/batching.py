"""Spreading one array of images over a backend's workers."""

from functools import partial

import numpy as np

from resrun.engine.backend import Array, Backend, Schedule, Workload
from resrun.engine.scheduling import BATCH
from resrun.graph.graph import Graph
from resrun.system.pool import ordered_map

BATCHES_AHEAD = 4  # for each worker, so that none runs dry while an earlier batch is awaited


def run_batch(backend: Backend, graph: Graph, x: Array) -> Array:
    """The graph's output for each image of `x`."""

    def run(schedule: Schedule, images: Array) -> Array:
        return backend.run({graph.inputs[0]: images}, graph.outputs, schedule)[0]

    parts: list[Array] = []
    done = 0
    while done < len(x):
        schedule = backend.schedule(Workload(x.shape[1:], graph.outputs[0], len(x) - done))
        backend.prepare()
        workers, batch, left = schedule.workers, schedule.batch, len(x) - done
        # What does not divide among the workers is scheduled again, so that no core idles through the last batch.
        end = len(x) - left % (workers * batch)
        batches = [x[start : start + batch] for start in range(done, end, batch)]
        if workers == 1:
            parts += map(partial(run, schedule), batches)
        else:
            if batch <= BATCH:  # then single images cost little more, and even out cores of unequal speed
                whole, end = end, len(x) - left % workers
                batches += [x[start : start + 1] for start in range(whole, end)]
            parts += ordered_map(partial(run, schedule), batches, workers, BATCHES_AHEAD * workers)
        done = end
    return np.concatenate(parts)
