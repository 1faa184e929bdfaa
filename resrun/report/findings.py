"""An audit's page, on which each finding is reviewed, and which saves the decisions as corrections."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from resrun.errors import ImageError
from resrun.models.results import Finding
from resrun.report.page import write_template
from resrun.report.pictures import thumbnail
from resrun.report.policy import in_base64
from resrun.report.sample import round_robin
from resrun.report.text import shown_class, shown_text
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session

MOST_PICTURES = 1000
PICTURE_BYTES = 12_000_000  # for them all
SIDE, SMALL_SIDE, MOST_AT_FULL_SIDE = 512, 320, 300

_SCRIPTS = "helpers.js", "address.js", "decisions.js", "review.js"  # each uses those before it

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


@dataclass(frozen=True)
class Audited:
    subject: str  # what the user named as the images
    images: int
    classes: Sequence[str]
    findings: Sequence[Finding]
    has_validation: bool
    corrections: Mapping[str, Sequence[str]]  # that were applied before the audit: each path's labels, or none to drop
    names: Mapping[str, str]  # to show for integer labels. The corrections keep the integers


def write_findings(
    path: Path, audited: Audited, csv_row: Callable[[str, str], str], session: Session, observer: Observer
) -> None:
    """`csv_row` spells a path and a label as a row of corrections, so that the page has only to join its cells."""
    findings, classes = audited.findings, {name: index for index, name in enumerate(audited.classes)}
    paths, numbers = _numbered_images(findings)
    earlier = [
        (numbers.get(os.path.abspath(image)), csv_row(image, label))
        for image, labels in audited.corrections.items()
        for label in labels or [""]
    ]
    rows = (
        (
            each.finding,
            each.score,
            classes.get(each.suggested),
            (numbers[os.path.abspath(each.path)], classes[each.label]),
            *([(numbers[os.path.abspath(each.other)], classes[each.suggested or each.label])] if each.other else []),
        )
        for each in findings
    )
    unreadable = {numbers[os.path.abspath(each.path)] for each in findings if each.finding == "unreadable"}
    readable = [number for number in range(len(paths)) if number not in unreadable]
    with closing(_pictures([paths[number] for number in readable], session, observer)) as pictures:
        values = {
            "counts": Counter(each.finding for each in findings),
            "model": session.name,
            "key": _key(audited),
            "class_rows": [
                (shown_class(audited.names.get(name, name), index), csv_row("", name)[1:])
                for name, index in classes.items()
            ],
            "image_rows": (
                (shown_text(image), csv_row(image, ""), "" if number in unreadable else next(pictures))
                for number, image in enumerate(paths)
            ),
            "finding_rows": rows,
            "earlier": earlier,
            "readable": len(readable),
            "KINDS": KINDS,
            "MOST_PICTURES": MOST_PICTURES,
        }
        write_template(path, "audit.html", vars(audited) | values, _SCRIPTS, "img-src data: file:")


def _numbered_images(findings: Sequence[Finding]) -> tuple[list[str], dict[str, int]]:
    """The findings' images, each once, and their numbers by absolute path. The surest of every kind come first."""
    paths, numbers = list[str](), dict[str, int]()
    for place in round_robin(range(len(findings)), lambda place: findings[place].finding, int):
        for path in filter(None, (findings[place].path, findings[place].other)):
            if numbers.setdefault(os.path.abspath(path), len(paths)) == len(paths):
                paths.append(path)
    return paths, numbers


def _pictures(paths: Sequence[str], session: Session, observer: Observer) -> Generator[str, None, None]:
    """Each image's URL: the whole picture as data, or past the limit its own file, if it has one."""
    held = paths[:MOST_PICTURES]
    side = SIDE if len(held) <= MOST_AT_FULL_SIDE else SMALL_SIDE
    options = ImageOptions(replace(session.network.preprocessing.adjusted(side, "pad"), interpolation="bicubic"))
    with observer.working("report", len(held)) as advance:
        for path, pixels in zip(held, Predictor(session, options).pixels(held), strict=True):
            advance(1)
            if isinstance(pixels, ImageError):
                yield _file_url(path)
            else:
                yield f"data:image/jpeg;base64,{in_base64(thumbnail(pixels, side, PICTURE_BYTES // len(held)))}"
    yield from map(_file_url, paths[MOST_PICTURES:])


def _file_url(path: str) -> str:
    return Path(path).absolute().as_uri() if os.path.isfile(path) else ""


def _key(audited: Audited) -> str:
    """What the browser stores the decisions under. It has one store for all local files, whatever their names."""
    digest = hashlib.blake2b(ascii((audited.classes, audited.corrections)).encode(), digest_size=16)
    for each in audited.findings:
        digest.update(ascii((os.path.abspath(each.path), each)).encode())
    return digest.hexdigest()
