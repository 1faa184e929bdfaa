"""The configs and the files of class names that lie beside an ONNX file."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from resrun.data.class_names import names_in, read_class_names
from resrun.data.images.preprocessing import Preprocessing
from resrun.errors import DataError, ModelError, UsageError
from resrun.graph.serialize import number, typed
from resrun.models.formats.configs import Json, timm_classes, timm_preprocessing
from resrun.models.formats.onnx.pixel_range import PixelRange
from resrun.models.formats.onnx.sidecar import PRODUCER, sidecar_path, sidecar_preprocessing
from resrun.models.formats.onnx.stated import Stated, read_settings
from resrun.models.formats.processor import processor_preprocessing
from resrun.models.notes import class_lists_in, notes_in, says_multi_label

_CONFIG, _PROCESSOR = "config.json", "preprocessor_config.json"
_MOST_BYTES = 16 << 20  # ImageNet-21k's names take under 2 MB
_NAME_SUFFIXES = ".txt", ".names", ".json", ".csv", ".tsv"
_NAME_WORDS = re.compile(r"label|class(?!if)|synset|categor|names")
_IMAGE_PATH = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp)\b", re.IGNORECASE)


def _folders(path: Path) -> list[Path]:
    """The folders to look for configs in. Hub repositories keep the model in onnx/, and the rest above it."""
    folder = path.absolute().parent
    return [path.parent, folder.parent] if folder.name.lower() == "onnx" else [path.parent]


def _read_json_object(path: Path | None) -> Json | None:
    with suppress(OSError, ValueError, RecursionError):
        if path and path.stat().st_size <= _MOST_BYTES and isinstance(contents := json.loads(path.read_bytes()), dict):
            return contents
    return None


def read_configs(path: Path) -> Stated:
    """What the config files beside an ONNX file state. Any architecture's will do, as the graph has the layers."""
    if (sidecar := read_sidecar(sidecar_path(path))) is not None:
        return replace(_of_sidecar(sidecar), source=str(sidecar_path(path)))
    paths = [
        next((folder / name for folder in _folders(path) if (folder / name).is_file()), None)
        for name in (_CONFIG, _PROCESSOR)
    ]
    config, processor = _read_json_object(paths[0]) or {}, _read_json_object(paths[1])
    try:
        if paths[1] and processor is None:
            raise ModelError("it is not a JSON object")
        stated = _stated_preprocessing(config, processor)
    except (ModelError, UsageError) as error:
        stated = Stated(fault=f"resrun cannot follow {paths[1] or paths[0]}: {error}")
    classes, licence = _class_names(config), _pretrained(config).get("license")
    count = len(classes) or config.get("num_classes") or config.get("num_labels")
    stated = replace(
        stated,
        classes=() if all(name == f"LABEL_{index}" for index, name in enumerate(classes)) else classes,
        class_count=count if isinstance(count, int) else None,
        multi_label=says_multi_label(notes_in(config)),
        is_regression=config.get("problem_type") == "regression",
        licence=licence if isinstance(licence, str) else "",
    )
    return stated if stated == Stated() else replace(stated, source=" and ".join(str(each) for each in paths if each))


def read_sidecar(path: Path) -> Json | None:
    """The contents of `path`, if resrun wrote it beside an export."""
    contents = _read_json_object(path if path.is_file() else None)
    return contents if contents and contents.get("producer") == PRODUCER else None


def _of_sidecar(sidecar: Json) -> Stated:
    """What is known of an export after another tool has dropped its metadata."""
    try:
        preprocessing = sidecar_preprocessing(sidecar)
        least = number(sidecar.get("min_probability") or 0, "min_probability", 0, 1) or None
        thresholds = [
            number(each, "a threshold", 0, 1) for each in typed(sidecar.get("thresholds") or [], list, "thresholds")
        ]
    except (ModelError, UsageError) as error:
        return Stated(fault=f"resrun cannot follow the JSON file beside it: {error}")
    classes = _class_names(sidecar)
    return replace(
        _stating(preprocessing, len(preprocessing.mean)),
        bgr=preprocessing.bgr,
        classes=classes,
        class_count=len(classes) or None,
        multi_label=says_multi_label(sidecar),
        min_probability=least,
        thresholds=tuple(thresholds),
        white_level=preprocessing.white_level,
    )


