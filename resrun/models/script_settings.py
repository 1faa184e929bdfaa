"""What the arguments that a training script saved in a checkpoint say of its network and its preprocessing."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from resrun.data.class_names import parsed
from resrun.data.images.preprocessing import INTERPOLATIONS, Preprocessing
from resrun.errors import ModelError
from resrun.graph.head import Head
from resrun.graph.layer_ops import GroupNorm, LayerNorm
from resrun.graph.ops import BatchNorm, Conv
from resrun.models.families.family import Recognised
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.table import FAMILIES
from resrun.models.families.variant import Variant
from resrun.models.formats.configs import TIMM_CROP_PCT, Json, timm_preprocessing
from resrun.models.formats.processor import resize_before_crop
from resrun.models.formats.torch.pickles import Call
from resrun.models.notes import Notes, noted, stem_pool_in
from resrun.models.overrides import Overrides

_ARCHITECTURES = "arch", "architecture", "model_name", "model", "backbone", "backbone_name", "encoder_name", "net"
_USUAL_LAYERS: dict[str, tuple[object, ...]] = {
    "gp": ("avg", "fast", "fastavg"),
    "global_pool": ("avg", "fast", "fastavg", True),
    "output_stride": (32,),
    "aa_layer": ("avg", "blur"),
}
_VARIANT_WORDS = {"act_layer": {"silu": "silu", "swish": "silu"}, "aa_layer": {"avg": "avg-pool", "blur": "blur-pool"}}
_CAFFE_STYLE = re.compile(r"""style['"]?\s*[=:]\s*['"]caffe""")  # OpenMMLab saves its config as text

# In order of preference, since a script may evaluate at another size than it trains at.
_CROPS = ("val_crop_size", "test_crop_size", "eval_crop_size"), ("crop_size",)
_SIZES = "input_size", "img_size", "image_size", "im_size", "imgsz", "resolution"
_RESIZES = ("val_resize_size", "test_resize_size", "eval_resize_size"), ("resize_size", "resize")
_FITS = {"center": "crop", "squash": "squash-crop", "border": "border"}
_IMAGE_SIDES = range(16, 1025)
_STATISTICS = "{}", "img_{}", "image_{}", "norm_{}", "normalize_{}", "pixel_{}", "data_{}"
_IMAGENET_BYTES = 123.675, 116.28, 103.53


def architectures_in(notes: Notes) -> list[tuple[str, str]]:
    return [(f"its {key}", name) for key, name in noted(notes, _ARCHITECTURES).items() if isinstance(name, str)]


def variant_in(notes: Notes) -> Variant:
    words = {
        choices[value]
        for key, choices in _VARIANT_WORDS.items()
        for value in noted(notes, [key]).values()
        if isinstance(value, str) and value in choices
    }
    texts = noted(notes, ("cfg", "config")).values()
    is_caffes = any(isinstance(text, str) and _CAFFE_STYLE.search(text) for text in texts)
    return stem_pool_in(notes) | words | ({"early-stride"} if is_caffes else set())


def require_stated_layers(notes: Notes, found: Recognised) -> None:
    """Raise if the notes state an activation, an eps or a padding that the graph does not have."""
    ops = [node.op for node in found.graph.nodes]
    built: dict[str, Collection[object]] = {
        "act_layer": next(family.activations for family in FAMILIES if family.name == found.family),
        "bn_eps": {op.eps for op in ops if isinstance(op, BatchNorm)},
        "norm_eps": {op.eps for op in ops if isinstance(op, BatchNorm | LayerNorm | GroupNorm)},
        "pad_type": ["same"] * any(isinstance(op, Conv) and op.window.same is not None for op in ops),
    }
    for name, values in built.items():
        for key, value in noted(notes, [name]).items():
            if value and isinstance(value, str | int | float) and value not in values:
                raise ModelError(f"its {key} is {value!r}, which resrun does not build. To run it, {THROUGH_ONNX}")


def require_usual_layers(notes: Notes) -> None:
    for name, usual in _USUAL_LAYERS.items():
        for key, value in noted(notes, [name]).items():
            if value and isinstance(value, str | int) and value not in usual:
                raise ModelError(f"its {key} is {value!r}, which resrun does not build. To run it, {THROUGH_ONNX}")
    for key, value in noted(notes, ["replace_stride_with_dilation"]).items():
        if isinstance(value, list | tuple) and any(each is True for each in value):
            raise ModelError(f"its {key} is set, which resrun does not build. To run it, {THROUGH_ONNX}")


