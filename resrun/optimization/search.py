"""Making candidates, cheapest first, and choosing the fastest whose loss is within the limit."""

import gc
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from resrun.errors import BudgetError, ImageError, ModelError, ShapeError
from resrun.evaluation.samples import Samples, at_most
from resrun.graph.int8_ops import is_int8, parameter_bytes
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.overrides import Overrides
from resrun.models.sources import open_network
from resrun.models.tasks.task import label_rows
from resrun.optimization import candidates as table
from resrun.optimization.candidates import Design
from resrun.optimization.findings import Candidate, Verdict
from resrun.optimization.images import Images
from resrun.optimization.loss import Decisions, Evidence
from resrun.quantization import quantizing
from resrun.quantization.choosing import gains_from_int8
from resrun.quantization.comparing import images_per_second
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session
from resrun.training.distillation import Answers, Teacher, stored_answers
from resrun.training.head import before_refit
from resrun.training.nested import NestedRuns
from resrun.training.recipe import Stream, random_for
from resrun.training.run import TimeIsUp

log = logging.getLogger("resrun")

LEAST_SPEED_UP = 1.1  # less is within the noise of timing
CALIBRATION_IMAGES, TIMED_IMAGES = 64, 16
LEAST_EPOCHS, MOST_EPOCHS = 2, 20


@dataclass(frozen=True)
class Tried:
    """A model, with its answers on the compared images and its speed."""

    name: str
    path: Path | None  # None for the original
    size: int
    int8: bool
    file_bytes: int
    decisions: Decisions
    rate: float
    must_be_shown: bool = False


