"""The job's counts by class and by cell of the confusion matrix, cut to what a page can hold."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from resrun.models.results import Evaluation
from resrun.report.tally import PLAIN, TalliedImage, Tally

MOST_CLASSES = 2500  # above the two for each single-label picture, which are always listed
MOST_CELLS = 20_000


def tables(
    tally: Tally, evaluation: Evaluation | None, shown: Sequence[TalliedImage], name: Callable[[int], str]
) -> dict[str, Any]:
    """What the page's scripts read. `bands`, and a class's `labelled` and `predicted`, are split by `outcomes`."""
    outcomes = {row: each for row, (each, count) in enumerate(tally.outcomes.items()) if count or each == PLAIN}
    rows, sizes = list(outcomes), tally.predicted.sum(0) + tally.labelled.sum(0)
    needed = [index for entry in shown for index in (*entry.answers, *entry.labels)]
    largest = [index for index in np.argsort(-sizes, kind="stable")[:MOST_CLASSES].tolist() if sizes[index]]
    listed = set(list(dict.fromkeys(needed + largest))[:MOST_CLASSES])

    changes = {each.index: each for each in evaluation.changes.classes} if evaluation and evaluation.changes else {}
    confusions = evaluation.confusions if evaluation else {}
    pictured = {(entry.label, entry.predicted) for entry in shown}
    mistakes = (cell for cell in confusions if cell[0] != cell[1] and listed.issuperset(cell))
    cells = heapq.nsmallest(MOST_CELLS, mistakes, lambda cell: (cell not in pictured, -confusions[cell], cell))
    cells.sort(key=lambda cell: (-confusions[cell], cell))
    return {
        "labelled": evaluation is not None,
        "multiLabel": tally.multi_label,
        "outcomes": list(outcomes.values()),
        "bands": tally.bands[rows].tolist(),
        "classes": [
            {
                "index": index,
                "name": name(index),
                "labelled": tally.labelled[rows, index].tolist(),
                "predicted": tally.predicted[rows, index].tolist(),
                "right": int(tally.right[index]),
            }
            | ({} if tally.thresholds is None else {"threshold": float(tally.thresholds[index])})
            | ({"fixed": changes[index].fixed, "broken": changes[index].broken} if index in changes else {})
            for index in sorted(listed)
        ],
        "classesInJob": int(np.count_nonzero(sizes)),
        "mistakes": [(*cell, confusions[cell]) for cell in cells],  # the commonest first
        "mistakesLeftOut": sum(count for (true, guess), count in confusions.items() if true != guess)
        - sum(map(confusions.__getitem__, cells)),
    }
