"""`resrun profile`."""

import logging
from itertools import cycle, islice

import numpy as np

from resrun.data.images.discovery import find_images
from resrun.data.images.loader import load_pixels
from resrun.engine.backend import Array, Schedule
from resrun.engine.profile import Profile, measure
from resrun.engine.trace import Trace
from resrun.errors import UsageError, checked_count
from resrun.graph.ops import Product
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.recompute import backward_of
from resrun.jobs.opening import auto_by_default, open_session
from resrun.jobs.options import given
from resrun.jobs.requests import ProfileLayers
from resrun.runtime.session import Session
from resrun.training.recipe import BATCH, Recipe
from resrun.training.stepper import Sgd, Stepper

log = logging.getLogger("resrun")

MOST_IMAGES = 4096


def profile(request: ProfileLayers) -> tuple[Profile, int, int]:
    """Time each layer in inference or a training step. Returns the profile, the batch size and the thread count."""
    step = request.step
    if not request.train and (step.freeze, step.freeze_bn) != (None, None):
        raise UsageError("those options are for training: add --train")
    checked_count("batch_size", 1 if step.batch_size is None else step.batch_size, most=MOST_IMAGES)
    session = open_session(request.model, auto_by_default(request.resources) if request.train else request.resources)
    preprocessing, count = session.network.preprocessing, step.batch_size or (BATCH if request.train else 1)
    if request.paths:
        pixels = np.stack(
            [load_pixels(path, preprocessing) for path in islice(cycle(find_images(request.paths)), count)]
        )
    else:
        log.warning("Timing on noise. Real photos leave other zeros to skip, so give a few for true times.")
        pixels = np.random.default_rng(0).integers(0, 256, (count, preprocessing.size, preprocessing.size, 3), np.uint8)
    if request.paths or len(preprocessing.mean) in (1, 3):
        x = preprocessing.normalize(pixels)
    else:  # no picture has these channels
        x = np.random.default_rng(0).standard_normal((count, *preprocessing.shape), np.float32)
    if request.train:
        recipe = Recipe.from_choices({"model": request.model.model, **given(step)}, count)
        result = _profile_training(session, x, request.rounds, recipe.for_graph(session.network.graph, given(step)))
    else:
        result = _profile_inference(session, x, request.rounds)
    return result, count, session.runtime.threads


def _zeros(session: Session, x: Array) -> dict[str, float]:
    """The fraction of zeros in each convolution or linear layer's input. Runs one image at a time, to save memory."""
    graph, schedule = session.network.graph, Schedule(threads=session.runtime.threads)
    inputs = {node.name: node.inputs["x"] for node in for_inference(graph).nodes if isinstance(node.op, Product)}
    values = list(dict.fromkeys(inputs.values()))
    runs = (session.backend.run({graph.inputs[0]: image[None]}, values, schedule) for image in x)
    shares = dict(zip(values, np.mean([[np.mean(value == 0) for value in run] for run in runs], axis=0), strict=True))
    return {name: float(shares[value]) for name, value in inputs.items()}


def _profile_inference(session: Session, x: Array, rounds: int) -> Profile:
    """Time each layer of a forward pass on the whole batch `x`, with all threads sharing each layer."""
    graph, schedule = for_inference(session.network.graph), Schedule(threads=session.runtime.threads, batch=len(x))
    inputs, backend = {graph.inputs[0]: x}, session.backend
    shapes = graph.shapes({graph.inputs[0]: x.shape})
    return measure(
        lambda trace: backend.run(inputs, graph.outputs, schedule, trace), graph, shapes, _zeros(session, x), rounds
    )


def _profile_training(session: Session, x: Array, rounds: int, recipe: Recipe) -> Profile:
    """Time each layer of a training step. The learning rate is 0, so only running statistics change."""
    zeros, classes = _zeros(session, x), len(session.network.classes)
    stepper = Stepper(session, recipe.learning(session.network), micro_batch=len(x), shapes=1)
    targets = session.network.task.targets(np.arange(len(x)) % classes, classes, 0, 1 / len(x))

    def run(trace: Trace | None) -> None:
        still = Sgd(lr=0, momentum=0.9, weight_decay=0, nesterov=False)
        stepper.step(x, targets, np.zeros(len(x), np.float32), still, trace=trace)

    chosen = stepper.plan(x.shape)
    assert chosen
    graph = chosen.step.graph(backward_of(chosen.partitions))
    return measure(run, graph, graph.shapes(chosen.step.inputs), zeros, rounds)
