"""Training runs inside another job: a teacher's, and those of `optimize`'s candidates."""

import gc
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from resrun.evaluation.samples import Samples
from resrun.evaluation.scoring import reserve_scores
from resrun.graph.int8_ops import parameter_bytes
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network
from resrun.runtime.observer import Observer, ScoredEpoch
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.training.checkpoint import read_on_the_leader, with_zeros
from resrun.training.feature_cache import FeatureCache
from resrun.training.finishing import run_to_end
from resrun.training.head import cache_bytes
from resrun.training.memory import largest_decode
from resrun.training.outputs import SUFFIX, Outputs
from resrun.training.recipe import Recipe
from resrun.training.run import Run, TimeIsUp
from resrun.training.setup import Setup, with_network_defaults
from resrun.training.splitting import Split
from resrun.training.start import with_classes_of

log = logging.getLogger("resrun")


@dataclass(frozen=True)
class NestedRuns:
    """Trains other networks on a job's classes and split, one at a time, in its `work` folder."""

    like: Network  # the job's own network
    choices: Mapping[str, Any]  # the user's settings that hold for any network on these images
    runtime: Runtime
    observer: Observer
    work: Path
    deadline: float

    def open(self, name: str) -> Network:
        return open_network(name, progress=log.isEnabledFor(logging.INFO), budget=self.runtime.budget)

    def start(self, network: Network, images: int, **choices: Any) -> tuple[Network, Recipe]:
        """The network with the job's classes, white level and fit, and its recipe for that many images."""
        choices, own = {"model": network.name, **self.choices, **choices}, self.like.preprocessing
        network = Overrides(fit=own.fit, white_level=own.white_level).applied_to(network)
        network = with_classes_of(network, self.like, bool(choices.get("keep_head")))
        recipe = Recipe.from_choices(choices, images, network.task)
        return network, self.runtime.ranks.lead(lambda: with_network_defaults(recipe, network, choices, images))

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeIsUp

    def path_of(self, name: str) -> Path:
        return self.work / f"{name}{SUFFIX}"

    def train(self, name: str, network: Network, recipe: Recipe, sides: Split, training: Samples) -> Network:
        """Train, or carry on an earlier attempt of this `name`, and give every rank the model. Raises TimeIsUp."""
        outputs, ranks = Outputs(self.path_of(name), is_nested=True), self.runtime.ranks
        if not ranks.lead(lambda: outputs.model.exists() and not outputs.checkpoint.exists()):
            with ExitStack() as held:
                finished = run_to_end(lambda: self._prepare(outputs, network, recipe, sides, training, held)).finished
            gc.collect()  # the next budget is measured from what the process then holds
            if not finished:
                raise TimeIsUp
        own = open_network(outputs.model) if ranks.leads else None
        if ranks.size == 1:
            assert own
            return own
        blank = ranks.lead(lambda: own and with_zeros(own))
        assert blank
        weights = dict((own or blank).weights)
        ranks.align(weights)
        return replace(blank, weights=weights)

    def _prepare(
        self, outputs: Outputs, network: Network, recipe: Recipe, sides: Split, training: Samples, held: ExitStack
    ) -> Run:
        ranks, parts = self.runtime.ranks, [training, *filter(None, [sides.validation])]
        if saved := read_on_the_leader(outputs.checkpoint, ranks):
            network, recipe = replace(saved.network, ood=None), saved.recipe
        elif isinstance(network.weights, dict):  # a caller's own model
            network = replace(network, weights={name: tensor.copy() for name, tensor in network.weights.items()})
        session, images = Session(network, self.runtime), sum(map(len, parts))
        reserve_scores(session, images)
        if ranks.leads:
            features = cache_bytes(network.graph, len(training), images - len(training)) if recipe.fits_head else 0
            outputs.require_space(parameter_bytes(network.graph), features)
        cache = held.enter_context(closing(FeatureCache(self.work)))
        setup = Setup(recipe, outputs, _Labelled(self.observer, network.name), self.deadline, saved, cache)
        largest = ranks.lead(lambda: largest_decode(session, chain.from_iterable(each.paths for each in parts)))
        return setup.run(session, sides, training, largest, setup.first_plan(session, len(training)))


@dataclass(frozen=True)
class _Labelled(Observer):
    """Shows a nested run's progress under its network's name, and not its epochs, which are not the job's."""

    outer: Observer
    name: str

    def epoch_scored(self, epoch: ScoredEpoch) -> None:
        pass

    def working(self, task: str, images: int, done: int = 0) -> AbstractContextManager[Callable[..., Any]]:  # type: ignore[override]
        return self.outer.working(f"{self.name}: {task}", images, done)
