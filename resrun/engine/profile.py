"""Where the time goes: each layer's kernels, time, rate and zeros."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from resrun.engine.trace import Trace
from resrun.graph.graph import Graph, Node, multiply_adds
from resrun.graph.ops import Product, Shape
from resrun.graph.training_ops import InputGrad, WeightGrad


@dataclass(frozen=True)
class LayerProfile:
    layer: str
    work: str  # forward, input gradient, weight gradient, or the rest of backward
    kernel: str  # the one that took longest
    output: Shape
    seconds: float
    flops: int  # of direct convolution, so Winograd and sparse kernels can appear to exceed the CPU's peak
    zeros: float | None  # the fraction of the layer's forward input that is zero


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerProfile, ...]
    seconds: float  # of a whole run without per-layer timing


class _Stopwatch:
    """A `Trace` that adds up the time of each node and kernel."""

    layers = True

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)  # by node and kernel

    @contextmanager
    def span(self, name: str, category: str, **details: object) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name, str(details["kernel"])] += time.perf_counter() - start


def _kind_of_work(node: Node) -> str:
    if isinstance(node.op, InputGrad | WeightGrad):
        return "input gradient" if isinstance(node.op, InputGrad) else "weight gradient"
    return "backward" if ":back" in node.name else "forward"


def measure(
    run: Callable[[Trace | None], object],
    graph: Graph,
    shapes: Mapping[str, Shape],
    zeros: Mapping[str, float],
    rounds: int,
) -> Profile:
    """Time each layer, as a median over `rounds`. `run` runs the fused `graph`, and `zeros` is keyed by layer."""
    run(None)
    watches, wholes = [_Stopwatch() for _ in range(rounds)], []
    for watch in watches:
        run(watch)
        start = time.perf_counter()
        run(None)
        wholes.append(time.perf_counter() - start)
    nodes = {node.name: node for node in graph.nodes}
    kernels: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name, kernel in watches[0].seconds:
        nanoseconds = round(1e9 * statistics.median(watch.seconds[name, kernel] for watch in watches))
        kernels[name.partition(":")[0], _kind_of_work(nodes[name])][kernel] += nanoseconds
    layers = []
    for (name, work), times in kernels.items():
        node = nodes.get(name)
        flops = 2 * multiply_adds(node, shapes) if node and work != "backward" else 0
        source = graph.producers.get(node.inputs.get("x", "")) if node else None
        if source and (source.name, work) not in kernels and work == "forward":  # it runs inside this layer's kernel
            flops += 2 * multiply_adds(source, shapes)
        output = shapes[node.output] if node else ()
        sparsity = zeros.get(name) if node and isinstance(node.op, Product) and work != "backward" else None
        slowest = times.most_common(1)[0][0]
        layers.append(LayerProfile(name, work, slowest, output, times.total() / 1e9, flops, sparsity))
    return Profile(tuple(layers), statistics.median(wholes))
