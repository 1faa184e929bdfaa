"""Feature replay: fitting a head with more classes, without the old classes' images.

The layers below the head stay fixed, so the model's OOD statistics still describe the old classes' features. Samples
from those Gaussians, labelled by the old head, stand in for the images (as in SLCA, Zhang et al., arXiv:2303.05118).
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from resrun.engine.backend import Array
from resrun.evaluation.features import FeatureFile, feature_file
from resrun.evaluation.ood import LEAST_IMAGES, distances_of, with_threshold
from resrun.evaluation.regression import PENALTY, Regression
from resrun.evaluation.samples import Samples
from resrun.models.network import Network
from resrun.models.ood import OodStatistics, unit_rows
from resrun.models.tasks.label_sets import chosen_by, sigmoid
from resrun.models.tasks.task import Labels
from resrun.training.head import Fitter, weight_and_bias
from resrun.training.recipe import Recipe, Stream, random_for

SAMPLES_PER_CLASS, LEAST_PER_CLASS, MOST_SAMPLES = 100, 10, 20_000
# Training images lie closer to their class's mean than new photos do, and so do the samples. To make up for that, they
# count as more images than the model was trained on, within limits that are multiples of a new class's images.
OLD_IMAGE_WEIGHT, OLD_CLASS_LIMITS = 2, (2, 6)


def sampled_features(ood: OodStatistics, norms: Array, random: np.random.Generator) -> Iterator[Array]:
    """Features for each of the means in turn. The statistics are of unit vectors, so `norms` gives their lengths."""
    count = min(SAMPLES_PER_CLASS, max(LEAST_PER_CLASS, MOST_SAMPLES // len(ood.means)))
    # Whitening multiplies an axis by 1 - its squared length, so dividing by that gives white noise the covariance.
    deviations = 1 / np.maximum(1 - np.square(ood.axes).sum(1), 1e-3)
    variance = ood.means.shape[1] + (np.square(deviations) - 1).sum()
    for mean in ood.means:
        noise = random.standard_normal((count, len(mean)), np.float32)
        noise += noise @ ood.axes.T * deviations @ ood.axes
        noise *= np.sqrt(max(0, 1 - mean @ mean) / variance)  # the spread of unit vectors about their mean
        yield unit_rows(mean + noise) * random.choice(norms, (count, 1))


@dataclass
class ReplayFitter(Fitter):
    """Fits a change to `start`, a head whose first `old_classes` rows are the old model's."""

    ood: OodStatistics
    start: tuple[Array, Array]  # its weight and bias
    old_classes: int
    old_images: float  # that the old model was trained on; infinite if it does not say
    scale: float  # of the old head's calibrated logits, over those that label smoothing gives

    @classmethod
    def of(cls, plain: Fitter, network: Network, recipe: Recipe) -> "ReplayFitter":
        assert network.ood
        settings = {each.name: getattr(plain, each.name) for each in fields(plain) if each.init}
        weight, bias = map(np.copy, weight_and_bias(network))  # the run writes its fit over the network's
        return cls(
            **settings,
            ood=network.ood,
            start=(weight, bias),
            old_classes=recipe.replayed_classes,
            old_images=len(network.trained_images) or np.inf,
            scale=recipe.expected_scale,
        )

    def _solve(
        self,
        network: Network,
        features: FeatureFile,
        truth: Labels,
        weights: NDArray[np.float64],
        deadline: float,
        start: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]:
        task, classes, (weight, bias) = network.task, len(network.classes), self.start
        counts = self.samples.counts(classes)
        with feature_file(self.cache.folder, features.width, features.threads) as both:
            norms, labels = [], [truth]
            for x in features.map(lambda _, x: x):
                both.append(x)
                norms.append(np.linalg.norm(x, axis=1))
            for x in sampled_features(self.ood, np.concatenate(norms), random_for(self.seed, Stream.REPLAY)):
                both.append(x)
                labels.append(self._old_answers(network, x))
            listed = counts[self.old_classes :] if classes > self.old_classes else counts[counts > 0]
            least, most = np.multiply(OLD_CLASS_LIMITS, listed.mean() * len(self.ood.means))
            replayed, total = len(both) - len(weights), np.clip(OLD_IMAGE_WEIGHT * self.old_images, least, most)
            weights = np.append(weights, np.full(replayed, total / replayed))
            problem = Regression(
                *(both, np.concatenate(labels), weights, classes, self.smoothing, task),
                penalty=PENALTY * np.count_nonzero(weights) / weights.sum(),  # as for that many images
                offset=(weight / self.scale, bias / self.scale),
                # A list of new tags need not give the old ones, and a sigmoid is independent of the other classes.
                frozen=(counts == 0) & task.multi_label,
            )
            change = self._solution(network, problem, both, deadline)
        return weight + self.scale * change[0], bias + self.scale * change[1]

    def _old_answers(self, network: Network, features: Array) -> Labels:
        logits = features @ self.start[0][: self.old_classes].T + self.start[1][: self.old_classes]
        if not network.task.multi_label:
            return np.asarray(logits.argmax(1))
        chosen = chosen_by(network.thresholds[: self.old_classes], sigmoid(logits))
        return np.pad(chosen, ((0, 0), (0, len(network.classes) - self.old_classes)))

    def _ood_statistics(self, features: FeatureFile, samples: Samples) -> OodStatistics | None:
        """The old statistics, with the new classes' means. The covariance is shared, so it serves those too."""
        added, rows = np.unique(samples.labels[samples.labels >= self.old_classes]), samples.labels >= self.old_classes
        sums = np.zeros((len(added), features.width), np.float32)
        for own, x in features.map(lambda own, x: (own, unit_rows(x)), rows):
            np.add.at(sums, np.searchsorted(added, samples.labels[own]), x)
        means = (sums / np.bincount(samples.labels)[added, None]).astype(np.float16)  # as they are stored
        ood, sizes = replace(self.ood, means=np.concatenate([self.ood.means, means])), np.bincount(samples.labels)
        if (rows := rows & (sizes[samples.labels] > 1)).sum() < LEAST_IMAGES:
            return ood
        # The frozen layers have not drawn a new class together, so it widens the limit by its share of the classes.
        left_out = np.square(sizes[samples.labels[rows]] / (sizes[samples.labels[rows]] - 1))  # of their class's mean
        limit = with_threshold(ood, distances_of(ood, features, rows) * left_out).limit
        return replace(ood, limit=ood.limit + max(0.0, limit - ood.limit) * len(added) / len(ood.means))
