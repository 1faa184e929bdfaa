"""Post-training quantization: collecting activation statistics, and computing the int8 model's tensors from them."""

import math
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array, Backend, Schedule, Workload
from resrun.engine.plan import FLOAT_BYTES
from resrun.engine.reference import compute
from resrun.engine.reference.int8 import unfolded
from resrun.errors import ModelError, UsageError
from resrun.graph.graph import Node
from resrun.graph.int8_ops import SIGNED_ZERO_POINT, UINT8_MAX, Unfold, parameter_bytes
from resrun.graph.layer_ops import Standardise
from resrun.graph.ops import Conv, FoldBatchNorm, Shape
from resrun.graph.passes.fusion import for_inference
from resrun.graph.passes.int8 import parameter, signed_values, uint8_results, uint8_shortcuts, weight_shape, with_int8
from resrun.models.network import Network, batch_counters
from resrun.quantization.choosing import chosen_layers
from resrun.quantization.ranges import LEAST_RANGE, PEAKS, Exact, Ranges, SignedRanges
from resrun.quantization.rounding import BLOCK, Moments, rounded
from resrun.runtime.predictor import LEAST_DECODE_BYTES
from resrun.system.progress import ProgressLog

WORKING_COPIES = 8  # of one activation or one layer's weights, while NumPy works on it
BLAS_BYTES = 16_000_000
IMAGE_HEADROOM = 3


