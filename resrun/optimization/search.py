"""Trying candidates, cheapest first, and choosing the fastest whose loss is within the limit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from resrun.errors import BudgetError, ModelError, ShapeError, TrainingError
from resrun.graph.int8_ops import is_int8, parameter_bytes
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.sources import open_network
from resrun.optimization import candidates as table
from resrun.optimization.candidates import Design
from resrun.optimization.findings import Candidate, Verdict
from resrun.optimization.loss import Decisions, Evidence, Loss
from resrun.optimization.making import Maker
from resrun.training.run import TimeIsUp

log = logging.getLogger("resrun")

LEAST_SPEED_UP = 1.1  # less is within the noise of timing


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
    must_be_shown: bool


@contextmanager
def _skipping(what: str) -> Iterator[None]:
    """One model's failure must not lose the others."""
    try:
        yield
    except (ModelError, BudgetError, ShapeError) as error:
        log.warning("%s: %s", what, error)
    except TrainingError:  # whose advice is for `train`
        log.warning("%s: its training diverged.", what)


@dataclass
class Search:
    maker: Maker
    max_loss: float  # as a fraction
    tried: list[Tried] = field(default_factory=list)  # the original comes first

    def run(self) -> bool:
        """Returns False if the time limit stopped the search."""
        original = self.maker.runs.like
        self._add(original.name, original, None, False)
        try:
            for place, design in enumerate(table.UNTRAINED):
                if place <= table.USUAL_UNTRAINED or self._is_shown(self.tried[-1]):
                    self._try(design, place > table.USUAL_UNTRAINED)
            if self.maker.judge.images.unlabelled:
                with _skipping("The teacher is not used"):
                    self.maker.teach()
            self._try_students()
        except TimeIsUp:
            return False
        return True

    def _try_students(self) -> None:
        """From the usual student, go faster while each is shown to fit the limit, or else slower until one fits."""
        images = self.maker.judge.images
        has_many = len(images.sides.training) + len(images.to_learn or ()) >= table.MANY_IMAGES
        usual = table.USUAL_WITH_MANY if has_many else table.USUAL_STUDENT
        students: list[Tried] = []
        for place in range(usual, len(table.STUDENTS)):
            if students and (len(students) == table.MOST_STUDENTS or not self._is_shown(students[-1])):
                break
            students += filter(None, [self._try(table.STUDENTS[place], place > usual)])
        place, last = usual, students[0] if students else None
        while place and len(students) < table.MOST_STUDENTS and "within" not in map(self._verdict, students):
            steps = round((self._loss(last).estimate - self.max_loss) / table.LOSS_PER_STEP) if last else 1
            place = max(0, place - max(1, steps))
            students += filter(None, [last := self._try(table.STUDENTS[place], False)])

    def _try(self, design: Design, must_be_shown: bool) -> Tried | None:
        """Make and judge a candidate. None if it cannot be made, or would be no faster than the best so far."""
        runs = self.maker.runs
        size = design.size_beside(runs.like.preprocessing.size)
        name = design.model or f"{runs.like.name}{', fine-tuned' * bool(design.images)}"
        stem = f"{design.model or 'original'}-{size}-{design.images}"
        path = runs.path_of(f"{stem}-done")
        if any(each.path == path for each in self.tried):  # designs meet at a small original's sizes
            return None
        with _skipping(f"{name} at {size} pixels is not tried"):
            if not path.exists():
                runs.check_time()
                if not (network := self.maker.make(design, name, stem, LEAST_SPEED_UP * self._best().rate)):
                    return None
                save_network(network, path)
                del network
            tried = self._add(name, open_network(path), path, must_be_shown)
            loss = [100 * share for share in self._loss(tried)]
            log.info("Speed-up %.1fx; loss %.1f points (%.1f to %.1f).", tried.rate / self.tried[0].rate, *loss)
            return tried
        return None

    def _add(self, name: str, network: Network, path: Path | None, must_be_shown: bool) -> Tried:
        judge, file_bytes = self.maker.judge, path.stat().st_size if path else parameter_bytes(network.graph)
        measured = judge.decisions(network), judge.images_per_second(network)
        form = network.preprocessing.size, is_int8(network.graph), file_bytes
        self.tried.append(Tried(name.removesuffix("-int8"), path, *form, *measured, must_be_shown))
        return self.tried[-1]

    @property
    def _evidence(self) -> Evidence:
        return self.maker.judge.evidence(self.maker.answers)

    def _loss(self, tried: Tried) -> Loss:
        original = self.tried[0]
        return Loss(0, 0, 0) if tried is original else self._evidence.loss(original.decisions, tried.decisions)

    def _is_shown(self, tried: Tried) -> bool:
        return self._loss(tried).high <= self.max_loss

    def _verdict(self, tried: Tried) -> Verdict:
        if round(self._loss(tried).estimate, 9) > self.max_loss:
            return "too lossy"
        if tried.must_be_shown and not self._is_shown(tried):
            return "unproven"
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
        evidence = self._evidence
        count = len(self.tried[0].decisions) if evidence.is_known is None else int(evidence.is_known.sum())
        return count - len(evidence.labels)

    def candidates(self) -> tuple[Candidate, ...]:
        evidence, original, best = self._evidence, self.tried[0], self._best()

        def row(each: Tried) -> Candidate:
            loss, low, high = (100 * share for share in self._loss(each))
            return Candidate(
                name=each.name,
                image_size=each.size,
                int8=each.int8,
                images_per_second=each.rate,
                speed_up=each.rate / original.rate,
                file_bytes=each.file_bytes,
                accuracy=evidence.accuracy(each.decisions),
                agreement=evidence.agreement(each.decisions),
                loss=loss,
                loss_interval=(low, high),
                verdict="original" if each is original else "chosen" if each is best else self._verdict(each),
            )

        return tuple(map(row, self.tried))
