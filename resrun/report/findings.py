"""An audit's page: each finding, with its pictures side by side."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from resrun.errors import ImageError
from resrun.models.results import Finding
from resrun.report.page import write_template
from resrun.report.pictures import SMALL_SIDE, THUMBNAIL_BYTES, thumbnail
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import Predictor
from resrun.runtime.session import Session

MOST_OF_A_KIND = 200

KINDS = {
    "label": (
        "Likely wrong labels",
        "A classifier that never saw the image prefers another class. Hard images are here too.",
    ),
    "duplicate": ("Duplicates", "The same picture, perhaps shrunk or saved again. If the labels differ, one is wrong."),
    "leak": ("Also in the validation set", "Each inflates the accuracy. The second picture is the validation image."),
    "stray": ("Strays", "These are unlike the images of every class."),
    "unreadable": ("Unreadable", "Training leaves these out. The log gives each cause."),
}


def write_findings(
    path: Path, subject: str, images: int, findings: Sequence[Finding], session: Session, observer: Observer
) -> None:
    counts = Counter(each.finding for each in findings)
    shown = {kind: [each for each in findings if each.finding == kind][:MOST_OF_A_KIND] for kind in counts}
    paths = [
        path
        for kind in shown
        if kind != "unreadable"
        for each in shown[kind]
        for path in (each.path, each.other)
        if path
    ]

    def thumbnails() -> Generator[bytes, None, None]:
        with observer.working("report", len(paths)) as advance:
            for pixels in Predictor(session).pixels(paths):
                advance(1)
                yield (
                    b""
                    if isinstance(pixels, ImageError)
                    else thumbnail(pixels, SMALL_SIDE, THUMBNAIL_BYTES // len(paths))
                )

    with closing(thumbnails()) as pictures:
        values = {"subject": subject, "images": images, "counts": counts, "shown": shown, "model": session.name}
        write_template(path, "audit.html", {**values, "KINDS": KINDS, "next_picture": partial(next, pictures)})
