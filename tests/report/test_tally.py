import tracemalloc
from collections import Counter
from operator import itemgetter

import numpy as np

from resrun.evaluation.samples import MOST_UNREADABLE, Unreadable
from resrun.models.tasks.single_label import SINGLE_LABEL
from resrun.report.sample import TopItems, round_robin
from resrun.report.tally import MOST_PICTURES, WORKING_BYTES, Tally


def test_a_shortlist_is_what_sorting_the_whole_stream_gives_in_any_order():
    rng = np.random.default_rng(0)
    items = list(zip(rng.permutation(5000).tolist(), rng.zipf(1.5, 5000).tolist(), strict=True))
    ranks, seen = {}, Counter()
    for path_hash, group in sorted(items):
        ranks[path_hash, group], seen[group] = seen[group], seen[group] + 1
    for size in 1, 40, 700:
        for stream in items, sorted(items), sorted(items, reverse=True):
            shortlist = TopItems(size, lambda some: round_robin(some, itemgetter(1), itemgetter(0)))
            for item in stream:
                shortlist.add(item)
            assert shortlist.items() == sorted(items, key=lambda item: (ranks[item], item))[:size]


def test_a_rare_class_and_the_least_confident_survive_a_flood():
    tally, confidences = Tally(3), np.random.default_rng(0).uniform(0.4, 1, 20_000)
    for number, confidence in enumerate(confidences.tolist()):
        tally.add_classified(
            f"{number}.jpg",
            [(1 if number % 5000 == 17 else 0, confidence)],
            "low-probability" if confidence < 0.5 else None,
        )
    chosen = tally.chosen(lambda entry: 1)
    numbers = [entry.number for entry in chosen]
    assert (len(numbers), numbers) == (MOST_PICTURES, sorted(set(numbers)))
    assert {17, 5017, 10_017, 15_017, *np.argsort(confidences)[:100].tolist()} <= set(numbers)
    assert sum(entry.flagged for entry in chosen) == MOST_PICTURES // 2
    assert np.histogram(numbers, 4, (0, 20_000))[0].min() > 200  # drawn from all of the job, not from its start
    assert tally.predicted.sum(0).tolist() == [19_996, 4, 0]
    assert tally.bands.sum(0).tolist() == np.histogram(confidences, 20, (0, 1))[0].tolist()
    assert tally.flagged == (confidences < 0.5).sum()


def test_with_a_thousand_classes_the_commonest_and_surest_mistakes_have_pictures():
    rng, tally, cells, sureness = np.random.default_rng(0), Tally(1000), Counter(), {}
    for number in range(20_000):
        label = number % 1000
        predicted = rng.choice([label, label + 1 if label < 30 else label, rng.integers(1000)], p=[0.2, 0.6, 0.2])
        logits = np.zeros(1000, np.float32)
        logits[predicted] = rng.uniform(1, 9)
        tally.add_scored(f"{number}.jpg", label, SINGLE_LABEL.probabilities(logits))
        cells[label, predicted] += 1
        if predicted != label:
            sureness[number] = logits.max()
    chosen = tally.chosen(lambda entry: cells[entry.label, entry.predicted])
    assert {(label, label + 1) for label in range(30)} <= {(entry.label, entry.predicted) for entry in chosen}
    assert [entry.number for entry in tally.notable()] == sorted(sureness, key=sureness.get, reverse=True)[:100]
    assert all(entry in chosen for entry in tally.notable())


def test_the_longest_paths_stay_within_what_is_set_aside():
    tracemalloc.start()
    tally, unreadable = Tally(10_000), Unreadable()
    for number in range(8000):
        path = f"😀{number}".ljust(4090, "x")
        tally.add_classified(path, [(number, 0.5 + rank / 100) for rank in range(5)], None)
        unreadable.add(path, path)
    tally.chosen(lambda entry: 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < WORKING_BYTES
    assert (unreadable.count, len(unreadable.first)) == (8000, MOST_UNREADABLE)
