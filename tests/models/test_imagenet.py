from resrun.models.imagenet import class_names, default_classes, wordnet_ids


def test_names_line_up_with_ids():
    names, ids = class_names(), wordnet_ids()
    assert len({name.lower() for name in names}) == len(set(ids)) == 1000
    assert list(ids) == sorted(ids)
    assert (ids[892], names[892]) == ("n04548280", "wall clock")
    assert (names[0], names[134], names[517], names[999]) == (
        "tench",
        "crane bird",
        "construction crane",
        "toilet tissue",
    )


def test_other_counts_get_indices():
    assert default_classes(1000) == class_names()
    assert default_classes(3) == ("0", "1", "2")
