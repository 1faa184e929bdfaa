"""Making a candidate from its design, and the teacher that the trained ones learn from."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from resrun.errors import BudgetError, ImageError, ModelError
from resrun.evaluation.samples import Samples
from resrun.graph.int8_ops import is_int8
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.refit import is_recorded
from resrun.models.sources import open_network
from resrun.optimization.candidates import Design
from resrun.optimization.judging import Judge
from resrun.quantization import quantizing
from resrun.quantization.choosing import gains_from_int8
from resrun.training.distillation import TEACHER, Answers, Teacher
from resrun.training.head import before_refit
from resrun.training.nested import NestedRuns

log = logging.getLogger("resrun")

CALIBRATION_IMAGES = 64
LEAST_EPOCHS, MOST_EPOCHS = 2, 20
LEAST_LABELLED_EPOCHS = 5  # a student sees at least as many images as that


@dataclass
class Maker:
    """`runs.like` is the original. `teacher` is the user's choice, or else the model `default_teacher` is tried."""

    runs: NestedRuns
    judge: Judge
    teacher: Teacher | None
    default_teacher: str
    answers: Answers | None  # the teacher's, once it has run

    def make(self, design: Design, name: str, stem: str, least_rate: float) -> Network | None:
        """None if the design does not suit the original, or needs training and is slower than `least_rate`."""
        original, sides = self.runs.like, self.judge.images.sides
        size = design.size_beside(original.preprocessing.size)
        if not (design.model or design.images) and size == original.preprocessing.size:
            if not gains_from_int8(original):
                return None
            log.info("Trying %s in int8.", name)
            return self._in_int8(original, CALIBRATION_IMAGES)
        if not design.model and (is_int8(original.graph) or any(original.fixed_sides)):
            return None
        source = self._weights_for(design.model, size)
        keeps_head = (source.classes, source.task) == (original.classes, original.task)
        if not (keeps_head or self.judge.images.has_every_class):
            raise ModelError("DATA lacks some of the original's classes, which a new head would lose")
        training, epochs = sides.training, 0
        if design.images:
            if self.judge.images_per_second(self._in_int8(source, 2)) < least_rate:
                return None
            training = self.teach().taught(training, self._unlabelled_to_learn)
            source = self._weights_for(design.model, size)  # which may now be the teacher's
            keeps_head = keeps_head and not self.judge.images.has_every_class
            wanted = max(design.images, LEAST_LABELLED_EPOCHS * len(sides.training))
            epochs = min(MOST_EPOCHS, max(LEAST_EPOCHS, round(wanted / len(training))))
        choices = {"epochs": epochs, "keep_head": keeps_head, "calibrate": True, "progressive": False}
        network, recipe = self.runs.start(source, len(training), **choices, freeze=design.freeze)
        if recipe.refit_held_out and (self._records_compared(source) or not is_recorded(network.graph)):
            recipe = replace(recipe, refit_held_out=False)  # it could not be undone for the comparison
        recipe = replace(recipe, lr=design.lr * recipe.lr, relative_lr=design.lr * recipe.lr)
        how = f": {epochs} epochs on {len(training):,} images" if epochs else ""
        log.info("Trying %s at %d pixels%s.", name, size, how)
        return self._in_int8(self.runs.train(stem, network, recipe, sides, training), CALIBRATION_IMAGES)

    def _weights_for(self, model: str | None, size: int) -> Network:
        """A student of the original's or the teacher's own kind starts from their weights, which know the task."""
        original, trained = self.runs.like, self.runs.path_of(TEACHER)
        teacher = open_network(trained) if self.answers and trained.exists() else None
        if model is None or model == original.name:
            network = before_refit(original)
        elif teacher and teacher.name == model and not self._records_compared(teacher):
            network = teacher
        else:
            network = self.runs.open(model)
        return Overrides(image_size=size).applied_to(network)

    def _records_compared(self, network: Network) -> bool:
        """Whether its record of training images has any that are compared on."""
        parts = filter(None, (self.judge.images.labelled, self.judge.images.unlabelled))
        return any(
            each.digests is not None and network.trained_images.may_include(each.digests).any() for each in parts
        )

    def _in_int8(self, network: Network, images: int) -> Network:
        """The network in int8, unless it would gain little."""
        if not gains_from_int8(network):
            return network

        def on_image(error: ImageError | None) -> None:
            if error:
                raise error

        return quantizing.from_pictures(self.judge.session(network), self.judge.training_paths(images), (), on_image)

    def teach(self) -> Answers:
        """The teacher's answers, for which it is trained on first use. Raises TimeIsUp."""
        if not self.answers:
            self.runs.check_time()
            images = self.judge.images
            others = reduce(Samples.joined, filter(None, (images.labelled, images.unlabelled, images.to_learn)))
            self.answers = self._best_teacher().answers(images.sides.training, others)
        return self.answers

    def _best_teacher(self) -> Teacher:
        runs, judge, sides, name = self.runs, self.judge, self.judge.images.sides, self.default_teacher
        if self.teacher:
            return self.teacher.trained(sides)
        original = Teacher(before_refit(runs.like), None, runs)
        if runs.like.name == name:
            return original
        try:
            teacher = Teacher.of(runs.open(name), runs, len(sides.training))
            if teacher.recipe and not judge.images.has_every_class:
                return original
            teacher = teacher.trained(sides)
        except (ModelError, BudgetError) as error:
            log.warning("The original is the teacher, as %s cannot be: %s", name, error)
            return original
        if (
            judge.images.labelled
            and judge.evidence(None).loss(*map(judge.decisions, (runs.like, teacher.network))).low > 0
        ):
            log.info("The original is the teacher, as it is more accurate than %s.", name)
            return original
        return teacher

    @cached_property
    def _unlabelled_to_learn(self) -> Samples | None:
        images = self.judge.images.to_learn
        return images and self.teach().known(images, self.runs.like.task.multi_label)
