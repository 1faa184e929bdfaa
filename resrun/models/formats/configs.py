"""What timm's and transformers' config files say that the tensors cannot."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.ops import Shape
from resrun.graph.serialize import listed, number, typed
from resrun.models.families.family import SUPPORTED, Family, Recognised
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.table import FAMILIES, MODELS
from resrun.models.families.variant import PLAIN, Variant
from resrun.models.formats.processor import processor_preprocessing, resize_before_crop
from resrun.models.notes import STEM_POOL_KEYS, notes_in, says_multi_label, stem_pool_in

Json = dict[str, Any]

_TIMM_SETTINGS = {"global_pool": "avg", "output_stride": 32}
_TIMM_FREE_SETTINGS = (  # they act in training only, or they show in the tensors or the variant
    *("drop_block_rate", "drop_path_rate", "drop_rate", "zero_init_last"),
    *("act_layer", "avg_down", "base_width", "cardinality", "in_chans", "layers", "num_classes"),
    *("stem_type", "stem_width"),
    *("depths", "dims", "head_hidden_size", "head_init_scale", "kernel_sizes", "ls_init_value"),
)
TIMM_CROP_PCT = 0.875
_TIMM_FITS = {"center": "crop", "squash": "squash-crop"}

_CONVNEXT_SETTINGS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
_TRANSFORMERS_SETTINGS: dict[str, Json] = {  # only some of a ResNet's layers follow hidden_act
    "resnet": {"downsample_in_first_stage": False, "hidden_act": "relu"},
    "regnet": {"downsample_in_first_stage": True, "hidden_act": "relu"},
    "convnext": _CONVNEXT_SETTINGS,
    "convnextv2": _CONVNEXT_SETTINGS,
}
_DETECTORS = "detr", "conditional_detr", "deformable_detr", "table-transformer"
_BLOCK = re.compile(r"layer\d+\.\d+|.*stages\.\d\.layers\.\d+")
_PROCESSOR_SETTINGS = {"do_center_crop": False, "do_rescale": True, "do_resize": True, "rescale_factor": 1 / 255}


@dataclass(frozen=True)
class Config:
    """What the config files state. None means that they do not say."""

    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    licence: str | None = None
    multi_label: bool = False
    variant: Variant | None = None
    is_regression: bool = False


def read_config(load: Callable[[str], Json | None]) -> Config:
    """`load` gives the contents of a file beside the weights, or None. Refuses a network that we do not run."""
    config = load("config.json") or {}
    if _is_timms(config):
        found = _timm_config(config)
    elif config.get("model_type") in _DETECTORS:
        return _detector_config(config, load)
    elif "model_type" in config:
        found = _transformers_config(config, load)
    else:
        return Config()
    notes = {**notes_in(config), **notes_in(config.get("model_args"))}
    return replace(
        found,
        multi_label=says_multi_label(notes),
        variant=(found.variant or PLAIN) | stem_pool_in(notes),
        is_regression=config.get("problem_type") == "regression",
    )


def _is_timms(config: Json) -> bool:
    if "architecture" not in config:
        return False
    is_known = config.keys() & {"label_names", "num_classes"} and any(
        family.variant_named(str(config["architecture"])) is not None for family in FAMILIES
    )
    return (
        bool(is_known)
        or "pretrained_cfg" in config
        or "input_size" in config
        or config.get("model_type") == "timm_wrapper"
    )


def misfit(config: Json, found: Recognised) -> str:
    """Why this config.json cannot belong to the network that was found. Empty if it fits."""
    lists = (config.get(key) for key in ("id2label", "label_names", "labels"))
    count = next((len(each) for each in lists if each and isinstance(each, list | dict)), config.get("num_classes"))
    parameters, kind = found.graph.parameters, config.get("model_type")
    if _is_timms(config):
        kind = str(config["architecture"])
        fits = any(family.name == found.family and family.variant_named(kind) is not None for family in FAMILIES)
        fits = fits and bool(re.fullmatch(found.architectures, kind))
        if fits and kind in MODELS and not config.get("model_args"):
            fits = _filters(MODELS[kind].spec.graph(0).parameters) == _filters(parameters)
    elif kind in _DETECTORS:
        return "it is a detector's" if found.classes else ""
    else:
        blocks = {block[0] for name in parameters if (block := _BLOCK.match(name))}
        depths = listed(config.get("depths", []), int, "depths")
        fits = kind in (found.family, f"{found.family}v2") and sum(depths) in (0, len(blocks))
    if not fits:
        return f"it describes another network, {kind}" if kind else "it describes no network"
    if count and found.classes and count != found.classes and (count, found.classes) != (2, 1):
        return f"it is for {count} classes, not {found.classes}"
    return ""


def _filters(parameters: Mapping[str, Shape]) -> list[int]:
    """Each convolution's output channels, sorted, without a classifier that is stored as a convolution."""
    return sorted(shape[0] for name, shape in parameters.items() if len(shape) == 4 and name != "head.fc.weight")


