"""`resrun optimize`, and `resrun.optimize`."""

import gc
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from resrun.data.lists.layouts import read_for_training
from resrun.errors import checked_number
from resrun.evaluation.samples import Unreadable, for_model, numbered
from resrun.evaluation.scoring import with_checked_order
from resrun.jobs.opening import auto_by_default, deadline_of, open_model, overrides_of, runtime_of
from resrun.jobs.requests import Optimize
from resrun.jobs.teaching import find_unlabelled, fingerprint_of, open_teacher, teaching_choices
from resrun.models.families.table import TEACHER_MODEL
from resrun.models.formats.model_file import save_network
from resrun.models.network import Network
from resrun.models.sources import open_network
from resrun.optimization.findings import Findings
from resrun.optimization.images import VAL_SPLIT, Images, divide, require_known_history
from resrun.optimization.judging import Judge
from resrun.optimization.making import Maker
from resrun.optimization.search import Search
from resrun.runtime.observer import Observer
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime
from resrun.runtime.white_level import preprocessing_for
from resrun.system.checksums import checksums
from resrun.system.outputs import OutputFile
from resrun.system.signals import terminate_as_interrupt
from resrun.training.distillation import Teacher, stored_answers
from resrun.training.feed import check_images
from resrun.training.nested import NestedRuns
from resrun.training.outputs import Outputs, claim
from resrun.training.recipe import Recipe
from resrun.training.unlabelled import check_unlabelled

log = logging.getLogger("resrun")


def optimize(request: Optimize, observer: Observer, show: Callable[[Findings], None] = lambda _: None) -> Findings:
    """Search, save the fastest model that qualifies, and write any report. `show` is called before the report."""
    to, deadline = request.destination, deadline_of(request.time_limit)
    max_loss = checked_number("max_loss", request.max_loss, 100)
    if to.report:
        from resrun.jobs.sinks.report import check_report
        from resrun.report.candidates import write_candidates

        check_report(to.report, to, (request.inputs.data, request.val, request.model.class_names))
    runtime = runtime_of(auto_by_default(request.resources))
    with terminate_as_interrupt(), claim(to.output, to.overwrite, to.resume) as outputs:
        _refuse_lost_files(outputs, to.resume, request.model.model, request.teaching.teacher)
        choices = {name: value for name in ("seed", "augment") if (value := getattr(request, name)) is not None}
        original, images = _checked_images(request, runtime, observer, choices)
        runs, teacher = NestedRuns(original, choices, runtime, observer, outputs.work, deadline), None
        if request.teaching.teacher is not None:
            teacher = Teacher.of(open_teacher(request.teaching.teacher, runtime), runs, len(images.sides.training))
        models = checksums(original.weights), original.preprocessing, teacher and checksums(teacher.network.weights)
        parts = images.sides.training, images.sides.validation, images.to_learn, images.unlabelled
        outputs.open_work(fingerprint_of((models, choices), *parts), to.resume)
        judge = Judge(images, len(original.classes), runtime, observer)
        search = Search(Maker(runs, judge, teacher, TEACHER_MODEL, stored_answers(runs)), max_loss / 100)
        try:
            finished = search.run()
            _save(chosen := search.chosen, outputs)
            counts = len(images.labelled or ()), search.unlabelled_images
            rest = *counts, original.task.multi_label, max_loss, runtime.threads, finished
            findings = Findings(search.candidates(), outputs.model if chosen else None, *rest)
            show(findings)
            if to.report:
                write_candidates(to.report, request.inputs.data, findings)
                log.info("Wrote the report %s.", to.report)
        except KeyboardInterrupt:
            outputs.advise_resuming()
            raise
        del search, teacher
        gc.collect()  # closes the files in `work`, as Windows needs to remove them
        if finished:
            outputs.remove_progress()
    return findings


def _refuse_lost_files(outputs: Outputs, resume: bool, *models: object) -> None:
    outputs.refuse_as_input(*models)
    OutputFile(outputs.model, True).check(os.fspath(each) for each in models if isinstance(each, str | os.PathLike))
    if resume:
        outputs.refuse_other_job(outputs.checkpoint, "of train")


def _save(chosen: Path | None, outputs: Outputs) -> None:
    """A resumed search may reject the model that it saved when it stopped, and must not leave that behind."""
    marker = outputs.work / "saved"
    if chosen:
        save_network(open_network(chosen), outputs.model)
        marker.touch()
    elif marker.exists():
        outputs.model.unlink(missing_ok=True)


def _checked_images(
    request: Optimize, runtime: Runtime, observer: Observer, choices: dict[str, object]
) -> tuple[Network, Images]:
    """The original, and the images that can be read, divided between training and comparing."""
    original = open_model(request.model.model, overrides_of(request.model), runtime)
    original.require_scores()
    lists = for_model(request.inputs.lists, original)
    dataset, val = read_for_training(request.inputs.data, request.val, lists, request.val_split is not None)
    require_known_history(original, val is not None, request.val_split)
    folders = teaching_choices(request.teaching).get("unlabelled", [])
    unlabelled, given = find_unlabelled(folders, request.teaching, lists), numbered(original, dataset, val)
    share = VAL_SPLIT if request.val_split is None else request.val_split
    recipe = Recipe.from_choices({"model": original.name, "val_split": share, **choices}, len(dataset), original.task)
    session, left_out = Session(original, runtime), Unreadable()
    preprocessing = preprocessing_for(session, chain(*(each.paths for each in given), unlabelled))
    original = session.network = replace(original, preprocessing=preprocessing)
    given = [
        check_images(each, session, observer, left_out, least, None).samples for least, each in enumerate(given, 1)
    ]
    given = [with_checked_order(session, each, observer) for each in given]
    extra = check_unlabelled(unlabelled, given, session, observer, left_out).samples if unlabelled else None
    return original, divide(given, extra, original, recipe)
