"""Telling whether two runs compute the same thing, wherever their models' files lie."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from resrun.graph.serialize import graph_to_json
from resrun.runtime.predictor import Predictor


def fingerprint(predictor: Predictor) -> dict[str, object]:
    """All that decides an image's result, by the names that a user knows. It reads each weight once."""
    network, options = predictor.session.network, predictor.options
    weights = zlib.crc32(json.dumps(graph_to_json(network.graph), sort_keys=True).encode())
    for name in sorted(network.graph.parameters):
        weights = zlib.crc32(np.ascontiguousarray(network.weights[name]).data, weights)
    if network.thresholds or (network.ood and options.also):
        weights = zlib.crc32(repr((network.thresholds, network.ood and network.ood.limit)).encode(), weights)
    classes = zlib.crc32(json.dumps([network.classes, network.integer_labels]).encode())
    preprocessing = asdict(options.preprocessing)
    if white_level := preprocessing.pop("white_level"):  # 0.1.0 would pass over a setting of its own, and resume
        preprocessing["fit"] += f" with --white-level {white_level:.10g}"
    return {
        "the model's checksum": f"{weights:08x}",
        "the class names' checksum": f"{classes:08x}",
        "the interpolation": preprocessing.pop("interpolation"),
        "--image-size": preprocessing.pop("size"),
        **{f"--{name}": value for name, value in preprocessing.items()},
        "--multi-label": network.task.multi_label,
        "--exact-jpeg": options.exact_jpeg,
        "--backend": predictor.session.runtime.backend,
        "--precision bfloat16": predictor.session.runtime.bfloat16,
    }


def changes(before: Mapping[str, object], now: Mapping[str, object]) -> str:
    """How settings differ from those that were stored as JSON, in words. Empty if they do not."""
    return "; ".join(
        f"{name} was {_shown(before.get(name))} and is now {_shown(value)}"
        for name, value in json.loads(json.dumps(now)).items()
        if _shown(before.get(name)) != _shown(value)  # a switch that an older release lacked was off
    )


def _shown(value: object) -> str:
    return "not given" if value is None or value is False else "given" if value is True else str(value)