def _require_settings(given: Mapping[str, Any], needed: Mapping[str, Any]) -> None:
    for key, value in needed.items():
        if given.get(key) not in (None, value):
            raise ModelError(
                f"its config sets {key} to {given[key]!r}, and resrun runs only {value!r}. To run it, {THROUGH_ONNX}"
            )


def _colour(value: object, what: str, channels: int) -> tuple[float, ...]:
    """A mean or a deviation, given for each channel or once for all."""
    values = [number(item, what) for item in (value if isinstance(value, list) else [value])]
    if len(values) not in (1, 3, channels):
        raise ModelError(f"{what} must have {channels} values, not {len(values)}")
    return tuple(values)


def _statistics(means: object, deviations: object, channels: int, prefix: str = "") -> dict[str, Any]:
    mean, std = _colour(means, f"{prefix}mean", channels), _colour(deviations, f"{prefix}std", channels)
    count = max(len(mean), len(std), 3 if channels == 3 else 1)
    return {"mean": mean * (count // len(mean)), "std": std * (count // len(std))}


def _with_activation(family: Family, variant: Variant, activation: object) -> Variant:
    if activation is None:
        return variant
    if activation not in family.activations:
        raise ModelError(
            f"its config sets act_layer to {activation!r}, which resrun does not build. To run it, {THROUGH_ONNX}"
        )
    return variant - {"silu"} if activation == family.activation else variant | {"silu"}


def _timm_network(architecture: object) -> tuple[Family, Variant]:
    for family in FAMILIES:
        if (variant := family.variant_named(typed(architecture, str, "architecture"))) is not None:
            return family, variant
    raise ModelError(f"its architecture is {architecture}. {SUPPORTED}")


def _timm_config(config: Json) -> Config:
    family, variant = _timm_network(config["architecture"])
    arguments = typed(config.get("model_args") or {}, dict, "model_args")
    _require_settings(config, _TIMM_SETTINGS | {"act_layer": family.activation or None})
    _require_settings(arguments, _TIMM_SETTINGS)
    hidden = [key for key in ("avg_down", "stem_type") if key in arguments]
    if hidden and config["architecture"].startswith("resnetv2"):  # whose tensors do not show these
        raise ModelError(f"its config sets {hidden[0]}, which a ResNetV2 does not show. To run it, {THROUGH_ONNX}")
    for key, value in arguments.items():
        if (value or key == "pad_type") and key not in (*_TIMM_SETTINGS, *_TIMM_FREE_SETTINGS, *STEM_POOL_KEYS):
            raise ModelError(f"its config sets {key} to {value!r}. {SUPPORTED}")
    pretrained = typed(config.get("pretrained_cfg", config), dict, "pretrained_cfg")  # early configs are flat
    licence = pretrained.get("license")
    return Config(
        timm_preprocessing(pretrained) if config.keys() & {"pretrained_cfg", "input_size", "mean"} else None,
        timm_classes(pretrained | config),
        licence if isinstance(licence, str) else None,
        variant=_with_activation(family, variant, arguments.get("act_layer")),
    )


def timm_preprocessing(settings: Json) -> Preprocessing:
    """timm's evaluation transform, with its defaults."""
    shape = listed(settings.get("input_size", [3, 224, 224]), int, "input_size")
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ModelError(f"its input_size is {list(shape)}, and resrun makes square inputs")
    mode = typed(settings.get("crop_mode") or "center", str, "crop_mode")
    preprocessing = Preprocessing(
        size=shape[1],
        resize=resize_before_crop(
            int(number(shape[1], "the image size", 1)), settings.get("crop_pct") or TIMM_CROP_PCT
        ),
        fit=_TIMM_FITS.get(mode, mode),
        interpolation=settings.get("interpolation") or "bicubic",
        **_statistics(
            settings.get("mean", list(Preprocessing.mean)), settings.get("std", list(Preprocessing.std)), shape[0]
        ),
    )
    crops_nothing = mode == "squash" and preprocessing.resize == preprocessing.size
    return replace(preprocessing, fit="squash") if crops_nothing else preprocessing


def timm_classes(config: Json) -> tuple[str, ...] | None:
    labels = config.get("label_names") or config.get("labels")
    if wrappers := config.get("id2label"):  # transformers leaves the pretrained model's label_names beside its own
        is_placeholder = all(name == f"LABEL_{index}" for index, name in enumerate(_by_index(wrappers, "id2label")))
        labels = labels if labels and is_placeholder and len(labels) == len(wrappers) else wrappers
    if not labels:
        return None
    names = _by_index(labels, "label_names") if isinstance(labels, dict) else listed(labels, str, "label_names")
    descriptions = typed(config.get("label_descriptions") or {}, dict, "label_descriptions")
    return tuple(  # a WordNet id tells a reader nothing
        typed(descriptions.get(name, name), str, "a label's description") if re.fullmatch(r"n\d{8}", name) else name
        for name in names
    )


def _by_index(labels: object, what: str) -> tuple[str, ...]:
    names = typed(labels, dict, what)
    return tuple(typed(names.get(str(index)), str, f"entry {index} of {what}") for index in range(len(names)))


def _transformers_variant(config: Json) -> Variant:
    if not isinstance(kind := config.get("model_type"), str) or kind not in _TRANSFORMERS_SETTINGS:
        raise ModelError(
            f"its model type is {kind}. Of transformers' classifiers, resrun builds "
            f"{', '.join(_TRANSFORMERS_SETTINGS)}. To run another, {THROUGH_ONNX}"
        )
    _require_settings(config, _TRANSFORMERS_SETTINGS[kind])
    return frozenset(["early-stride"]) if config.get("downsample_in_bottleneck") else PLAIN


def _detector_config(config: Json, load: Callable[[str], Json | None]) -> Config:
    """The config of a detector's backbone, which is all that runs. Images get a classifier's size."""
    backbone = typed(config.get("backbone_config") or {}, dict, "backbone_config")
    for settings in config, backbone, typed(config.get("backbone_kwargs") or {}, dict, "backbone_kwargs"):
        _require_settings(settings, {"dilation": False, "output_stride": 32})
    if backbone.get("model_type", "timm_backbone") == "timm_backbone":
        name = typed(backbone.get("backbone") or config.get("backbone") or "resnet50", str, "backbone")
        variant = _timm_network(name.removeprefix("timm/").partition(".")[0])[1]
    else:
        variant = _transformers_variant(backbone)
    processor = load("preprocessor_config.json") or {}
    mean = processor.get("image_mean", list(Preprocessing.mean))
    std = processor.get("image_std", list(Preprocessing.std))
    return Config(Preprocessing(**_statistics(mean, std, 3, "image_")), variant=variant)


def _transformers_config(config: Json, load: Callable[[str], Json | None]) -> Config:
    variant = _transformers_variant(config)
    processor, channels = load("preprocessor_config.json"), typed(config.get("num_channels", 3), int, "num_channels")
    return Config(
        None if processor is None else _transformers_preprocessing(processor, channels),
        _by_index(config["id2label"], "id2label") if config.get("id2label") else None,
        variant=variant,
    )


def _transformers_preprocessing(processor: Json, channels: int) -> Preprocessing:
    """ConvNextImageProcessor, which transformers pairs with all of these families, with its defaults."""
    kind = str(processor.get("image_processor_type") or processor.get("feature_extractor_type") or "ConvNext")
    if not kind.startswith("ConvNext"):
        raise ModelError(f"its image processor is {kind}, and resrun follows only ConvNextImageProcessor")
    _require_settings(processor, _PROCESSOR_SETTINGS)
    has_colours = any(
        isinstance(each := processor.get(key), list) and len(each) == 3 for key in ("image_mean", "image_std")
    )
    return processor_preprocessing(processor, 3 if has_colours else channels)  # which a grey stem then averages
