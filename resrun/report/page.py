"""Writing the page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from resrun.errors import writing
from resrun.evaluation.samples import Unreadable
from resrun.models.results import Evaluation
from resrun.report import curves
from resrun.report.pictures import Pictures
from resrun.report.policy import assets, in_base64
from resrun.report.tables import tables
from resrun.report.tally import BANDS, OUTCOMES, TalliedImage, Tally
from resrun.report.text import LONGEST_NAME, shown_class, shown_text
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.system.atomic import replacing
from resrun.system.text import counted
from resrun.training.history import Epoch, saved_epoch
from resrun.version import __version__

# Each uses those before it.
_SCRIPTS = "helpers.js", "address.js", "job.js", "cards.js", "gallery.js", "classes.js", "matrix.js", "changes.js"


@dataclass(frozen=True)
class Contents:
    kind: str  # the heading's first words
    subject: str  # what the user named as the images
    tally: Tally
    unreadable: Unreadable
    evaluation: Evaluation | None = None
    history: Sequence[Epoch] = ()
    min_probability: float | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    why_saved: str = ""  # if the saved epoch is not the one with the best score
    headline: Mapping[str, float] | None = None  # shown in place of the evaluation's scores, if those are inflated


def write_page(
    path: Path,
    contents: Contents,
    session: Session,
    pictures_of: Callable[[Sequence[TalliedImage]], Pictures],
    observer: Observer,
) -> None:
    tally, evaluation = contents.tally, contents.evaluation
    classes = session.network.classes  # Jinja's reference cycles would keep the session, and its file, open

    def class_name(index: int) -> str:
        return shown_class(classes[index], index)

    def cell_size(entry: TalliedImage) -> int:
        if evaluation and entry.label is not None:
            return evaluation.confusions.get((entry.label, entry.predicted), 0)
        return int(tally.predicted[OUTCOMES.index(entry.outcome), entry.predicted])

    shown = tally.chosen(cell_size)
    pictures = pictures_of(shown)
    epochs = curves.thinned(contents.history) if contents.history else []
    values = {
        "shown": len(shown),
        "notable": {entry.number: rank for rank, entry in enumerate(tally.notable())},
        "pictures": observer.over("report", pictures, len(shown)),
        "no_maps": pictures.no_maps,
        "tables": tables(tally, evaluation, shown, class_name),
        "epochs": epochs,
        "saved": saved_epoch(epochs) if epochs else None,
        "charts": curves.charts(epochs) if epochs else [],
    }
    write_template(path, "page.html", vars(contents) | values, _SCRIPTS, class_name=class_name)


def write_template(
    path: Path,
    name: str,
    values: Mapping[str, Any],
    scripts: Sequence[str] = (),
    allowed: str = "img-src data:",
    **filters: Callable[..., Any],
) -> None:
    own = assets("resrun.report", scripts, allowed)
    stream = _environment(text=shown_text, **filters).get_template(name).generate(**values, **own, version=__version__)
    with writing(path), replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.writelines(stream)


def _environment(**filters: Callable[..., Any]) -> Environment:
    environment = Environment(
        loader=PackageLoader("resrun.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.globals.update(BANDS=BANDS, WIDTH=curves.WIDTH, HEIGHT=curves.HEIGHT, LONGEST_NAME=LONGEST_NAME)
    environment.filters.update(
        filters,
        base64=in_base64,
        counted=counted,
        number="{:,}".format,
        percent="{:.1%}".format,
    )
    return environment
