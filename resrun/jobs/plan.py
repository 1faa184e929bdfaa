"""`resrun plan`."""

import logging

from resrun.engine.partitions import MemoryPlan
from resrun.errors import UsageError, checked_count
from resrun.jobs.opening import auto_by_default, log_model, overrides_of, runtime_of
from resrun.jobs.options import given
from resrun.jobs.requests import PlanMemory
from resrun.models.families.table import MODELS
from resrun.models.formats import hub
from resrun.models.sources import WEIGHTS_FILE, unread_network
from resrun.runtime.answers import embedder
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

log = logging.getLogger("resrun")


def plan(request: PlanMemory) -> MemoryPlan:
    model, images, choices = request.model.model, request.images, given(request.step)
    if not request.train and (request.classes or choices.keys() - {"batch_size"}):
        raise UsageError("those options are for training: add --train")
    checked_count("batch_size", choices.get("batch_size", 1))
    resources = auto_by_default(request.resources) if request.train else request.resources
    runtime, progress = runtime_of(resources), log.isEnabledFor(logging.INFO)
    if model in MODELS and not request.step.from_scratch:
        hub.cached(MODELS[model].hub_id, WEIGHTS_FILE)  # for its imports, since the plan measures this process
    network = unread_network(model, progress=progress, overrides=overrides_of(request.model), budget=runtime.budget)
    log_model(request.model, network)
    if request.train:  # imported only now, since the plan measures this process
        from resrun.training.head import with_classes
        from resrun.training.memory import plan_run
        from resrun.training.recipe import Recipe

        recipe = Recipe.from_choices({"model": model, **choices}, images)
        if not (request.classes or network.classes):
            raise UsageError(f"{network.name} has no classifier, so give the number of classes with --classes")
        network = with_classes(network, tuple(map(str, range(request.classes or len(network.classes)))))
        recipe = recipe.for_graph(network.graph, choices)
        result = plan_run(Session(network, runtime), recipe, min(images, recipe.batch_size), images).memory
    else:
        options = ImageOptions(network.preprocessing, batch_size=request.step.batch_size, only=True)
        session = Session(network, runtime)
        predictor = Predictor(session, options) if network.classes else embedder(session, options)[0]
        result = predictor.memory_plan(images)
    assert result
    return result
