"""NAME.json beside an export, for consumers that cannot read ONNX metadata, as a browser cannot."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto, ValueInfoProto, helper

from resrun.data.images.preprocessing import Preprocessing
from resrun.graph.serialize import number, typed
from resrun.models.formats.onnx.standalone import for_raw_pixels
from resrun.models.network import Network
from resrun.models.tasks.label_sets import USUAL_THRESHOLD
from resrun.models.tasks.single_label import SINGLE_LABEL

PRODUCER = "resrun"
VERSION = 1


def sidecar_path(model: Path) -> Path:
    return model.with_suffix(".json")


def sidecar_text(network: Network, model: ModelProto, standalone: bool) -> str:
    settings, classes = network.preprocessing, network.classes
    order = "BGR" if settings.bgr else "L" if len(settings.mean) == 1 else "RGB"
    activation = "softmax" if network.task == SINGLE_LABEL else "sigmoid"
    thresholds = network.thresholds or (USUAL_THRESHOLD,) * len(classes)
    contents = {
        "producer": PRODUCER,
        "version": VERSION,
        "standalone": standalone,
        "input": _tensor(model.graph.input[0]) | {"layout": "NHWC" if standalone else "NCHW"},
        "output": _tensor(model.graph.output[0]) | {"activation": activation if classes and not standalone else None},
        "preprocessing": {
            "fit": settings.fit,
            "resize": settings.scaled_side,
            "size": settings.size,
            "interpolation": settings.interpolation,
            "pad_color": settings.mean_colour,
            "white_level": settings.white_level,
            "channel_order": "RGB" if standalone else order,
            "mean": settings.mean,
            "std": settings.std,
        },
        "task": network.task.name,
        "min_probability": network.min_probability,
        "thresholds": thresholds if network.task.multi_label else None,
        "license": network.licence or None,
        "classes": classes,
    }
    return json.dumps(contents, indent=2) + "\n"


def _tensor(value: ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
    return {"name": value.name, "dtype": helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}


def sidecar_preprocessing(sidecar: Mapping[str, Any]) -> Preprocessing:
    """What makes the graph's input. Raises ModelError or UsageError."""
    settings = typed(sidecar.get("preprocessing"), dict, "the preprocessing")
    settings = for_raw_pixels(settings) if sidecar.get("standalone") else settings
    given: dict[str, Any] = {key: settings.get(key) for key in ("size", "resize", "fit", "interpolation")}
    for key in "mean", "std":
        given[key] = tuple(number(item, key) for item in typed(settings.get(key), list, key))
    if settings.get("white_level") is not None:
        given["white_level"] = number(settings["white_level"], "the white level")
    return Preprocessing(**given, bgr=settings.get("channel_order") == "BGR")
