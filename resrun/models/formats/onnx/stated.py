"""What a file's metadata says of its images and its outputs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from resrun.data.class_names import parsed
from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import UsageError
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.pixel_range import BYTES, SIGNED, UNIT, PixelRange
from resrun.models.notes import says_multi_label

_NOMINAL_RANGES = {
    "nominalrange_0_255": BYTES,
    "normalized_0_1": UNIT,
    "normalized_1_1": SIGNED,
    "nominalrange_16_235": PixelRange("pixels from 16 to 235", (-16 / 219,), (1 / 219,)),
}
_BLUE_FIRST = {"gray8": False, "rgb8": False, "rgba8": False, "bgr8": True, "bgra8": True}
_STATISTICS = "{}", "image_{}", "img_{}", "input_{}", "norm_{}", "normalize_{}"
_LONGEST = 200  # characters of a setting
_SIZES = "imgsz", "image_size", "img_size", "input_size", "customvision.preprocess.targetheight"


@dataclass(frozen=True)
class Stated:
    """What a file's metadata or configs state. None or an empty value means that `source` does not say."""

    source: str = ""
    geometry: Preprocessing | None = None  # for its size, resize, fit and interpolation
    pixels: PixelRange | None = None
    is_of_input: bool = False  # `pixels` describes the graph's input itself, not the result of its first ops
    bgr: bool | None = None
    fault: str = ""  # why its preprocessing cannot be followed
    channels: int | None = None
    classes: tuple[str, ...] = ()
    class_count: int | None = None
    multi_label: bool = False
    is_regression: bool = False
    licence: str = ""
    min_probability: float | None = None
    thresholds: tuple[float, ...] = ()
    white_level: float | None = None

    def over(self, other: "Stated") -> "Stated":
        """These statements, with any that are missing taken from `other`."""
        own = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        return replace(replace(other, **own), source=" and ".join(filter(None, (self.source, other.source))))


def read_metadata(metadata: Mapping[str, str]) -> Stated:
    values = {key.lower(): text.strip() for key, text in metadata.items()}
    stated = _of_images(values).over(read_settings({key: parsed(text[:_LONGEST]) for key, text in values.items()}))
    size = stated.geometry.size if stated.geometry else Preprocessing.size
    if values.get("author") == "Ultralytics" and values.get("task") == "classify":
        stated = replace(stated, geometry=Preprocessing(size, size), pixels=UNIT)
    elif values.keys() == {"stride", "names"}:  # YOLOv5's, which normalises as for ImageNet
        stated = replace(stated, geometry=Preprocessing(size, size))
    elif values.get("customvision.preprocess.resizemethod") == "Stretch":
        stated = replace(stated, geometry=Preprocessing(size, size, "squash"))
    elif values.get("customvision.preprocess.cropmethod") == "FullImageShorterSide":
        stated = replace(stated, geometry=Preprocessing(size, size))
    source = "its metadata" if stated != Stated() else ""
    return replace(stated, source=source, multi_label=says_multi_label(metadata), licence=values.get("license", ""))


def _of_images(values: Mapping[str, str]) -> Stated:
    """Read ONNX's standard Image.* metadata keys, whose names and values are case-insensitive."""
    known: dict[str, Any] = {
        "Image.BitmapPixelFormat": _BLUE_FIRST,
        "Image.NominalPixelRange": _NOMINAL_RANGES,
        "Image.ColorSpaceGamma": ("srgb",),
    }
    given = [values.get(key.lower(), "").lower() for key in known]
    faults = (
        f"its metadata sets {key} to {shown(values[key.lower()])}, and resrun makes no such pixels"
        for (key, choices), value in zip(known.items(), given, strict=True)
        if value and value not in choices
    )
    pixels = _NOMINAL_RANGES.get(given[1])
    return Stated(pixels=pixels, is_of_input=bool(pixels), bgr=_BLUE_FIRST.get(given[0]), fault=next(faults, ""))


def read_settings(settings: Mapping[str, object]) -> Stated:
    """The size, mean and deviation that a script saved under the usual keys."""
    stated = Stated()
    for size in (settings[key] for key in _SIZES if key in settings):
        sides = size[-2:] if isinstance(size, list | tuple) else [size]
        with suppress(UsageError):  # it is no image's size
            if sides and type(sides[0]) is int and sides[0] == sides[-1]:
                stated = Stated(geometry=Preprocessing().adjusted(sides[0]))
                break
    for mean_key, std_key in ((key.format("mean"), key.format("std")) for key in _STATISTICS):
        if settings.get(mean_key) is not None and settings.get(std_key) is not None:
            mean, std = _shares(settings[mean_key]), _shares(settings[std_key])
            if mean and std and all(std):
                return replace(stated, pixels=PixelRange(f"pixels with its {mean_key} and {std_key}", mean, std))
            return replace(stated, fault=f"its {mean_key} and {std_key} are not numbers from 0 to 1 for each channel")
    return stated


def _shares(value: object) -> tuple[float, ...]:
    items: Any = value if isinstance(value, list | tuple) else [value]
    is_fit = len(items) in (1, 3) and all(isinstance(item, int | float) and 0 <= item <= 1 for item in items)
    return tuple(map(float, items)) if is_fit else ()
