import numpy as np
import pytest

from resrun.data.lists.dataset import Dataset
from resrun.data.lists.labels import are_integers, label_indices, new_classes
from resrun.errors import DataError


def labelled(*labels):
    return Dataset("val.txt", ["a.png"] * len(labels), labels, range(2, len(labels) + 2))


def test_integers_are_in_numeric_order_and_names_are_sorted(caplog):
    assert new_classes(labelled("10", "2", "-1", "2")) == ("-1", "2", "10")
    assert new_classes(labelled("rose", "daisy", "rose")) == ("daisy", "rose")
    assert not caplog.text


@pytest.mark.parametrize("other", ["Great Dane", "great_dane", "great-dane", "great dane.", "great dane;"])
def test_spellings_of_a_name_are_one_class(other):
    dataset = labelled(other, "great dane", "pug", "great dane")
    assert new_classes(dataset) == ("great dane", "pug")
    assert label_indices(dataset, new_classes(dataset), {}).tolist() == [0, 0, 1, 0]


def test_one_word_among_integers_is_refused_by_line():
    with pytest.raises(DataError, match="'about 3' on line 4"):
        new_classes(labelled("1", "2", "about 3", "1"))
    assert new_classes(labelled("1", "2", "blank", "blank")) == ("1", "2", "blank")


def test_names_that_differ_stay_apart():
    assert len(new_classes(labelled("A", "a", "A-", "C++", "C", "-1", "1"))) == 7
    assert label_indices(labelled("cat", "Cat"), ["Cat", "cat"], {}).tolist() == [1, 0]


def test_are_integers():
    assert are_integers(["1", "-1", "10"])
    assert not any(map(are_integers, ([], ["1", "cat"], ["1.5"], ["²"])))


def test_the_models_mapping_holds_where_a_class_is_absent():
    indices = label_indices(labelled("rose", "daisy"), ["daisy", "iris", "rose"], {})
    assert indices.tolist() == [2, 0]
    assert indices.dtype == np.int64


def test_aliases_tell_apart_classes_of_one_name():
    classes, aliases = ["crane", "wall clock", "crane"], {"n04548280": 1, "n03126707": 2}
    assert label_indices(labelled("n04548280-wall_clock", "n03126707"), classes, aliases=aliases).tolist() == [1, 2]
    with pytest.raises(DataError, match="'crane' names several"):
        label_indices(labelled("crane"), classes, aliases=aliases)


def test_unknown_labels_are_reported_together():
    with pytest.raises(DataError) as caught:
        label_indices(labelled("cow", "cat", "Doe"), ["cat", "dog"], {})
    assert str(caught.value).splitlines() == [
        "val.txt has 2 problems:",
        "  line 2: the label 'cow' is not one of the model's classes",
        "  line 4: the label 'Doe' is not one of the model's classes",
        "The model's classes are 'cat', 'dog'.",
    ]
