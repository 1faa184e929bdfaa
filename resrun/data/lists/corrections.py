"""--corrections: rows of `path,label` that replace a data set's labels, or drop its images."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from resrun.data import files
from resrun.data.lists.dataset import JOINER, WHOLE, Dataset, missing_among, plain_label
from resrun.data.lists.labels import are_integers, spelling_key
from resrun.data.lists.names import has_suffix
from resrun.data.lists.options import NO_SEPARATOR
from resrun.data.lists.packed import Coded
from resrun.data.lists.problems import Problems, quoted, quoted_list
from resrun.data.lists.sheets import texts_of
from resrun.data.lists.tags import tags_of
from resrun.data.lists.text import PADDING, ListText
from resrun.errors import DataError
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

COLUMNS = ["path", "label"]
_MOST_TITLE_ROWS = 20
_ESCAPED_FORMULA = re.compile(r"^'(?=\s*[=+\-@])")  # as resrun writes a label that a spreadsheet would run


class Correction(NamedTuple):
    line: int
    path: str  # as written
    label: str  # empty to drop the image


def read_corrections(file: str, classes: Set[str]) -> list[Correction]:
    """A label such as `N/A` is empty, unless it is one of the `classes`."""
    text, problems = texts_of(file)[0], Problems(file)
    rows, header = _below_header(text, file)
    corrections = []
    for line, written, fields in rows:
        cells = _filled(fields or [])
        cells = cells if header == COLUMNS or len(cells) > 2 else [*cells, "", ""][1::-1]
        if not (0 < len(cells) <= 2 and cells[0]):
            advice = "Put quotes round a path or a label that holds the separator."
            problems.add(line, f"{quoted(written.strip())} is not a path and a label", advice)
        elif [cell.lower() for cell in cells] != COLUMNS:  # the header comes again where files were concatenated
            label = _ESCAPED_FORMULA.sub("", "".join(cells[1:]))
            corrections.append(
                Correction(line, cells[0], "" if missing_among([label]) - classes else plain_label(label))
            )
    problems.raise_if_any()
    return corrections


def _below_header(text: ListText, file: str) -> tuple[Iterator[tuple[int, str, list[str] | None]], list[str]]:
    """The rows below the header, and the header. A third column is refused, since it might hold the new labels."""
    for delimiter in ",;\t":
        rows = text.rows(delimiter)
        for _, written, fields in islice(rows, _MOST_TITLE_ROWS):
            if sorted(header := _filled([cell.lower() for cell in fields or ()])) == sorted(COLUMNS):
                return rows, header
            if "finding" in header:
                raise DataError(
                    f"{file} holds an audit's findings. Decide on them in the audit's --report, which saves corrections"
                )
            if any(map(has_suffix, written.strip(PADDING).split(delimiter))):  # a correction, which is no title
                break
    raise DataError(f"{file} must start with the line {','.join(COLUMNS)}, and have no other columns")


def corrected(file: str, used: Sequence[Dataset], splits: Iterable[Dataset], is_scoring: bool) -> list[Dataset]:
    """The `used` data sets with their corrections. A row may also name an image of their other `splits`.

    One file corrects an audit's training and validation images, so scoring takes only its own share of the rows.
    """
    corrections, problems = read_corrections(file, set(chain(*(each.labels for each in used)))), Problems(file)
    matches = _matches(corrections, used, file)
    if any(os.path.abspath(each.path) not in map(os.path.abspath, matches[each]) for each in corrections):
        matches = _matches(corrections, [*used, *splits], file)
    others = {each for each in corrections if not matches[each] and files.is_file(each.path)}
    if is_scoring and others and any(matches.values()):
        log.warning("%s: left out %s for images that are not in %s.", file, counted(len(others), "row"), used[0].source)
        corrections = [each for each in corrections if each not in others]
    is_numbered = all(are_integers(list(_classes(dataset))) for dataset in used)
    labels: dict[str, dict[str, Correction]] = defaultdict(dict)
    for each in corrections:
        if not matches[each]:
            advice = f"Write each path as the data set has it, such as {quoted(used[0].paths[0])}, or remove its row."
            advice += " If it is a validation image, give its data set as --val." * (each in others and not is_scoring)
            sources = " or ".join(dataset.source for dataset in used)
            problems.add(each.line, f"{quoted(each.path)} is no labelled image of {sources}", advice)
        elif len(set(map(os.path.abspath, matches[each]))) > 1:
            problems.add(
                each.line, f"{quoted(each.path)} could be {quoted_list(matches[each])}", "Give its whole path."
            )
        elif is_numbered and re.search(r"[^\d\s|;,+-]", each.label):
            advice = f"The labels of {used[0].source} are integers, so write each class's number."
            problems.add(each.line, f"{quoted(each.label)} is a name", advice)
        for path in matches[each]:
            own = labels[path]
            own.setdefault(spelling_key(each.label), each)
            if len(own) > 1 and ("" in own or not used[0].options.multi_label):
                first = next(iter(own.values())).line
                problems.add(each.line, f"line {first} corrects {quoted(each.path)} in another way", "Keep one row.")
    problems.raise_if_any()
    by_path = {path: [each.label for each in own.values() if each.label] for path, own in labels.items()}
    return [_applied(by_path, dataset, file) for dataset in used]


def _filled(cells: list[str]) -> list[str]:
    """The cells up to the last that is not empty."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _matches(corrections: Sequence[Correction], datasets: Iterable[Dataset], file: str) -> dict[Correction, list[str]]:
    """Each correction's images: those that its path leads to, or else those whose paths end in it."""
    names = {_as_written(each.path).rpartition("/")[2] for each in corrections}
    paths = chain.from_iterable(dataset.paths for dataset in datasets)
    by_ending = defaultdict[str, dict[str, None]](dict)
    for path in (path for path in paths if _as_written(os.path.basename(path)).rpartition("/")[2] in names):
        for ending in _endings(path):
            by_ending[ending][path] = None

    def images(path: str) -> list[str]:
        places = os.path.abspath(path), os.path.abspath(os.path.join(os.path.dirname(file), path))
        keys = *map(_as_written, (*places, os.path.realpath(path))), re.sub(r"^(\.\./)+", "", _as_written(path))
        return next((list(by_ending[key]) for key in keys if key in by_ending), [])

    return {each: images(each.path) for each in corrections}


