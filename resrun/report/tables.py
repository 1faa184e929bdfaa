"""The job's counts by class and by cell of the confusion matrix, cut to what a page can hold."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from resrun.models.results import Evaluation
from resrun.report.tally import TalliedImage, Tally

MOST_CLASSES = 2500  # above the two for each picture that are always listed
MOST_CELLS = 20_000


def tables(
    tally: Tally, evaluation: Evaluation | None, shown: Sequence[TalliedImage], name: Callable[[int], str]
) -> dict[str, Any]:
    """What the page's scripts read. `flagged` counts the mistaken or unsure among a class's `predicted`."""
    predicted = tally.predicted.sum(0)
    labelled = np.zeros_like(predicted)
    for score in evaluation.classes if evaluation else ():
        labelled[score.index] = score.images
    sizes = predicted + labelled
    needed = [index for entry in shown for index in (entry.predicted, entry.label) if index is not None]
    largest = [index for index in np.argsort(-sizes, kind="stable")[:MOST_CLASSES].tolist() if sizes[index]]
    listed = set(list(dict.fromkeys(needed + largest))[:MOST_CLASSES])

    confusions = evaluation.confusions if evaluation else {}
    pictured = {(entry.label, entry.predicted) for entry in shown}
    mistakes = (cell for cell in confusions if cell[0] != cell[1] and listed.issuperset(cell))
    cells = heapq.nsmallest(MOST_CELLS, mistakes, lambda cell: (cell not in pictured, -confusions[cell], cell))
    cells.sort(key=lambda cell: (-confusions[cell], cell))
    return {
        "labelled": evaluation is not None,
        "multiLabel": evaluation is not None and evaluation.map is not None,
        "bands": tally.bands.tolist(),
        "classes": [
            {
                "index": index,
                "name": name(index),
                "labelled": int(labelled[index]),
                "predicted": int(predicted[index]),
                "flagged": int(tally.predicted[1, index]),
            }
            for index in sorted(listed)
        ],
        "classesInJob": int(np.count_nonzero(sizes)),
        "mistakes": [(*cell, confusions[cell]) for cell in cells],  # the commonest first
        "mistakesLeftOut": sum(count for (true, guess), count in confusions.items() if true != guess)
        - sum(map(confusions.__getitem__, cells)),
    }