@dataclass
class Search:
    """`runs.like` is the original. `teacher` is the user's choice, or else `default_teacher` is tried."""

    runs: NestedRuns
    images: Images
    max_loss: float  # as a fraction
    teacher: Teacher | None
    default_teacher: str
    tried: list[Tried] = field(default_factory=list)
    answers: Answers | None = None

    def run(self) -> bool:
        """Try candidates. Returns False if the time limit stopped that."""
        original = self.runs.like
        self.tried.append(self._judge(original.name, original, None))
        self.answers = stored_answers(self.runs)
        try:
            for place, design in enumerate(table.UNTRAINED):
                if place <= table.USUAL_UNTRAINED or self._is_shown(self.tried[-1]):
                    self._try(design, place > table.USUAL_UNTRAINED)
            if self.images.unlabelled:
                self._teach()
            self._try_students()
        except TimeIsUp:
            return False
        return True

    def _try_students(self) -> None:
        """From the usual student, go faster while each is shown to be within the limit, or slower until one is."""
        is_rich = len(self.images.sides.training) + len(self.images.to_learn or ()) >= table.ENOUGH_FOR_SMALLER
        usual = table.USUAL_WITH_UNLABELLED if is_rich else table.USUAL_STUDENT
        last = first = self._try(table.STUDENTS[usual], False)
        for design in table.STUDENTS[usual + 1 :]:
            if last and not self._is_shown(last):
                break
            last = self._try(design, True) or last
        for design in reversed(table.STUDENTS[:usual]):
            if any(each and self._verdict(each) == "within" for each in (first, last)):
                break
            last = self._try(design, False)

    def _check_time(self) -> None:
        if time.monotonic() > self.runs.deadline:
            raise TimeIsUp

    def _try(self, design: Design, must_be_shown: bool) -> Tried | None:
        """Make and judge a candidate. None if it cannot be made, or would be no faster than the best so far."""
        original = self.runs.like
        size = design.size_beside(original.preprocessing.size)
        name = design.model or f"{original.name}{', fine-tuned' * bool(design.images)}"
        stem = f"{design.model or 'original'}-{size}-{design.images}"
        if any(each.path == self.runs.path_of(f"{stem}-done") for each in self.tried):  # at a small original's sizes
            return None
        if not (path := self.runs.path_of(f"{stem}-done")).exists():
            self._check_time()
            try:
                if not (network := self._make(design, name, size, stem)):
                    return None
            except (ModelError, BudgetError, ShapeError) as error:
                log.warning("%s at %d pixels is not tried: %s", name, size, error)
                return None
            save_network(network, path)
            del network
        self.tried.append(tried := replace(self._judge(name, open_network(path), path), must_be_shown=must_be_shown))
        row = self.candidates()[-1]
        log.info(
            "That is %.1f times as fast, and loses %.1f points (%.1f to %.1f).",
            row.speed_up,
            row.loss,
            *row.loss_interval,
        )
        return tried

    def _make(self, design: Design, name: str, size: int, stem: str) -> Network | None:
        runs, sides, original = self.runs, self.images.sides, self.runs.like
        if design.model is None and not design.images and size == original.preprocessing.size:
            if not gains_from_int8(original):
                return None
            log.info("Trying %s in int8.", name)
            return self._in_int8(original, CALIBRATION_IMAGES)
        if design.model is None and (is_int8(original.graph) or any(original.fixed_sides)):
            return None
        source = runs.open(design.model) if design.model else before_refit(original)
        source = Overrides(image_size=size).applied_to(source)
        keeps_head = source.classes == original.classes and source.task == original.task
        if design.images:
            if self._rate(self._in_int8(source, 2)) < LEAST_SPEED_UP * self._best().rate:
                return None
            answers = self._teach()
            training = answers.taught(sides.training, self._unlabelled_to_learn)
        else:
            training = sides.training
        epochs = design.images and min(MOST_EPOCHS, max(LEAST_EPOCHS, round(design.images / len(training))))
        choices = {"epochs": epochs, "keep_head": keeps_head, "calibrate": True, "progressive": False}
        network, recipe = runs.start(source, len(training), **choices, freeze=design.freeze)
        recipe = replace(recipe, lr=design.lr * recipe.lr, relative_lr=design.lr * recipe.lr)
        how = f": {epochs} epochs on {len(training):,} images" if epochs else ""
        log.info("Trying %s at %d pixels%s.", name, size, how)
        return self._in_int8(runs.train(stem, network, recipe, sides, training), CALIBRATION_IMAGES)

    def _in_int8(self, network: Network, images: int) -> Network:
        """The network in int8, unless it would gain little."""
        if not gains_from_int8(network):
            return network

        def on_image(error: ImageError | None) -> None:
            if error:
                raise error

        return quantizing.from_pictures(self._session(network), self._sample(images), (), on_image)

    def _session(self, network: Network) -> Session:
        """In float32, as `classify` runs it."""
        gc.collect()  # the budget is measured from what the process holds
        return Session(network, self.runs.runtime.in_precision("float32"))

    def _sample(self, count: int) -> Sequence[str]:
        return at_most(self.images.sides.training, count, random_for(0, Stream.SUBSET)).paths

    def _rate(self, network: Network) -> float:
        return images_per_second([self._session(network)], self._sample(TIMED_IMAGES))[0]

    def _judge(self, name: str, network: Network, path: Path | None) -> Tried:
        decisions, size = self._decisions(before_refit(network)), network.preprocessing.size
        file_bytes = path.stat().st_size if path else parameter_bytes(network.graph)
        return Tried(
            name.removesuffix("-int8"), path, size, is_int8(network.graph), file_bytes, decisions, self._rate(network)
        )

    def _decisions(self, network: Network) -> Decisions:
        paths = self.images.compared
        rows = Predictor(self._session(network)).map_or_raise(paths)
        scored = self.runs.observer.over(f"{network.name}: scoring", rows, len(paths))
        return [tuple(network.task.decision(row, network.thresholds)) for _, row in scored]

    def _teach(self) -> Answers:
        """The teacher's answers, for which it is trained on first use."""
        if not self.answers:
            self._check_time()
            images = self.images
            others = reduce(Samples.joined, filter(None, (images.labelled, images.unlabelled, images.to_learn)))
            self.answers = self._best_teacher().answers(images.sides.training, others)
        return self.answers

    def _best_teacher(self) -> Teacher:
        runs, sides = self.runs, self.images.sides
        if self.teacher:
            return self.teacher.trained(sides)
        original = Teacher(before_refit(runs.like), None, runs)
        if runs.like.name == self.default_teacher:
            return original
        try:
            teacher = Teacher.of(runs.open(self.default_teacher), runs, len(sides.training)).trained(sides)
        except (ModelError, BudgetError) as error:
            log.warning("The original is the teacher, as %s cannot be: %s", self.default_teacher, error)
            return original
        if (
            self.images.labelled
            and self._evidence().loss(self.tried[0].decisions, self._decisions(teacher.network)).low > 0
        ):
            log.info("The original is the teacher, as it is more accurate than %s.", self.default_teacher)
            return original
        return teacher

    @cached_property
    def _unlabelled_to_learn(self) -> Samples | None:
        return self.images.to_learn and self._teach().known(self.images.to_learn, self.runs.like.task.multi_label)

    def _evidence(self) -> Evidence:
        labelled, unlabelled, classes = self.images.labelled, self.images.unlabelled, len(self.runs.like.classes)
        labels = label_rows(labelled.truth, classes) if labelled else np.empty((0, classes), bool)
        if not (self.answers and unlabelled):
            return Evidence(labels)
        ids = np.concatenate([each.ids for each in (labelled, unlabelled) if each and each.ids is not None])
        is_known = self.answers.is_known[ids] | (np.arange(len(ids)) < len(labels))
        return Evidence(labels, self.answers.probabilities[ids], is_known) if is_known.any() else Evidence(labels)

    def _is_shown(self, tried: Tried) -> bool:
        return self._evidence().loss(self.tried[0].decisions, tried.decisions).high <= self.max_loss

    def _verdict(self, tried: Tried) -> Verdict:
        if self._evidence().loss(self.tried[0].decisions, tried.decisions).estimate > self.max_loss + 1e-9:
            return "too lossy"
        if tried.must_be_shown and not self._is_shown(tried):
            return "not shown"
        return "within" if tried.rate >= LEAST_SPEED_UP * self.tried[0].rate else "no faster"

    def _best(self) -> Tried:
        """The fastest that qualifies, or else the original."""
        within = (each for each in self.tried[1:] if self._verdict(each) == "within")
        return max(within, key=lambda each: each.rate, default=self.tried[0])

    @property
    def chosen(self) -> Path | None:
        return self._best().path

    @property
    def unlabelled_images(self) -> int:
        """That the models are compared on."""
        evidence = self._evidence()
        count = len(self.images.compared) if evidence.is_known is None else int(evidence.is_known.sum())
        return count - len(evidence.labels)

    def candidates(self) -> list[Candidate]:
        evidence, original, best, rows = self._evidence(), self.tried[0], self._best(), []
        for each in self.tried:
            loss = [100 * share for share in evidence.loss(original.decisions, each.decisions)]
            verdict: Verdict = "original" if each is original else "chosen" if each is best else self._verdict(each)
            rows.append(
                Candidate(
                    name=each.name,
                    image_size=each.size,
                    int8=each.int8,
                    images_per_second=each.rate,
                    speed_up=each.rate / original.rate,
                    file_bytes=each.file_bytes,
                    accuracy=evidence.accuracy(each.decisions),
                    agreement=evidence.agreement(each.decisions),
                    loss=0 if each is original else loss[0],
                    loss_interval=(0, 0) if each is original else (loss[1], loss[2]),
                    verdict=verdict,
                )
            )
        return rows