def _endings(path: str) -> Iterator[str]:
    """`b.jpg`, `a/b.jpg` and so on, up to the whole path; and that path without symbolic links."""
    parts = _as_written(os.path.abspath(path)).split("/")
    yield from ("/".join(parts[start:]) for start in range(len(parts)))
    yield _as_written(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


def _as_written(path: str) -> str:
    """One spelling of a path, whether it was typed, or escaped as in resrun's own CSV files."""
    return os.path.normpath(printable(path).strip(PADDING).replace("\\", "/")).replace(os.sep, "/")


def _classes(dataset: Dataset) -> set[str]:
    return set(chain(*tags_of(dataset).values())) if dataset.options.multi_label else set(dataset.labels)


def _applied(by_path: dict[str, list[str]], dataset: Dataset, file: str) -> Dataset:
    is_multi_label = dataset.options.multi_label
    known = _classes(dataset)
    # A label with a control character was escaped when it was written.
    spelled = {spelling_key(plain_label(printable(name))): name for name in known}
    labels, kept, new, changed = Coded(), [], set[str](), 0
    for row, (path, label) in enumerate(zip(dataset.paths, dataset.labels, strict=True)):
        if cells := by_path.get(path):
            cells = [tag for cell in cells for tag in _tags(cell, known, dataset)] if is_multi_label else cells
            names = [spelled.get(spelling_key(name), name) for name in cells]
            label = JOINER.join(WHOLE * is_multi_label + name for name in names)
            new, changed = new | set(names) - known, changed + 1
        labels.append(label)
        if cells != []:
            kept.append(row)
    if not kept:
        raise DataError(f"{file} drops every image of {dataset.source}")
    log.info(
        "%s relabels %s of %s, and drops %s%s.",
        *(file, counted(changed, "image"), dataset.source, f"{len(dataset) - len(kept):,}"),
        f". Its new classes are {quoted_list(sorted(new))}" if new else "",
    )
    return replace(dataset, labels=labels, corrections=by_path, uncorrected=dataset).subset(kept)


def _tags(cell: str, known: Set[str], dataset: Dataset) -> list[str]:
    separator = dataset.options.tag_separator
    if cell in known or separator == NO_SEPARATOR:
        return [cell]
    pattern = re.escape(separator) if separator else " " if set(cell.split()) <= known else "[|;,]"
    return list(filter(None, map(plain_label, re.split(pattern, cell))))
