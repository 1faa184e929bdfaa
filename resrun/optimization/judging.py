"""Running a model on the compared images, and timing it."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resrun.errors import DataError
from resrun.evaluation.samples import at_most
from resrun.models.network import Network
from resrun.models.tasks.task import label_rows
from resrun.optimization.images import Images
from resrun.optimization.loss import Decisions, Evidence
from resrun.quantization.comparing import images_per_second
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.training.distillation import Answers
from resrun.training.head import before_refit
from resrun.training.recipe import Stream, random_for
from resrun.training.splitting import LEAST_HELD_OUT

TIMED_IMAGES = 16


@dataclass(frozen=True)
class Judge:
    images: Images
    classes: int
    runtime: Runtime
    observer: Observer

    def session(self, network: Network) -> Session:
        """In float32, as `classify` runs it."""
        gc.collect()  # the budget is measured from what the process holds
        return Session(network, self.runtime.in_precision("float32"))

    def training_paths(self, count: int) -> Sequence[str]:
        return at_most(self.images.sides.training, count, random_for(0, Stream.SUBSET)).paths

    def images_per_second(self, network: Network) -> float:
        return images_per_second([self.session(network)], self.training_paths(TIMED_IMAGES))[0]

    def decisions(self, network: Network) -> Decisions:
        """Without the model's own thresholds, which may have been chosen on these very images."""
        paths = self.images.compared
        rows = Predictor(self.session(before_refit(network))).map_or_raise(paths)
        scored = self.observer.over(f"{network.name}: scoring", rows, len(paths))
        return [tuple(network.task.decision(row, ())) for _, row in scored]

    def evidence(self, answers: Answers | None) -> Evidence:
        labelled, unlabelled = self.images.labelled, self.images.unlabelled
        labels = label_rows(labelled.truth, self.classes) if labelled else np.empty((0, self.classes), bool)
        if not (answers and unlabelled):
            return Evidence(labels)
        if labelled and answers.is_trained[labelled.ids].any():  # then the labels cannot measure the teacher's bias
            return Evidence(labels)
        ids = np.concatenate([each.ids for each in (labelled, unlabelled) if each and each.ids is not None])
        is_known = answers.is_known[ids] | (np.arange(len(ids)) < len(labels))
        if (known := int(is_known.sum())) < LEAST_HELD_OUT:
            raise DataError(
                f"the teacher finds only {known} of {len(ids):,} unlabelled images like any class, "
                "so the models cannot be compared. Give --overwrite, and --val or images more like those of DATA"
            )
        return Evidence(labels, answers.probabilities[ids], is_known)
