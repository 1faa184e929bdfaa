"""A model whose images are shared out between ranks. Whatever runs its pipeline on the leader needs no change."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from resrun.api.model import PROBABILITIES, Model, Runtime
from resrun.data.images.loader import ImageSource
from resrun.engine.backend import Array, Backend
from resrun.engine.budget import Budget
from resrun.engine.plan import FLOAT_BYTES
from resrun.errors import ImageError, ModelError
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network
from resrun.runtime.predictor import ImageOptions, Pipeline
from resrun.system.ranks import Ranks, checksums

T = TypeVar("T")
Outcome = tuple[ImageSource, Array | ImageError]

OTHER_MODEL = "every rank must have the same model, but the weights are not those of rank 0"
RESULT_BYTES = 500  # beside its numbers: a path, and Python's objects


def model_for(network: Network, runtime: Runtime, ranks: Ranks) -> Model:
    return _SharedModel(network, runtime, ranks) if ranks.size > 1 else Model(network, runtime)


def led(model: Model, ranks: Ranks, task: Callable[[], T]) -> T:
    """Run `task` on the leader, while the other ranks run their share of its images through their own `model`."""
    return ranks.lead(task, partial(_run, model))


@dataclass(frozen=True)
class _Order:
    options: ImageOptions
    output: str


def _run(model: Model, order: _Order, images: Iterable[ImageSource]) -> Iterator[Outcome]:
    return Model._pipeline(model, order.options, order.output).run(images)


class _SharedModel(Model):
    def __init__(self, network: Network, runtime: Runtime, ranks: Ranks) -> None:
        super().__init__(network, runtime)
        self._ranks, graph = ranks, network.graph
        shapes = graph.shapes({graph.inputs[0]: (1, *network.preprocessing.shape)})
        widest = max(shapes[node.output][-1] for node in graph.nodes if len(shapes[node.output]) == 2)
        waiting = ranks.most_waiting(runtime.threads)
        self._budget = self._budget.spending(waiting * (FLOAT_BYTES * widest + RESULT_BYTES))

    def _pipeline(self, options: ImageOptions, output: str = PROBABILITIES, budget: Budget | None = None) -> Pipeline:
        backend, names = self._new_backend(budget) if budget else self._backend, (self._network.graph.inputs[0], output)
        return _SharedPipeline(self._ranks, backend, self._runtime.threads, names, options)


class _SharedPipeline(Pipeline):
    def __init__(
        self, ranks: Ranks, backend: Backend, threads: int, names: tuple[str, str], options: ImageOptions
    ) -> None:
        super().__init__(backend, threads, names, options)
        self._ranks = ranks

    def run(self, images: Iterable[ImageSource]) -> Iterator[Outcome]:
        order = _Order(replace(self._options, trace=None), self._output)
        yield from self._ranks.map(lambda _, own: Pipeline.run(self, own), order, images, self._threads)


@dataclass(frozen=True)
class _Opening:
    source: str
    overrides: Overrides
    checksums: dict[str, int]


def open_everywhere(source: str, overrides: Overrides, runtime: Runtime, ranks: Ranks, *, progress: bool) -> Model:
    """For a task of the leader's whose other ranks are each an `Assistant`."""
    network = open_network(source, progress=progress, overrides=overrides, budget=runtime.budget)
    if ranks.size > 1:
        list(ranks.map(lambda _, nothing: nothing, _Opening(source, overrides, checksums(network.weights)), (), 1))
    return model_for(network, runtime, ranks)


class Assistant:
    """The work of a rank that does nothing but run the leader's images, on the model that the leader last opened."""

    _model: Model

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime

    def __call__(self, order: _Opening | _Order, images: Iterable[ImageSource]) -> Iterable[object]:
        if isinstance(order, _Order):
            return _run(self._model, order, images)
        runtime = self._runtime()
        network = open_network(order.source, progress=False, overrides=order.overrides, budget=runtime.budget)
        if checksums(network.weights) != order.checksums:
            raise ModelError(OTHER_MODEL)
        self._model = Model(network, runtime)
        return images
