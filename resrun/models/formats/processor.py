"""The preprocessing of any of transformers' image processors for classifiers."""

import re
from typing import Any

from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import ModelError
from resrun.graph.serialize import number, typed

_PILLOW_FILTERS = dict(enumerate(("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")))
_SQUASH_FROM = 384  # from this size up, ConvNeXt's processor squashes instead of cropping
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CROPS = {"do_center_crop": True, "is_short_side": True}
# What a config may leave out. `is_short_side` says that a lone number as the size is not both sides'.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ConvNext": _HALVES | {"size": _SQUASH_FROM, "crop_pct": 0.875, "is_short_side": True},
    "ViT": _HALVES | {"size": 224, "resample": 2},
    "DeiT": _HALVES | {"size": 256, "do_center_crop": True},
    "MobileNetV1": _HALVES | _CROPS | {"size": 256, "resample": 2},
    "MobileNetV2": _HALVES | _CROPS | {"size": 256, "resample": 2},
    "MobileViT": _CROPS | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "EfficientNet": _HALVES | {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _CROPS | {"crop_pct": 0.875},
    "PoolFormer": _CROPS | {"crop_pct": 0.9},
    "Bit": _CROPS,
    "CLIP": _CROPS,
}


def processor_preprocessing(processor: dict[str, Any], channels: int) -> Preprocessing:
    """The Preprocessing that the contents of a preprocessor_config.json describe."""
    kind = str(processor.get("image_processor_type") or processor.get("feature_extractor_type") or "ConvNext")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", kind)
    settings = _DEFAULTS.get(kind, {}) | {key: value for key, value in processor.items() if value is not None}
    if settings.get("do_pad") or not settings.get("do_resize", True):
        raise ModelError("it pads the pictures, or does not resize them")
    resample = typed(settings.get("resample", 3), int, "resample")  # bicubic in transformers 5, and always saved by 4
    return Preprocessing(
        *_geometry(kind, settings),
        _PILLOW_FILTERS.get(resample, str(resample)),
        *_mean_and_std(settings, channels),
        bgr=bool(settings.get("do_flip_channel_order")),
    )


def resize_before_crop(size: int, crop_pct: object) -> int:
    return int(size / number(crop_pct, "crop_pct", 0.25, 1))


def _side(size: object, what: str) -> int:
    sides = list(size.values()) if isinstance(size, dict) else size if isinstance(size, list) else [size]
    sides = [side for side in sides if side is not None]
    if not sides or any(side != sides[0] for side in sides):
        raise ModelError(f"its {what} is {size}, and resrun makes square inputs")
    return typed(sides[0], int, what)


def _geometry(kind: str, settings: dict[str, Any]) -> tuple[int, int, str]:
    given = settings.get("size")
    side = _side(given, "size")
    is_short_side = given.get("shortest_edge") if isinstance(given, dict) else settings.get("is_short_side")
    if kind == "ConvNext" and side >= _SQUASH_FROM:
        return side, side, "squash"
    has_share = kind in ("ConvNext", "Levit", "PoolFormer")
    resize = resize_before_crop(side, settings["crop_pct"]) if has_share else side
    size = _side(settings.get("crop_size", 224), "crop_size") if settings.get("do_center_crop") else side
    return size, resize, "crop" if is_short_side else "squash-crop" if size < resize else "squash"


def _mean_and_std(settings: dict[str, Any], channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The processor's normalisation as a mean and std for pixels from 0 to 1, with its rescaling folded in."""

    def per_channel(key: str) -> list[float]:
        value = settings.get(key)
        values = [number(item, key) for item in (value if isinstance(value, list) else [value])]
        if len(values) != channels and len(set(values)) != 1:
            raise ModelError(f"{key} must have {channels} values, not {len(values)}")
        return (values * channels)[:channels]

    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    white, shift = 255 * number(factor, "rescale_factor", 1e-9), bool(settings.get("rescale_offset"))
    mean, std = [0.0] * channels, [1.0] * channels
    if settings.get("do_normalize", True):
        mean, std = per_channel("image_mean"), per_channel("image_std")
    if settings.get("include_top"):  # EfficientNet's divides once more
        std = [first * second for first, second in zip(std, per_channel("image_std"), strict=True)]
    return tuple((each + shift) / white for each in mean), tuple(each / white for each in std)
