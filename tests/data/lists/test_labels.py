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


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["cat", "cat"], "a single class, 'cat'"),
        (["1", "2", "N/A"], "integers except for 'N/A'"),
        (["cat", "Cat.", "dog"], "'Cat.', 'cat'"),
        ([str(n) for n in range(30)], "30 classes for 30 images"),
    ],
)
def test_odd_classes_get_a_warning(labels, warning, caplog):
    assert set(new_classes(labelled(*labels))) == set(labels)
    assert warning in caplog.text


def test_are_integers():
    assert are_integers(["1", "-1", "10"])
    assert not any(map(are_integers, ([], ["1", "cat"], ["1.5"], ["²"])))


def test_the_models_mapping_holds_where_a_class_is_absent():
    indices = label_indices(labelled("rose", "daisy"), ["daisy", "iris", "rose"])
    assert indices.tolist() == [2, 0]
    assert indices.dtype == np.int64


def test_integers_are_names_where_the_model_has_such_names():
    assert label_indices(labelled("1", "10", "2"), ["01", "2", "10"]).tolist() == [0, 2, 1]
    for classes in (["1", "2", "10"], ["1", "2", "other"]):
        with pytest.raises(DataError, match="line 2: the label '0'"):
            label_indices(labelled("0"), classes)


def test_integers_are_otherwise_indices():
    assert label_indices(labelled("1", "0", "cat"), ["cat", "dog"]).tolist() == [1, 0, 0]
    for label in ("2", "-1"):
        with pytest.raises(DataError, match="by index 0 to 1"):
            label_indices(labelled(label), ["cat", "dog"])
    with pytest.raises(DataError, match="the label '1'"):
        label_indices(labelled("1"), ["cat", "dog"], integers_are_indices=False)


def test_aliases_tell_apart_classes_of_one_name():
    classes, aliases = ["crane", "wall clock", "crane"], {"n04548280": 1, "n03126707": 2}
    assert label_indices(labelled("n04548280", "n03126707"), classes, aliases=aliases).tolist() == [1, 2]
    with pytest.raises(DataError, match="'crane' names several"):
        label_indices(labelled("crane"), classes, aliases=aliases)


def test_unknown_labels_are_reported_together():
    with pytest.raises(DataError) as caught:
        label_indices(labelled("cow", "cat", "Dog"), ["cat", "dog"], integers_are_indices=False)
    assert str(caught.value).splitlines() == [
        "val.txt has 2 problems:",
        "  line 2: the label 'cow' is not one of the model's classes",
        "  line 4: the label 'Dog' is not one of the model's classes",
        "The model's classes are 'cat', 'dog'.",
    ]
