"""What a training script saved beside the weights: class names, settings and a config."""

import re
from collections.abc import Iterable, Mapping

from resrun.data.class_names import CLASS_KEYS, names_in, parsed

Notes = Mapping[str, object]  # by their keys, joined with dots

_PLACES = (
    *("", "meta.dataset_meta.", "meta.", "metadata.", "hyper_parameters.", "hparams."),
    *("config.", "args.", "cfg.", "opt.", "opts.", "hyper_parameters.args.", "hyper_parameters.config."),
    *("hyper_parameters.cfg.", "hyper_parameters.hparams.", "datamodule_hyper_parameters.", "data_config."),
    *(f"{top}.{part}." for top in ("config", "cfg", "hyper_parameters") for part in ("model", "data")),
    "args.model_kwargs.",
)
STEM_POOL_KEYS = "maxpool1", "maxpool", "max_pool", "use_maxpool", "use_max_pool", "no_maxpool", "no_max_pool"
_MULTI_LABEL = re.compile(r"(is_?)?multi[-_ ]?label(_classification)?", re.IGNORECASE)
_MULTI_LABEL_HEAD = re.compile(r"""['"](MultiLabel\w{0,20}|CSRACls)Head['"]""")  # OpenMMLab saves its config as text
_CONFIG_LINE = re.compile(r"""["']?(problem_type["']?: ["']?multi_label|multi_?label["']?: [Tt]rue)""")


def notes_in(saved: object, tensor_names: Iterable[str] = ()) -> Notes:
    """The values in the usual places of a checkpoint or a file's metadata, and any loss's `pos_weight`."""
    notes: dict[str, object] = {}
    for place in _PLACES:
        fields = _fields(saved)
        for step in place.split(".")[:-1]:
            fields = _fields(fields.get(step))
        notes |= {f"{place}{key}": value for key, value in fields.items() if isinstance(key, str) and "." not in key}
    inner = {id(value): _fields(value) for value in (saved, *_fields(saved).values())}
    names = (name for each in (tensor_names, *inner.values()) for name in each if isinstance(name, str))
    return notes | {name: True for name in names if name.endswith("pos_weight") and name not in notes}


def _fields(value: object) -> Mapping[object, object]:
    """An object's fields: its pickled state, its own items, or its attributes, as of an argparse Namespace."""
    choices = getattr(value, "state", None), value, getattr(value, "__dict__", None)
    return next((each for each in choices if isinstance(each, Mapping) and each), {})


def noted(notes: Notes, keys: Iterable[str]) -> dict[str, object]:
    """The values under these keys, in order of preference."""
    paths = (place + key for key in keys for place in _PLACES)
    ordered = sorted(paths, key=lambda path: _PLACES.index(path[: path.rfind(".") + 1]))
    return {path: notes[path] for path in ordered if notes.get(path) is not None}


def class_lists_in(notes: Notes) -> dict[str, object]:
    """The values whose keys say that they name the classes."""
    return {
        path: value
        for path, value in noted(notes, CLASS_KEYS).items()
        if isinstance(value, list | tuple | Mapping) or (isinstance(value, str) and value and not value.isdigit())
    }


def names_from(value: object, count: int) -> tuple[str, ...] | None:
    """The names of `count` classes, in order, or None if `value` does not name exactly those.

    `value` is a list of names, a mapping from index to name or from name to index, or the JSON
    or Python text of one of these.
    """
    found = names_in(parsed(value) if isinstance(value, str) else value)
    return found.names if found and len(found.names) == count and found.numbers in ((), tuple(range(count))) else None


def stem_pool_in(notes: Notes) -> frozenset[str]:
    """The variant, "max-pool" or "no-max-pool", that a setting such as `maxpool1: False` implies."""
    flags = {key: value for key, value in noted(notes, STEM_POOL_KEYS).items() if isinstance(value, bool)}
    words = ["max-pool" if value != ("no_max" in key) else "no-max-pool" for key, value in flags.items()]
    return frozenset(words[:1])


def says_multi_label(notes: Notes) -> bool:
    return any(_is_multi_label(path.rpartition(".")[2].lower(), value) for path, value in notes.items())


def says_regression(notes: Notes) -> bool:
    tasks = noted(notes, ("problem_type", "task", "task_type")).values()
    return any(isinstance(task, str) and task.lower() == "regression" for task in tasks)


def pos_weights_in(notes: Notes) -> list[str]:
    """The keys of a BCE loss's `pos_weight`, except timm's: it trains single-label models with that loss."""
    keys = (key for key, value in notes.items() if key.endswith("pos_weight") and value is not None)
    return [key for key in keys if notes[key] is not False and key != "args.bce_pos_weight"]


def _is_multi_label(key: str, value: object) -> bool:
    if _MULTI_LABEL.fullmatch(key):
        return isinstance(value, int | str) and value in (True, "1", "true", "True")
    if key in ("cfg", "config") and isinstance(value, str):
        return bool(_MULTI_LABEL_HEAD.search(value) or _CONFIG_LINE.search(value))
    return (
        key in ("problem_type", "task", "task_type") and isinstance(value, str) and bool(_MULTI_LABEL.fullmatch(value))
    )
