"""`resrun audit`, and `resrun.audit`."""

import logging
from collections import Counter
from dataclasses import astuple, fields, replace
from itertools import chain

from resrun.data.label_names import names_beside
from resrun.data.lists.dataset import Dataset
from resrun.data.lists.labels import label_indices, new_classes
from resrun.data.lists.layouts import read_for_training
from resrun.evaluation.audit import Auditor
from resrun.evaluation.samples import Samples
from resrun.jobs.opening import auto_by_default, open_session
from resrun.jobs.requests import Audit
from resrun.jobs.sinks.formats import csv_line, csv_path
from resrun.jobs.sinks.lines import check_text_output, lines_to
from resrun.models.results import Finding
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.white_level import preprocessing_for
from resrun.system.outputs import OutputFile
from resrun.system.text import counted, printable, table

log = logging.getLogger("resrun")

COLUMNS = tuple(column.name for column in fields(Finding))

Classes = tuple[tuple[str, ...], tuple[str, ...]]  # of the training images, and of the validation images


def audit(request: Audit, observer: Observer) -> None:
    to = request.destination
    inputs = request.inputs.data, request.val, request.model.model, request.inputs.lists.corrections
    if to.output:
        check_text_output(OutputFile(to.output, to.overwrite), inputs)
    if to.report:
        from resrun.jobs.sinks.report import check_report
        from resrun.report.findings import Audited, write_findings

        check_report(to.report, to, inputs, to.output)
    dataset, val = read_for_training(request.inputs.data, request.val, request.inputs.lists, holds_out=False)
    session = open_session(request.model, auto_by_default(request.resources))
    classes = _classes_of(dataset, val)
    found = findings_in(dataset, val, session, observer, classes)
    counts = ", ".join(f"{kind} {count:,}" for kind, count in Counter(each.finding for each in found).items())
    log.info("Findings among %s: %s.", counted(len(dataset), "image"), counts or "none")
    if not val:
        log.info("Leaks: not checked, as there is no validation set. Give one with --val.")
    try:
        with lines_to(to.output) as write:
            if to.output:
                write(csv_line(COLUMNS))
                for each in found:
                    write(csv_line([csv_path(each.path), *astuple(each)[1:-1], csv_path(each.other)]))
            elif found:
                write(table([COLUMNS, *(tuple(printable(str(cell)) for cell in astuple(each)) for each in found)]))
    finally:
        if to.report:  # even if the reader of those lines has gone, as `head` does
            labels = list(dict.fromkeys(chain(*classes)))
            names = names_beside(dataset, labels)
            audited = Audited(request.inputs.data, len(dataset), labels, found, bool(val), dataset.corrections, names)
            write_findings(to.report, audited, _corrections_row, session, observer)
            log.info("Wrote the report %s.", to.report)


def _corrections_row(path: str, label: str) -> str:
    return csv_line([csv_path(path), label])


def _classes_of(dataset: Dataset, val: Dataset | None) -> Classes:
    return new_classes(dataset), new_classes(val) if val else ()


def findings_in(
    dataset: Dataset, val: Dataset | None, session: Session, observer: Observer, both_classes: Classes | None = None
) -> list[Finding]:
    """Audit the training and validation images with the model. Each set numbers its own classes."""
    classes, val_classes = both_classes or _classes_of(dataset, val)
    preprocessing = preprocessing_for(session, chain(dataset.paths, val.paths if val else ()))
    session.network = replace(session.network, preprocessing=preprocessing)
    held = Samples(val.paths, label_indices(val, val_classes, {})) if val else None
    samples = Samples(dataset.paths, label_indices(dataset, classes, {}))
    return Auditor(session, observer).findings(samples, classes, held, val_classes)