def _stating(preprocessing: Preprocessing, channels: int) -> Stated:
    pixels = PixelRange("its config's pixels", preprocessing.mean, preprocessing.std, preprocessing.bgr)
    return Stated(geometry=preprocessing, pixels=pixels, channels=channels)


def _pretrained(config: Json) -> Json:
    """timm's `pretrained_cfg`, which early configs keep at their top level."""
    settings = config.get("pretrained_cfg", config if config.keys() >= {"architecture", "input_size"} else {})
    return settings if isinstance(settings, dict) else {}


def _stated_preprocessing(config: Json, processor: Json | None) -> Stated:
    preprocessing: Preprocessing
    if processor and "data_config" in processor:  # timm's wrapper in transformers
        preprocessing = timm_preprocessing(typed(processor["data_config"], dict, "data_config"))
    elif processor:
        preprocessing = processor_preprocessing(processor, 1 if config.get("num_channels") == 1 else 3)
    elif pretrained := _pretrained(config):
        preprocessing = timm_preprocessing(pretrained)
    else:
        return read_settings(config)
    channels = config.get("num_channels")
    return _stating(preprocessing, channels if channels in (1, 3) else len(preprocessing.mean))


def _class_names(config: Json) -> tuple[str, ...]:
    with suppress(ModelError):
        if _pretrained(config) and (classes := timm_classes(_pretrained(config) | config)):
            return classes
    found = (names_in(value) for value in class_lists_in(notes_in(config)).values())
    return next((each.names for each in found if each), ())


def misfit(configs: Stated, channels: int, side: int | None, width: int | None) -> str:
    """Why the configs cannot be this network's, or "". `width` is the number of outputs, None for features."""
    counts = (1, 2) if width == 1 else (width,)
    if configs.class_count and width and configs.class_count not in counts:
        return f"it is for {configs.class_count} classes, not {width}"
    if configs.class_count in counts and configs.class_count:  # a network is often exported at another size
        return ""
    if configs.channels not in (None, channels):
        return f"it is for {configs.channels} channel(s), not {channels}"
    if configs.geometry and side not in (None, configs.geometry.size):
        return f"it is for images of {configs.geometry.size} pixels, not {side}"
    return ""


def names_beside(path: Path, counts: tuple[int, ...]) -> dict[tuple[str, ...], Path]:
    """Class-name lists beside the model whose length is in `counts`, with their files. Those named after it win."""
    for folder in _folders(path):
        found: dict[Path, tuple[str, ...]] = {}
        for file in sorted(each for suffix in _NAME_SUFFIXES for each in folder.glob(f"*{suffix}")):
            if (file.stem == path.stem or _NAME_WORDS.search(file.stem.lower())) and _may_be_named_for(file, path):
                with suppress(DataError, OSError):
                    names = read_class_names(str(file)) if file.is_file() and file.stat().st_size <= _MOST_BYTES else ()
                    if len(names) in counts and not any(map(_IMAGE_PATH.search, names)):  # not an image list
                        found[file] = names
        if found := {file: names for file, names in found.items() if file.stem.startswith(path.stem)} or found:
            return {names: file for file, names in found.items()}
    return {}


def _may_be_named_for(file: Path, path: Path) -> bool:
    """False if `file` is named after another model in the folder, as flowers_labels.txt is beside birds.onnx."""
    others = (each.stem for each in path.parent.glob("*.onnx") if not path.stem.startswith(each.stem))
    return not any(re.match(rf"{re.escape(stem)}[-_.]", file.name) for stem in others)
