"""What `optimize` found, and the words for it, which the terminal and the report share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from resrun.system.machine import format_bytes
from resrun.system.text import counted

Verdict = Literal["original", "chosen", "within", "unproven", "too lossy", "no faster"]


@dataclass(frozen=True)
class Candidate:
    """A row of `optimize`'s table. The first row is the original."""

    name: str
    image_size: int
    int8: bool
    images_per_second: float
    speed_up: float
    file_bytes: int
    accuracy: float | None  # on the labelled images: top-1, or with several labels each image's F1. A fraction
    agreement: float | None  # the same on the unlabelled images, by the teacher's probabilities
    loss: float  # the estimated accuracy that is lost, in points. A gain is negative
    loss_interval: tuple[float, float]  # with 95% confidence
    verdict: Verdict

    @property
    def description(self) -> str:
        return f"{self.name} at {self.image_size} pixels{', in int8' * self.int8}"


@dataclass(frozen=True)
class Findings:
    candidates: tuple[Candidate, ...]
    path: Path | None  # of the chosen model, if any qualifies
    labelled: int  # images that the models were compared on
    unlabelled: int
    multi_label: bool
    max_loss: float  # in points
    threads: int
    finished: bool  # False if the time limit came first

    @property
    def measure(self) -> str:
        return "F1" if self.multi_label else "top-1"

    def table(self) -> list[tuple[str, ...]]:
        """The titles, and a row for each candidate. A column that no row has a value for is left out."""
        titles = "model", "pixels", "images/s", "speed-up", "size", self.measure, "teacher", "loss (95%)", ""
        rows: list[tuple[str, ...]] = [titles]
        for each in self.candidates:
            speed = f"{each.images_per_second:,.0f}", f"{each.speed_up:.1f}x", format_bytes(each.file_bytes)
            shares = ("" if share is None else f"{share:.1%}" for share in (each.accuracy, each.agreement))
            low, high = each.loss_interval
            loss = f"{each.loss:z.1f} ({low:z.1f} to {high:z.1f})" * (each.verdict != "original")
            rows.append((each.name + " int8" * each.int8, str(each.image_size), *speed, *shares, loss, each.verdict))
        return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))

    def method(self) -> str:
        counts = (self.labelled, "labelled image"), (self.unlabelled, "unlabelled image")
        images = " and ".join(counted(*each) for each in counts if each[0])
        has_unproven = any(each.verdict == "unproven" for each in self.candidates)
        has_teacher = self.candidates[0].agreement is not None
        return (
            f"The loss is in points of {self.measure}, on {images} that no model in the table had learned from. "
            + "A head that then learns from held-out images is compared as it was before. " * bool(self.labelled)
            + "'unproven' is within the limit, but not its whole interval. " * has_unproven
            + "'teacher' is the agreement with the teacher on the unlabelled ones. " * has_teacher
            + f"Speeds are of this CPU on {counted(self.threads, 'thread')}, without decoding."
        )

    def conclusion(self) -> list[str]:
        limit = f"--max-loss {self.max_loss:g}"
        stopped = [] if self.finished else ["The search stopped at its time limit. --resume carries it on."]
        if not (chosen := next((each for each in self.candidates if each.verdict == "chosen"), None)):
            advice = "A larger --max-loss, or more images, with labels or --unlabelled, may let one qualify."
            advice *= any(each.verdict in ("too lossy", "unproven") for each in self.candidates)
            cause = f"No faster model is within {limit}" if self.candidates[1:] else "No candidate was made"
            return [f"{cause}, so none was saved. {advice}".strip(), *stopped]
        high = chosen.loss_interval[1]
        change = f"{'lose' if chosen.loss >= 0 else 'gain'} {abs(chosen.loss):.1f} points"
        if high <= self.max_loss:
            claim = f"With 95% confidence, it is within {limit}."
        else:
            claim = f"That is an estimate: these images cannot rule out a loss of {high:.1f}. More images narrow that."
        return [
            f"Saved {self.path}: {chosen.description}, {chosen.speed_up:.1f} times as fast as the original.",
            f"It appears to {change}. {claim}",
            *stopped,
        ]
