"""`evaluate --against`: which answers a model has fixed and broken, compared with another."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from resrun.data.lists.dataset import plain_label
from resrun.data.lists.labels import spelling_key
from resrun.data.lists.problems import quoted_list
from resrun.engine.backend import Array
from resrun.errors import ImageError, ModelError
from resrun.evaluation.samples import Samples
from resrun.evaluation.unseen import without_trained
from resrun.models.network import Network
from resrun.models.results import ChangedAnswer, Changes, ClassChange
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for

BYTES_PER_IMAGE = 400  # its path, and the old model's answer


class Difference(NamedTuple):
    """How one image's answer differs from the old model's."""

    before: str
    change: Literal["fixed", "broken"] | None  # of the whole answer
    fixed: tuple[int, ...]  # the classes under which it counts as fixed
    broken: tuple[int, ...]


def old_predictor(old: Session, images: int, options: ImageOptions | None = None) -> Predictor:
    old.reserve("comparison", BYTES_PER_IMAGE * images)
    return Predictor(old, options, old.network.scoring_graph.outputs[0])


class Comparison:
    """A scoring listener for `network`, which first needs the answers of the `old` one: see `run_old`.

    Classes are matched by name. A multi-label answer is right if its whole set of classes is.
    """

    def __init__(self, network: Network, old: Network, name: str) -> None:
        old.require_scores()
        if old.task.multi_label != network.task.multi_label:
            raise ModelError(f"{name} cannot be compared with this model, since only one of them is multi-label")
        self._network, self._name, self._names = network, name, (*network.classes, *old.classes)
        self._index_of = _matched_classes(old, network)
        if min(self._index_of) >= len(network.classes):
            raise ModelError(
                f"{name} has none of this model's classes: it has {quoted_list(old.classes)}. "
                "To name its classes, run resrun export with --class-names"
            )
        self._before: dict[str, tuple[int, ...]] = {}
        self._answers: list[ChangedAnswer] = []
        self._images, self._fixed, self._broken = Counter[int](), Counter[int](), Counter[int]()
        self._compared = self._right_before = 0

    def run_old(
        self, old: Session, samples: Samples, include_trained: bool, exact_jpeg: bool, observer: Observer
    ) -> Samples:
        """Get the old model's answers. Returns the samples to score: by default, those that it was not trained on."""
        network = old.network
        if not include_trained:
            samples = without_trained(samples, network, old.runtime.threads, observer, self._name)
        options = ImageOptions(preprocessing_for(old, samples.paths), exact_jpeg)
        outcomes = old_predictor(old, len(samples), options).map(samples.paths)
        for path, logits in observer.over(f"running {self._name}", outcomes, len(samples)):
            if not isinstance(logits, ImageError):
                self._before[str(path)] = tuple(self._index_of[index] for index in _decision(network, logits))
        old.reserve("comparison", 0)
        old.release()
        return samples

    def __call__(self, path: str, label: Any, logits: Array) -> None:
        if path not in self._before:
            return
        true, before, after = self._sets(path, label, logits)
        self._compared, self._right_before = self._compared + 1, self._right_before + (before == true)
        self._images.update(true)
        if change := _change(true, before, after):
            self._answers.append(
                ChangedAnswer(path, self._joined(true), self._joined(before), self._joined(after), change)
            )
        if difference := self._difference(true, before, after):
            self._fixed.update(difference.fixed)
            self._broken.update(difference.broken)

    def difference(self, path: str, label: Any, logits: Array) -> Difference | None:
        """None if nothing was fixed or broken in this image."""
        return self._difference(*self._sets(path, label, logits)) if path in self._before else None

    def _difference(self, true: set[int], before: set[int], after: set[int]) -> Difference | None:
        change, changed = _change(true, before, after), before ^ after
        if self._network.task.multi_label:
            changed = {index for index in changed if index < len(self._network.classes)}
        else:
            changed &= true
        fixed, broken = tuple(changed - (after ^ true)), tuple(changed & (after ^ true))
        return Difference(self._joined(before), change, fixed, broken) if change or changed else None

    def cells(self, path: str, label: Any, logits: Array) -> tuple[str, str]:
        """An image's old answer and its change, for a CSV."""
        if path not in self._before:
            return "", ""
        true, before, after = self._sets(path, label, logits)
        return self._joined(before), _change(true, before, after) or ""

    def _sets(self, path: str, label: Any, logits: Array) -> tuple[set[int], set[int], set[int]]:
        """The true classes, the old model's, and the new one's."""
        return set(self._network.task.classes_in(label)), set(self._before[path]), set(_decision(self._network, logits))

    def _joined(self, indices: Collection[int]) -> str:
        return "|".join(self._names[index] for index in sorted(indices))

    def changes(self) -> Changes:
        fixed = sum(each.change == "fixed" for each in self._answers)
        broken, images = len(self._answers) - fixed, max(1, self._compared)
        classes = tuple(
            ClassChange(index, self._names[index], self._images[index], self._fixed[index], self._broken[index])
            for index in sorted(self._images | self._fixed | self._broken)
        )
        shares = self._right_before / images, (self._right_before + fixed - broken) / images
        return Changes(self._name, *shares, fixed, broken, mcnemar(fixed, broken), classes, tuple(self._answers))


def mcnemar(fixed: int, broken: int) -> float:
    """McNemar's exact test: the probability of so uneven a split between two equally good models."""
    count = fixed + broken
    whole = math.lgamma(count + 1) - count * math.log(2)
    logs = (whole - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(min(fixed, broken) + 1))
    return min(1.0, 2 * math.fsum(map(math.exp, logs)))


def _decision(network: Network, logits: Array) -> list[int]:
    return network.task.decision(network.task.probabilities(logits), network.thresholds)


def _change(true: set[int], before: set[int], after: set[int]) -> Literal["fixed", "broken"] | None:
    return "fixed" if after == true != before else "broken" if before == true != after else None


def _matched_classes(old: Network, new: Network) -> list[int]:
    """Each old class's index in the new model. One that the new model lacks gets an index past its classes."""
    if old.classes == new.classes:
        return list(range(len(old.classes)))
    by_number = old.integer_labels != new.integer_labels  # one of them has given names to the list's integers

    def keys(network: Network) -> list[str]:
        names = map(str, network.label_numbers) if by_number and network.label_numbers else network.classes
        return [spelling_key(plain_label(name)) for name in names]

    index_of = {key: index for index, key in enumerate(keys(new))}
    return [index_of.get(key, len(new.classes) + index) for index, key in enumerate(keys(old))]
