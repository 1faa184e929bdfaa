"""Profiling a model's forward pass, or its training step."""

import numpy as np

from resrun.api.model import Model
from resrun.engine.backend import Array, Schedule
from resrun.engine.profile import Profile, measure
from resrun.engine.trace import Trace
from resrun.graph.ops import Product
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.recompute import backward_of
from resrun.training.freezing import what_learns
from resrun.training.stepper import Sgd, Stepper
from resrun.training.targets import soft_targets


def _zeros(model: Model, x: Array) -> dict[str, float]:
    """Of each layer's input. An image at a time, since all of its activations are then held at once."""
    graph, schedule = model._network.graph, Schedule(threads=model._runtime.threads)
    inputs = {node.name: node.inputs["x"] for node in for_inference(graph).nodes if isinstance(node.op, Product)}
    values = list(dict.fromkeys(inputs.values()))
    runs = (model._backend.run({graph.inputs[0]: image[None]}, values, schedule) for image in x)
    shares = dict(zip(values, np.mean([[np.mean(value == 0) for value in run] for run in runs], axis=0), strict=True))
    return {name: float(shares[value]) for name, value in inputs.items()}


def profile_inference(model: Model, x: Array, rounds: int) -> Profile:
    """The batch runs as one, with the threads sharing each layer."""
    graph, schedule = for_inference(model._network.graph), Schedule(threads=model._runtime.threads, batch=len(x))
    inputs, backend = {graph.inputs[0]: x}, model._backend
    shapes = graph.shapes({graph.inputs[0]: x.shape})
    return measure(
        lambda trace: backend.run(inputs, graph.outputs, schedule, trace), graph, shapes, _zeros(model, x), rounds
    )


def profile_training(model: Model, x: Array, rounds: int, freeze: str | None, freeze_bn: bool) -> Profile:
    """Steps at a rate of zero, which change only the running statistics."""
    zeros, classes = _zeros(model, x), len(model.classes)
    stepper = Stepper(model, what_learns(model._network.graph, freeze, freeze_bn), part=len(x))
    targets = soft_targets(np.arange(len(x)) % classes, classes, 0, 1 / len(x))

    def run(trace: Trace | None) -> None:
        stepper.step(x, targets, Sgd(lr=0, momentum=0.9, weight_decay=0, nesterov=False), trace=trace)

    chosen = stepper.plan(x.shape)
    assert chosen
    graph = chosen.step.graph(backward_of(chosen.partitions))
    return measure(run, graph, graph.shapes(chosen.step.inputs), zeros, rounds)
