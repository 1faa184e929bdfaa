"""Spreading one array of images over a backend's workers."""

from functools import partial

import numpy as np

from resrun.engine.backend import Array, Backend, Schedule, Workload
from resrun.graph.graph import Graph
from resrun.system.pool import ordered_map

BATCHES_AHEAD = 4  # for each worker, so that none runs dry while an earlier batch is awaited


def run_batch(backend: Backend, graph: Graph, x: Array) -> Array:
    """The graph's output for each image of `x`."""

    def run(schedule: Schedule, start: int) -> Array:
        return backend.run({graph.inputs[0]: x[start : start + schedule.batch]}, graph.outputs, schedule)[0]

    parts: list[Array] = []
    done = 0
    while done < len(x):
        schedule = backend.schedule(Workload(x.shape[1:], graph.outputs[0], len(x) - done))
        backend.prepare()
        # What does not divide among the workers is scheduled again, so that no core idles through the last batch.
        end = len(x) - (len(x) - done) % (schedule.workers * schedule.batch)
        starts, workers = range(done, end, schedule.batch), schedule.workers
        if workers == 1:
            parts += map(partial(run, schedule), starts)
        else:
            parts += ordered_map(partial(run, schedule), starts, workers, BATCHES_AHEAD * workers)
        done = end
    return np.concatenate(parts)
