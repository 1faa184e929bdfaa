"""Letting this CPU choose how zeros are skipped. No choice here changes a result's bits."""

import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from timeit import timeit

import numpy as np

from resrun.engine.lowering import Target, lower
from resrun.engine.workspace import Workspace
from resrun.graph.graph import Builder
from resrun.graph.ops import Affine, Conv, Window
from resrun.kernels.isa import InstructionSet, strip_widths
from resrun.kernels.library import cache_file, load_library
from resrun.system.atomic import replacing
from resrun.system.cores import host_cores
from resrun.system.pool import Lane

MOST_SECONDS = 3
ROUNDS = 30  # in each of two trials, which must agree
AGREEMENT = 0.15  # of their limits. Near the limit the kernels are as fast as each other, so this costs little
CLEAR_GAIN = 1.08  # a neighbour that shares the core for a moment can fake less
SHARES = 0.3, 0.7  # of the input that is not zero; the skipping kernel's time is a line through these
LIMITS = 0.1, 0.85
X, WEIGHT = (3, 512, 14, 14), (256, 512, 1, 1)  # a layer from the middle of a ResNet-50
MEASURED, NOISY, UNMEASURED = "measured", "derived, since measuring was too noisy", "derived, until it is measured"

Choices = dict[str, float]
Way = tuple[int, float]  # a strip's vectors, or 0 for the dense kernel; and the input's share


def _file(isa: InstructionSet) -> Path:
    return cache_file("skipping", isa.plain).with_suffix(".json")


def tuned(isa: InstructionSet) -> tuple[InstructionSet, str]:
    """The record with what has been measured, and where its values come from."""
    try:
        if not (saved := json.loads(_file(isa).read_text())):
            return isa, NOISY
        width = strip_widths(isa)[strip_widths(isa).index(saved["strip_vectors"])]
        return replace(isa, strip_vectors=width, most_nonzero=float(saved["most_nonzero"])), MEASURED
    except (OSError, ValueError, KeyError, TypeError):
        return isa, UNMEASURED


def tune(isa: InstructionSet) -> None:
    """Measure, and keep the result beside the kernels. It may compile."""
    ways = [(0, SHARES[0]), *((width, share) for width in strip_widths(isa) for share in SHARES)]
    with suppress(OSError), replacing(_file(isa)) as draft:  # the kernels' cache warns of a folder that takes no files
        runs = {way: _layer(isa, *way) for way in ways}
        first, second = (choose(_typical_times(runs, MOST_SECONDS / 2)) for _ in range(2))
        draft.write_text(json.dumps(agreed(first, second)))


def agreed(first: Choices, second: Choices) -> Choices:
    if not (first and second) or first["strip_vectors"] != second["strip_vectors"]:
        return {}
    if abs(first["most_nonzero"] - second["most_nonzero"]) > AGREEMENT:
        return {}
    return first | {"most_nonzero": round((first["most_nonzero"] + second["most_nonzero"]) / 2, 2)}


def choose(seconds: Mapping[Way, float]) -> Choices:
    """The first strip, unless another is clearly faster; and the share at which it is as slow as the dense kernel."""
    low, high = SHARES
    totals = {width: seconds[width, low] + seconds[width, high] for width, _ in seconds if width}
    width = min(totals, key=lambda width: totals[width] * (1 if width == next(iter(totals)) else CLEAR_GAIN))
    slope = (seconds[width, high] - seconds[width, low]) / (high - low)
    if not 0 < slope < math.inf:
        return {}
    limit = low + (seconds[0, low] - seconds[width, low]) / slope
    return {"strip_vectors": width, "most_nonzero": min(max(limit, LIMITS[0]), LIMITS[1])}


def _typical_times(runs: Mapping[Way, Callable[[], None]], seconds: float) -> dict[Way, float]:
    """Each as a share of its round's time, since a busy machine's speed drifts."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while not rounds or (len(rounds) < ROUNDS and time.perf_counter() + sum(rounds[-1]) < deadline):
        rounds.append([timeit(run, number=1) for run in runs.values()])
    return dict(zip(runs, np.median(rounds / np.sum(rounds, 1, keepdims=True), 0).tolist(), strict=True))


def _layer(isa: InstructionSet, width: int, share: float) -> Callable[[], None]:
    isa = replace(isa, strip_vectors=width, most_nonzero=1) if width else replace(isa, most_nonzero=0)
    net = Builder()
    x = net.add("relu", Affine(relu=True), x="x")
    graph = net.finish(net.add("y", Conv(Window((1, 1))), x=x, weight=net.parameter("weight", *WEIGHT)))
    plan = lower(graph, {"x": X}, Target(isa, training=True, cores=host_cores()))
    libraries = [load_library(name, isa) for name in plan.kernel_sets]
    workspace = Workspace.on_arrays(plan, {"weight": np.ones(WEIGHT, np.float32)}, libraries)
    given = workspace.view(plan.inputs["x"])
    given[...] = np.random.default_rng(0).random(X, np.float32) < share  # it outlives the run, which only reads it
    return lambda: workspace.run(Lane(1))
