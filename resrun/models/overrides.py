"""What a user says about a model whose file does not: its class names, its preprocessing and its variant."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

from resrun.data.class_names import NamesFile, read_names_file
from resrun.data.images.preprocessing import MAX_SIZE, Preprocessing
from resrun.errors import ShapeError, UsageError, checked_count, checked_number
from resrun.models.families.variant import Variant, variant_of
from resrun.models.network import Network, as_features, two_classes, with_sigmoids
from resrun.models.tasks.sigmoid import BINARY

log = logging.getLogger("resrun")

ClassNames = str | os.PathLike[str] | Iterable[str]

SCORES = "logits", "probabilities"
LARGEST_DEVIATION = 10  # pixels from 0 to 1 never have one near this, and those from 0 to 255 have about 58
_OF_OWN_LAYERS = "custom", "custom-int8"  # `resrun.create` was told that their outputs are classes


@dataclass(frozen=True)
class Overrides:
    """The user's settings. Each one that is given replaces the model's own."""

    classes: tuple[str, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: int | None = None
    image_size: int | None = None
    fit: str | None = None
    bgr: bool = False
    multi_label: bool = False
    variant: Variant | None = None
    interpolation: str | None = None
    white_level: float | None = None
    scores: str | None = None  # one of SCORES
    class_numbers: tuple[int, ...] = ()  # of `classes`, if their file states them

    @classmethod
    def of(cls, class_names: ClassNames | None = None, **options: Any) -> "Overrides":
        """From the arguments of `resrun.load`, or the text of the commands' options."""
        if options.get("scores") not in (None, *SCORES):
            raise UsageError(f"scores must be {' or '.join(SCORES)}, not {options['scores']!r}")
        parsers: dict[str, Callable[[Any], Any]] = {
            "mean": partial(_per_channel, "mean", most=1),
            "std": partial(_per_channel, "std", most=LARGEST_DEVIATION),
            "resize": partial(checked_count, "resize"),
            "image_size": partial(checked_count, "image_size", most=MAX_SIZE),
            "white_level": partial(checked_number, "white_level"),
            "variant": variant_of,
            "bgr": bool,
            "multi_label": bool,
        }
        options = {name: value for name, value in options.items() if value is not None}
        options |= {name: parse(options[name]) for name, parse in parsers.items() if name in options}
        names, numbers = (None, ()) if class_names is None else _class_names(class_names)
        return cls(names, class_numbers=numbers, **options)

    def refuse_variant(self) -> None:
        """Raise if a variant was given. For model files that describe their own graph."""
        if self.variant is not None:
            raise UsageError("this model describes its own layers, so it takes no variant")

    def preprocessing(self, own: Preprocessing) -> Preprocessing:
        given = {"resize": self.resize, "interpolation": self.interpolation, "white_level": self.white_level}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        changes["bgr"] = own.bgr or self.bgr
        for name, values in ("mean", self.mean), ("std", self.std):
            if values and len(values) not in (1, len(own.mean)):
                raise UsageError(
                    f"{name} has {len(values)} numbers, but the model's images have {len(own.mean)} channel(s)"
                )
            changes |= {name: values * (len(own.mean) // len(values))} if values else {}
        return replace(own.adjusted(self.image_size), **changes).adjusted(fit=self.fit)

    def applied_to(self, network: Network) -> Network:
        network = with_sigmoids(network) if self.multi_label else network
        if network.doubt and network.doubt.head and (self.multi_label or self.scores):
            network = replace(network, doubt=None)
        if names := self.classes:
            network.require_classifier()
            names = two_classes(*names) if network.task == BINARY and len(names) == 1 else names
            if len(names) != len(network.classes):
                raise UsageError(
                    f"there are {len(names)} class names, but the model has {len(network.classes)} classes"
                )
            by_number = dict(zip(map(str, self.class_numbers), names, strict=False))
            if by_number.keys() == set(network.classes):  # folders named by number, which ImageFolder sorts as text
                names = tuple(by_number[number] for number in network.classes)
            network = replace(network, classes=names, integer_labels=False)
        elif network.classes and network.may_be_backbone and network.name not in _OF_OWN_LAYERS:
            network = as_features(network, "its last layer is no classifier's", self.scores)
        preprocessing = self.preprocessing(network.preprocessing)
        if preprocessing.interpolation != (own := network.preprocessing.interpolation):
            log.info("Images are resized with %s interpolation, in place of %s.", preprocessing.interpolation, own)
        if size := self.image_size:
            try:
                network.graph.shapes_for(preprocessing.shape)
            except ShapeError as error:
                raise ShapeError(f"the model does not take images of {size}x{size}: {error}") from None
        # A first white level changes no image that the model could read without one.
        white_level = network.preprocessing.white_level or preprocessing.white_level
        ood = network.ood if preprocessing == replace(network.preprocessing, white_level=white_level) else None
        return replace(network, preprocessing=preprocessing, ood=ood)

    def log_assumed(self, label: str, assumed: Preprocessing) -> None:
        """Say what a model that carries no preprocessing gets. Values that do not fit are refused later."""
        sized = assumed.adjusted(self.image_size)
        mean, std = (", ".join(map("{:g}".format, given or ())) for given in (self.mean, self.std))
        statistics = f"mean {mean or 'as in ImageNet'}, deviation {std or 'as in ImageNet'}"
        usual = "ImageNet's mean and deviation" + (", of grey pictures" if len(assumed.mean) == 1 else "")
        log.info(
            "%s carries no preprocessing, so it gets torchvision's%s: %s to %d, %s %d, %s.",
            label,
            ", with the options given" if mean or std or self.resize or self.interpolation or self.fit else "",
            self.interpolation or sized.interpolation,
            self.resize or sized.resize,
            self.fit or sized.fit,
            sized.size,
            statistics if mean or std else usual,
        )


NO_OVERRIDES = Overrides()


def _per_channel(name: str, given: Any, most: float) -> tuple[float, ...]:
    try:
        if isinstance(given, str):
            given = map(float, re.split(r"[\s,]+", given.strip("[]() ")))
        values = [given] if isinstance(given, Real) else list(given)
    except (TypeError, ValueError):
        values = []
    if len(values) not in (1, 3):
        raise UsageError(f"{name} must be one number, or one each for red, green and blue, as in 0.5,0.5,0.5")
    numbers = tuple(checked_number(name, value) for value in values)
    if max(numbers) > most:
        raise UsageError(f"{name} is for pixels from 0 to 1, so divide these by 255: {', '.join(map(str, numbers))}")
    return numbers


def _class_names(given: Any) -> NamesFile:
    if isinstance(given, str | os.PathLike):
        return read_names_file(os.path.expanduser(given))
    is_ordered = isinstance(given, Sequence) or hasattr(given, "tolist")  # a set is not, and a dict may map either way
    names = tuple(given) if is_ordered and isinstance(given, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("class_names must be a list of names, or the path of a text file with a name on each line")
    return NamesFile(tuple(map(str, names)))