class Calibration:
    """Calibrates on images of shape (C, H, W). Layers at or under a name in `keep_float` stay in float32."""

    def __init__(self, network: Network, image: Shape, keep_float: Collection[str] = ()) -> None:
        graph = network.graph
        self._network, self._image, self.images = network, image, 0
        self._has_detail = False
        self._shapes = graph.shapes_for(image)
        self.layers = chosen_layers(network, self._shapes, keep_float)
        self._stem = next((layer for layer in self.layers if layer.inputs["x"] in graph.inputs), None)
        self._graph = with_int8(graph, self.layers, self._shapes)
        self._uint8 = uint8_results(graph, self.layers, self._shapes)
        inputs, signed = (layer.inputs["x"] for layer in self.layers if layer is not self._stem), signed_values(graph)
        self._ranges = {x: (SignedRanges if x in signed else Ranges)(self._shapes[x][1]) for x in inputs}
        self._shortcuts = uint8_shortcuts(graph, self.layers, self._shapes)
        self._ranges |= {x: Ranges(self._shapes[x][1]) for x in sorted(self._shortcuts)}
        self._largest = np.zeros(image[0])  # of the image's values, whatever their sign
        self._moments = {source: Moments(source[1]) for source in map(_input_and_groups, self.layers)}
        fused = for_inference(graph).nodes
        self._folds = {node.output: node for node in fused if isinstance(node.op, FoldBatchNorm | Standardise)}

    @contextmanager
    def room_in(self, backend: Backend, threads: int) -> Iterator[Schedule]:
        """Reserve calibration's memory from the backend's budget, and yield a schedule. Raises BudgetError."""
        observed = [math.prod(self._shapes[x]) for x in self._ranges]
        unfolds = (math.prod(shape) for shape in self._graph.shapes_for(self._image).values() if len(shape) == 4)
        largest = max(*unfolds, *(math.prod(self._shapes[layer.inputs["weight"]]) for layer in self.layers))
        statistics = sum(self._shapes[x][1] * (min(BLOCK, self._shapes[x][1]) + 2 * PEAKS) for x, _ in self._moments)
        held = FLOAT_BYTES * (statistics + sum(observed) + WORKING_COPIES * largest) + BLAS_BYTES
        held += parameter_bytes(self._graph)
        spare = held + FLOAT_BYTES * sum(observed) + LEAST_DECODE_BYTES  # the arena holds the observed values too
        job = Workload(self._image, self._network.graph.outputs[0], 1, spare_bytes=spare)
        advice = "The int8 model runs in much less, so quantize it where there is room."
        schedule = backend.schedule(replace(job, work="quantizing this model", advice=advice))
        backend.prepare()
        with backend.reserve(held):
            yield replace(schedule, threads=threads)

    def observe(self, backend: Backend, schedule: Schedule, x: Array) -> None:
        """Run one normalised image, and add its activations to the ranges and the covariances."""
        results = backend.run({self._network.graph.inputs[0]: x[None]}, list(self._ranges), schedule)
        values = {name: y.reshape(y.shape[1], -1) for name, y in zip(self._ranges, results, strict=True)}
        for name, value in values.items():
            value = np.abs(value) if name in self._shortcuts else value
            if not -1e15 < value.min() <= value.max() < 1e15:  # so that sums of squares stay finite too
                raise ModelError(f"{name} is not finite, or is huge: the weights or the images' values are damaged")
            self._ranges[name].add(value)
        if self._stem:
            self._largest = np.maximum(self._largest, np.abs(x).max((1, 2)))
            rows = unfolded(self._unfold(), x[None].astype(np.float64))[0]
            values[self._network.graph.inputs[0]] = rows.reshape(len(rows), -1).astype(np.float32)
        for (name, _), moments in self._moments.items():
            moments.add(values[name])
        self.images += 1
        self._has_detail |= x[0].size == 1 or bool(np.ptp(x, (1, 2)).any())

    def _unfold(self) -> Unfold:
        return next(node.op for node in self._graph.nodes if isinstance(node.op, Unfold))

    def _image_range(self) -> Exact:
        """The input's range for each channel: the widest that images can have, unless these are far fainter."""
        widest, seen = self._network.preprocessing.widest, self._largest.max()
        return np.maximum(self._largest, min(widest, IMAGE_HEADROOM * seen) if seen > LEAST_RANGE else widest)

    def network(self) -> Network:
        """Choose the activation scales from the observed images, round the weights, and return the int8 network."""
        if not self.images:
            raise UsageError("quantizing needs images to calibrate on: give a few dozen")
        if not self._has_detail:  # one photo is enough, but blank images give a model that errs on a fifth of photos
            raise UsageError("the images to calibrate on are blank: give some like those that the model will see")
        importance = {x: np.full(self._shapes[x][1], float(x in self._shortcuts)) for x in self._ranges}
        for layer in (layer for layer in self.layers if layer is not self._stem):
            (x, groups), (weight, _) = _input_and_groups(layer), self._folded(layer)
            squares = np.einsum("oihw,oihw->oi", weight, weight, dtype=np.float64)
            importance[x] += squares.reshape(groups, -1, weight.shape[1]).sum(1).ravel()
        scales = {x: ranges.scales(importance[x]) for x, ranges in self._ranges.items()}
        scales |= {x: scales[x] * UINT8_MAX / (SIGNED_ZERO_POINT - 1) for x in self._shortcuts}
        scales[self._network.graph.inputs[0]] = self._image_range() / (SIGNED_ZERO_POINT - 1)
        made: dict[str, NDArray[Any]] = {parameter(x, "code_scale"): 1 / scale for x, scale in scales.items()}
        zeros = {
            x: each.zero_points(importance[x]) for x, each in self._ranges.items() if isinstance(each, SignedRanges)
        }
        made |= {parameter(x, "zero_point"): zero for x, zero in zeros.items()}
        for layer in ProgressLog("rounding weights", "layers", len(self.layers)).over(self.layers):
            zero = SIGNED_ZERO_POINT if layer is self._stem else zeros.get(layer.inputs["x"], 0)
            tensors = self._int8_tensors(layer, scales, zero)
            made |= {parameter(layer.name, role): value for role, value in tensors.items()}
        weights = {name: np.array(self._network.weights[name]) for name in batch_counters(self._graph)}
        for name in self._graph.parameters:
            value = made[name] if name in made else self._network.weights[name]
            weights[name] = value if value.dtype == np.int8 else value.astype(np.float32)
        return replace(self._network, name=f"{self._network.name}-int8", graph=self._graph, weights=weights)

    def _folded(self, layer: Node) -> tuple[Array, Exact]:
        """The layer's weight and bias, with its BatchNorm or LayerScale folded in."""
        inputs, stored = layer.inputs, self._network.weights
        fold = self._folds.get(inputs.get("scale", ""))
        values: ChainMap[str, Any] = ChainMap(compute(fold, stored) if fold else {}, stored)  # type: ignore[arg-type]
        if standardise := self._folds.get(inputs["weight"]):
            values[standardise.output] = compute(standardise, stored)[standardise.output].astype(np.float32)
        weight = values[inputs["weight"]].reshape(weight_shape(layer, self._shapes))
        if fold:
            weight = weight * values[inputs["scale"]].astype(np.float32)[:, None, None, None]
        return weight, values[inputs["bias"]] if "bias" in inputs else np.zeros(len(weight))

    def _int8_tensors(self, layer: Node, scales: dict[str, Exact], zero_point: Exact | int) -> dict[str, NDArray[Any]]:
        """One convolution's int8 weight, and its scale, bias and residual scale in the units of its output."""
        (x, groups), (weight, bias) = _input_and_groups(layer), self._folded(layer)
        x_scale = scales[x]
        if layer is self._stem:
            picks = self._unfold().picks(weight.shape[1])[:, :, 0]
            weight = np.einsum("ochw,icw->oih", weight, picks[:, :, : weight.shape[3]])[..., None]
            x_scale = np.resize(x_scale, len(picks))
        moments, grouped = self._moments[x, groups], (groups, -1, *weight.shape[1:])
        scaled = weight.reshape(grouped) * x_scale.astype(np.float32).reshape(groups, 1, -1, 1, 1)
        weight = scaled.reshape(weight.shape)
        integers, scale = rounded(weight, groups, moments.feedback(x_scale), wide=layer is self._stem)
        # Bias correction: cancel the mean error that rounding the weights leaves.
        lost = weight.sum((2, 3)) - integers.sum((2, 3), np.float32) * scale[:, None]
        bias = bias + (lost.reshape(grouped[:3]) @ (moments.mean / x_scale).reshape(groups, -1, 1)).ravel()
        zero_points = np.broadcast_to(zero_point, x_scale.shape).reshape(groups, -1, 1)
        bias -= (integers.sum((2, 3), np.float64).reshape(grouped[:3]) @ zero_points).ravel() * scale

        def scale_of(value: str | None) -> Exact:
            return scales[self._uint8[value]] if value in self._uint8 else np.ones(len(weight))

        unit, residual = scale_of(layer.output), scale_of(layer.inputs.get("residual"))
        bias += SIGNED_ZERO_POINT * unit * (layer.output in self._shortcuts)
        bias -= SIGNED_ZERO_POINT * residual * (layer.inputs.get("residual") in self._shortcuts)
        return {"weight": integers, "scale": scale / unit, "bias": bias / unit, "residual_scale": residual / unit}


def _input_and_groups(layer: Node) -> tuple[str, int]:
    assert isinstance(layer.op, Conv)
    return layer.inputs["x"], layer.op.groups
