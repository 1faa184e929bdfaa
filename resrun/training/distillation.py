"""Knowledge distillation (Hinton et al., arXiv:1503.02531): a teacher's probabilities become soft labels.

The teacher sees each image once, before the student starts, so the two never share the memory budget.
"""

import gc
import logging
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from resrun.data.lists.dataset import plain_label
from resrun.evaluation.samples import Samples, rarest_classes
from resrun.models.formats.model_file import model_draft
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.tasks.label_sets import USUAL_THRESHOLD
from resrun.models.tasks.task import label_rows
from resrun.runtime.answers import Ranking
from resrun.runtime.predictor import ImageOptions, Predictor, with_helpers
from resrun.runtime.session import Session
from resrun.system.text import counted
from resrun.training.feature_cache import FeatureCache
from resrun.training.feed import even_batch_size
from resrun.training.head import Fitter, before_refit
from resrun.training.memory import plan_run
from resrun.training.nested import NestedRuns
from resrun.training.recipe import Recipe
from resrun.training.splitting import Split

log = logging.getLogger("resrun")

TEACHER = "teacher"  # the name of its run
TEACHERS_SHARE = 0.5  # of a labelled image's soft label
# Times the OOD threshold. The threshold itself would drop the hardest twentieth of the images that do belong.
UNKNOWN_FACTOR = 1.5
LEFT_BY_TEACHER_BYTES = 40_000_000  # its kernels, and what the allocator keeps
SOFT_LABEL_BYTES = 8  # for each image and class: float16, in the answers, the labels, and their copies


@dataclass(frozen=True)
class Answers:
    """A teacher's answers, by `Samples.ids`."""

    probabilities: NDArray[np.float16]
    is_known: NDArray[np.bool_]  # whether the image is like some class
    is_trained: NDArray[np.bool_]  # whether the teacher was trained on it

    def known(self, unlabelled: Samples, multi_label: bool) -> Samples:
        """Those of the images that are like some class, with the teacher's labels."""
        assert unlabelled.ids is not None
        samples = unlabelled.take(np.flatnonzero(self.is_known[unlabelled.ids]))
        if strays := len(unlabelled) - len(samples):
            log.info("Left out: %s that the teacher finds unlike any class.", counted(strays, "unlabelled image"))
        soft = self.probabilities[samples.ids]
        multi_hot = soft >= USUAL_THRESHOLD if multi_label else None
        labels = soft.argmax(1) if multi_hot is None else rarest_classes(multi_hot)
        return replace(samples, labels=labels, multi_hot=multi_hot, soft_labels=soft)

    def taught(self, labelled: Samples, unlabelled: Samples | None) -> Samples:
        """A student's training images: the labelled ones with soft labels, and then those from `known`."""
        soft = self.probabilities[labelled.ids] * np.float16(TEACHERS_SHARE)
        soft += label_rows(labelled.truth, soft.shape[1]) * np.float16(1 - TEACHERS_SHARE)
        samples = replace(labelled, soft_labels=soft)
        return samples.joined(unlabelled) if unlabelled else samples


@dataclass(frozen=True)
class Teacher:
    """A network to learn from. One with other classes has a `recipe`, and is first trained on the job's images."""

    network: Network
    recipe: Recipe | None
    runs: NestedRuns

    @classmethod
    def of(cls, network: Network, runs: NestedRuns, images: int) -> "Teacher":
        """One with the job's classes teaches as it was before it saw its held-out images, often the job's too."""
        like = runs.like
        has_classes = sorted(map(plain_label, network.classes)) == sorted(map(plain_label, like.classes))
        if has_classes and network.task.multi_label == like.task.multi_label:
            network.require_scores()
            white_level = network.preprocessing.white_level or like.preprocessing.white_level
            return cls(Overrides(white_level=white_level).applied_to(before_refit(network)), None, runs)
        if network.preprocessing.size < like.preprocessing.size and not network.fits_one_size:
            network = Overrides(image_size=like.preprocessing.size).applied_to(network)
        return cls(*runs.start(network, images, refit_held_out=False), runs)  # the held-out images must stay unseen

    def plan(self, beside: Session, images: int, largest_decode: int = 0) -> None:
        """Raise BudgetError unless the teacher fits in the budget of the session `beside`, which is idle meanwhile."""
        session = Session(self.network, beside.runtime, beside.budget)
        if self.recipe:
            plan_run(session, self.recipe, even_batch_size(images, self.recipe.batch_size), images, largest_decode)
        else:
            Predictor(session).schedule(images)

    def trained(self, sides: Split) -> "Teacher":
        """Raises TimeIsUp."""
        if not self.recipe:
            return self
        log.info("Training the teacher, %s, on %s.", self.network.name, counted(len(sides.training), "image"))
        return Teacher(self.runs.train(TEACHER, self.network, self.recipe, sides, sides.training), None, self.runs)

    def answers(self, training: Samples, others: Samples | None) -> Answers:
        """Run the teacher on its `training` images and on the `others`, and store its answers for a resumed job."""
        session = Session(self.network, self.runs.runtime)
        session.reserve("answers", SOFT_LABEL_BYTES * (len(training) + len(others or ())) * len(self.network.classes))
        answers = with_helpers(session, lambda: self._answers(session, training, others))
        session.release()
        gc.collect()  # the next budget is measured from what the process then holds
        return answers

    def _answers(self, session: Session, training: Samples, others: Samples | None) -> Answers:
        runs, samples = self.runs, training.joined(others) if others else training
        if others and not self.network.ood:
            with closing(FeatureCache(runs.work)) as cache:
                ood = Fitter(training, np.ones(0), 0, 0, cache, runs.observer).ood_statistics(session)
            session.network = replace(self.network, ood=ood)
        network, ood = session.network, session.network.ood
        own = {plain_label(name): index for index, name in enumerate(network.classes)}
        is_same_order = network.classes == runs.like.classes  # ImageNet has two cranes
        columns = np.arange(len(network.classes)) if is_same_order else [own[plain_label(c)] for c in runs.like.classes]
        assert samples.ids is not None
        assert samples.digests is not None
        count = int(samples.ids.max()) + 1
        answers = Answers(np.zeros((count, len(columns)), np.float16), *np.ones((2, count), bool))
        answers.is_trained[samples.ids] = network.trained_images.may_include(samples.digests)
        predictor = Ranking(network, None, bool(ood)).predictor(session, ImageOptions(network.preprocessing))
        rows = zip(predictor.map_or_raise(samples.paths), samples.ids, strict=True)
        for (_, row), image in runs.observer.over("running the teacher", rows, len(samples)):
            answers.probabilities[image] = row[columns]
            answers.is_known[image] = not ood or ood.distances(row[len(columns) :]) <= UNKNOWN_FACTOR * ood.limit
        with model_draft(runs.path_of("answers")) as draft:
            save_file(vars(answers), draft)
        return answers


def stored_answers(runs: NestedRuns) -> Answers | None:
    """The answers that an interrupted job had got, on every rank."""
    path = runs.path_of("answers")
    return runs.runtime.ranks.lead(lambda: Answers(**load_file(path)) if path.exists() else None)