def preprocessing_in(
    notes: Notes, usual: Preprocessing, found: Recognised, given: Overrides
) -> tuple[Preprocessing, list[str], bool]:
    """(`usual` updated from the notes, the keys that were used, whether they determine the mean and std)."""
    keys: list[str] = []
    if is_timms := "args.crop_pct" in notes and isinstance(model := notes.get("args.model"), str):
        usual = timm_preprocessing(_timm_defaults(str(model)))  # which its train.py takes for arguments that are None
        keys.append(f"timm's defaults for {model}")
        notes = {
            key: value for key, value in notes.items() if key != "args.img_size" or not notes.get("args.input_size")
        }
    stated = _with_geometry(notes, usual, found, given, keys)
    if interpolations := _interpolations(notes):
        keys.append(key := next(iter(interpolations)))
        stated = replace(stated, interpolation=interpolations[key])
    normalised = None if given.mean and given.std else _with_statistics(notes, stated, found.channels, keys)
    return normalised or stated, keys, bool(normalised or is_timms)


def _timm_defaults(model: str) -> Json:
    """A timm model's default preprocessing, from a table of timm 1.0.32's `pretrained_cfg`s. Empty if unknown."""
    rows = [line.split("\t") for line in Path(__file__).with_name("timm_defaults.tsv").read_text().splitlines()]
    name = model.rpartition("/")[2]
    for each in name, name.partition(".")[0]:
        for size, share, mode, interpolation, mean, std, names in rows:
            if each in names.split():
                statistics = {"mean": parsed(f"[{mean}]"), "std": parsed(f"[{std}]"), "interpolation": interpolation}
                return {
                    "input_size": [3, int(size), int(size)],
                    "crop_pct": float(share),
                    "crop_mode": mode,
                    **statistics,
                }
    return {}


def _plain(value: Any) -> Any:
    """A saved setting as a plain Python value, whether it was stored as an array, an enum or text."""
    if isinstance(value, Call):
        return value.arguments[0] if value.function.endswith("InterpolationMode") and value.arguments else value
    if hasattr(value, "tolist") and hasattr(value, "squeeze"):
        return value.squeeze().tolist()
    return value.value if isinstance(value, Enum) else (parsed(value) or value) if isinstance(value, str) else value


def _side(
    notes: Notes, groups: Iterable[Iterable[str]], features: int, given: int | None, option: str
) -> dict[str, int]:
    """{key: image side} from the first group of keys that states one. Raises if that group's keys disagree."""
    for keys in groups:
        sides = {}
        for key, stored in noted(notes, keys).items():
            both = value[-2:] if isinstance(value := _plain(stored), list | tuple) else [value]
            counts_features = key.endswith("input_size") and value == features
            if both and all(type(side) is int and side in _IMAGE_SIDES for side in both) and not counts_features:
                sides[key] = both
        if len({side for both in sides.values() for side in both}) > 1 and not given:
            stated = " and ".join(f"{key} is {'x'.join(map(str, both))}" for key, both in sides.items())
            raise ModelError(f"its {stated}, and resrun makes square inputs of one size. Give {option}")
        if sides:
            return {key: both[0] for key, both in list(sides.items())[:1]}
    return {}


def _with_geometry(
    notes: Notes, usual: Preprocessing, found: Recognised, given: Overrides, keys: list[str]
) -> Preprocessing:
    linear = Head(found.graph).linear
    features = found.graph.parameters[linear.inputs["weight"]][1] if linear else 0
    crop, size = (_side(notes, each, features, given.image_size, "--image-size") for each in (_CROPS, [_SIZES]))
    resize = _side(notes, _RESIZES, features, given.resize, "--resize")
    if crop and size and not resize and max(size.values()) > max(crop.values()):  # the size before the crop
        resize = size
    size = crop or size
    stated = usual.adjusted(next(iter(size.values()), None))
    shares = {key: _plain(value) for key, value in noted(notes, ("crop_pct", "eval_crop_ratio")).items()}
    shares = {key: share for key, share in shares.items() if isinstance(share, int | float) and share}
    if resize:
        ((key, side),) = resize.items()
        if not (size or given.image_size) and side > usual.size and side != usual.resize:
            raise ModelError(
                f"its {key} is {side}, and it states no crop. "
                f"Give --image-size {side} --resize {side} for none, or --image-size {usual.size} --resize {side}"
            )
        stated = replace(stated, size=min(stated.size, side), resize=side)
    elif shares:
        resize = {(key := next(iter(shares))): 0}
        stated = replace(stated, resize=resize_before_crop(stated.size, shares[key]))
    elif "args.crop_pct" in notes and size:  # timm rounds down from the share, not from the default's sizes
        share = _timm_defaults(str(notes.get("args.model"))).get("crop_pct", TIMM_CROP_PCT)
        stated = replace(stated, resize=resize_before_crop(stated.size, share))
    keys += [*size, *resize]
    for key, mode in noted(notes, ["crop_mode"]).items():
        if isinstance(mode, str) and (fit := _FITS.get(mode, stated.fit)) != stated.fit:
            keys.append(key)
            return replace(stated, fit=fit)
    return replace(stated, fit="squash-crop") if stated.fit == "squash" and stated.resize > stated.size else stated


