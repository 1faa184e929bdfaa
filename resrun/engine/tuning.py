"""Timing the sparse kernel on this CPU, to choose its strip width and density limit. Neither changes any result."""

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

MAX_SECONDS = 3
ROUNDS = 30  # in each of two trials, which must agree
AGREEMENT = 0.15  # the most that the trials' limits may differ. Near the limit, the kernels are equally fast
CLEAR_GAIN = 1.08  # a smaller speed-up could be noise from another process
DENSITIES = 0.3, 0.7  # fractions of nonzero input; the sparse kernel's time is fitted as a line through them
LIMITS = 0.1, 0.85
X, WEIGHT = (3, 512, 14, 14), (256, 512, 1, 1)  # a layer from the middle of a ResNet-50
MEASURED, NOISY, UNMEASURED = "measured", "derived, since measuring was too noisy", "derived, until it is measured"

Choices = dict[str, float]
Variant = tuple[int, float]  # a strip width in vectors, or 0 for the dense kernel; and the input's density


def _file(isa: InstructionSet) -> Path:
    return cache_file("sparse", isa.plain).with_suffix(".json")


def tuned(isa: InstructionSet) -> tuple[InstructionSet, str]:
    """The instruction set with any saved measurements applied, and a phrase that says where its values came from."""
    try:
        if not (saved := json.loads(_file(isa).read_text())):
            return isa, NOISY
        width = strip_widths(isa)[strip_widths(isa).index(saved["strip_vectors"])]
        return replace(isa, strip_vectors=width, max_density=float(saved["max_density"])), MEASURED
    except (OSError, ValueError, KeyError, TypeError):
        return isa, UNMEASURED


def tune(isa: InstructionSet) -> None:
    """Run two trials, and save their choices beside the cached kernels. This may compile kernels."""
    variants = [(0, DENSITIES[0]), *((width, density) for width in strip_widths(isa) for density in DENSITIES)]
    with suppress(OSError), replacing(_file(isa)) as draft:  # the kernels' cache warns of a folder that takes no files
        runs = {variant: _layer(isa, *variant) for variant in variants}
        first, second = (choose(_typical_times(runs, MAX_SECONDS / 2)) for _ in range(2))
        draft.write_text(json.dumps(agreed(first, second)))


def agreed(first: Choices, second: Choices) -> Choices:
    """The two trials' choices, averaged, or nothing if they disagree."""
    if not (first and second) or first["strip_vectors"] != second["strip_vectors"]:
        return {}
    if abs(first["max_density"] - second["max_density"]) > AGREEMENT:
        return {}
    return first | {"max_density": round((first["max_density"] + second["max_density"]) / 2, 2)}


def choose(seconds: Mapping[Variant, float]) -> Choices:
    """Choose the first strip width unless another is clearly faster, and the density where it ties the dense one."""
    low, high = DENSITIES
    totals = {width: seconds[width, low] + seconds[width, high] for width, _ in seconds if width}
    width = min(totals, key=lambda width: totals[width] * (1 if width == next(iter(totals)) else CLEAR_GAIN))
    slope = (seconds[width, high] - seconds[width, low]) / (high - low)
    if not 0 < slope < math.inf:
        return {}
    limit = low + (seconds[0, low] - seconds[width, low]) / slope
    return {"strip_vectors": width, "max_density": min(max(limit, LIMITS[0]), LIMITS[1])}


def _typical_times(runs: Mapping[Variant, Callable[[], None]], seconds: float) -> dict[Variant, float]:
    """Each variant's median time, as a fraction of its round's total, since a busy machine's speed drifts."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while not rounds or (len(rounds) < ROUNDS and time.perf_counter() + sum(rounds[-1]) < deadline):
        rounds.append([timeit(run, number=1) for run in runs.values()])
    return dict(zip(runs, np.median(rounds / np.sum(rounds, 1, keepdims=True), 0).tolist(), strict=True))


def _layer(isa: InstructionSet, width: int, density: float) -> Callable[[], None]:
    """A function that runs one 1x1 convolution of this input density: sparse at this strip width, or dense if 0."""
    isa = replace(isa, strip_vectors=width, max_density=1) if width else replace(isa, max_density=0)
    net = Builder()
    x = net.add("relu", Affine(activation="relu"), x="x")
    graph = net.finish(net.add("y", Conv(Window((1, 1))), x=x, weight=net.parameter("weight", *WEIGHT)))
    plan = lower(graph, {"x": X}, Target(isa, training=True, cores=host_cores()))
    libraries = [load_library(name, isa) for name in plan.kernel_sets]
    workspace = Workspace.on_arrays(plan, {"weight": np.ones(WEIGHT, np.float32)}, libraries)
    given = workspace.view(plan.inputs["x"])
    given[...] = np.random.default_rng(0).random(X, np.float32) < density  # no run overwrites this input
    return lambda: workspace.run(Lane(1))
