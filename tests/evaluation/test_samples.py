import numpy as np

from resrun.evaluation.samples import Samples, at_most, stratified

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 4], [100, 30, 1, 9]))


def test_each_class_gives_its_share_but_never_its_last_image():
    for share, expected in (0.1, [10, 3, 0, 0, 1]), (0.9, [90, 27, 0, 0, 8]):
        assert np.bincount(LABELS[stratified(LABELS, share, np.random.default_rng(1))]).tolist() == expected


def test_a_subset_has_every_class_and_keeps_paths_with_their_labels():
    subset = at_most(Samples([str(label) for label in LABELS], LABELS), 15, np.random.default_rng(0))
    assert np.bincount(subset.labels).tolist() == [10, 3, 1, 0, 1]
    assert list(map(int, subset.paths)) == subset.labels.tolist()
