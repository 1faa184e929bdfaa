"""Spreading one array of images over a backend's workers."""

from functools import partial

import numpy as np

from resrun.engine.backend import Array, Backend, Schedule, Workload
from resrun.graph.graph import Graph
from resrun.system.pool import ordered_map

BATCHES_AHEAD = 4  # for each worker, so that none goes idle while an earlier batch is awaited


def run_batch(backend: Backend, graph: Graph, x: Array) -> Array:
    """The graph's output for each image of `x`."""

    def run(schedule: Schedule, images: Array) -> Array:
        return backend.run({graph.inputs[0]: images}, graph.outputs, schedule)[0]

    results: list[Array] = []
    done = 0
    while done < len(x):
        schedule = backend.schedule(Workload(x.shape[1:], graph.outputs[0], len(x) - done, in_memory=True))
        backend.prepare()
        # What does not divide among the workers is scheduled again, so that no core idles through the last batch.
        end = len(x) - (len(x) - done) % (schedule.workers * schedule.batch)
        batches = (x[start : start + schedule.batch] for start in range(done, end, schedule.batch))
        if schedule.workers == 1:
            results += map(partial(run, schedule), batches)
        else:
            ahead = BATCHES_AHEAD * schedule.workers
            results += ordered_map(partial(run, schedule), batches, backend.lane(schedule), ahead)
        done = end
    return np.concatenate(results)