def _interpolations(notes: Notes) -> dict[str, str]:
    stored = noted(notes, ("val_interpolation", "interpolation"))
    names = {key: name.rpartition(".")[2].lower() for key in stored if isinstance(name := _plain(stored[key]), str)}
    return {key: name for key, name in names.items() if name in INTERPOLATIONS}


def _with_statistics(notes: Notes, usual: Preprocessing, channels: int, keys: list[str]) -> Preprocessing | None:
    """`usual` with the mean and std that the notes state, or None if they state none. Raises if ambiguous."""
    stated: dict[str, tuple[str, Any]] = {}
    for word in "mean", "std":
        for key, stored in noted(notes, [each.format(word) for each in _STATISTICS]).items():
            value = _plain(stored)
            is_list = isinstance(value, list | tuple) and len(value) in (1, 3, channels)
            if is_list or isinstance(value, Call) or type(value) in (int, float):
                stated.setdefault(word, (key, value))
    (mean_key, mean), (std_key, std) = (stated.get(word, ("", getattr(usual, word))) for word in ("mean", "std"))
    is_lone = [not isinstance(value, list | tuple) for _, value in stated.values()]
    if not stated or (all(is_lone) and len(stated) == 1):
        return None
    if isinstance(mean, int | float) and isinstance(std, int | float) and not (mean > 0 and 0.2 < std / mean < 3):
        return None  # of something else, such as accuracy, noise or initial weights
    means, deviations = (_per_channel(value, channels) for value in (mean, std))
    is_score = all(is_lone) and mean_key == "mean" and channels > 1 and (mean, std) != (0.5, 0.5)
    used = list(filter(None, (mean_key, std_key)))
    if means and deviations and len(means) == len(deviations) and min(deviations) > 0 and not is_score:
        if max(*means, *deviations) <= 1 and min(means) >= 0:
            keys += used
            return replace(usual, mean=means, std=deviations)
        if len(stated) == 2 and min(means) > 1 and min(deviations) >= 1 and _shows_order(means):
            keys += used
            return with_byte_statistics(usual, means, deviations)
    own = (f"--{word} {','.join(map(str, getattr(usual, word)))}" for word in ("mean", "std"))
    raise ModelError(
        f"it has {' and '.join(used)}, but not clearly as numbers for red, green and blue. If they are its pixels', "
        f"give them as --mean and --std, for pixels from 0 to 1, with --bgr if blue is first. "
        f"If not, give {' '.join(own)}"
    )


def _per_channel(value: object, channels: int) -> tuple[float, ...]:
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float) for item in items):
        return ()
    return tuple(map(float, items)) * (channels if len(items) == 1 else 1)


def _is_imagenets(mean: Sequence[float]) -> bool:
    return len(mean) == 3 and bool(np.allclose(mean, _IMAGENET_BYTES, 0, 1.5))  # Caffe's is 123, 117, 104


def _shows_order(mean: Sequence[float]) -> bool:
    return len(set(mean)) == 1 or _is_imagenets(mean) or _is_imagenets(mean[::-1])


def with_byte_statistics(usual: Preprocessing, mean: Sequence[float], std: Sequence[float]) -> Preprocessing:
    """`usual` with a mean and std given for pixels from 0 to 255. ImageNet's mean in reverse implies BGR."""
    bgr = _is_imagenets(mean[::-1])
    means, deviations = (tuple(value / 255 for value in each[:: -1 if bgr else 1]) for each in (mean, std))
    return replace(usual, mean=means, std=deviations, bgr=bgr)
