from pathlib import Path

import pytest

from resrun.data.lists.downloads import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.data.lists.tags import tagged
from resrun.errors import DataError
from resrun.models import imagenet

LABELS = ["70", "30", "70", "30", "70", "30"]


def labels(header, row, **options):
    lines = [header]
    for n, label in enumerate(LABELS):
        Path(f"{n}.png").touch()
        fields = {"x": 9 + 2 * n, "y": 20 - n, "X": 50 + n, "Y": 60 + n, "on": int(label == "70"), "off": n % 2}
        lines.append(row.format(path=f"{n}.png", label=label, **fields))
    Path("list.txt").write_text("\n".join(lines))
    return list(read_dataset("list.txt", ListOptions(**options)).labels)


@pytest.mark.parametrize("delimiter", ",\t ")
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path},n{label},{x},{y},{X},{Y}"),
        ("", "{path},{label},{x},{y},{X},{Y}"),
        ("", "{path},{label},{X},{Y},{x},{y}"),
        ("", "{path},{x},{y},{X},{Y},{label}"),
        ("", "{path},{X},{Y},{x},{y},{label}"),
        ("", "{path},{label},0.{X},0.{Y},0.{x},0.{y}"),
        ("", "{path},{label},0.{X}1"),
        ("file,kind,xmin,ymin,xmax,ymax", "{path},{label},{x},{y},{X},{Y}"),
        ("file,x,y,w,h,kind", "{path},{x},{y},{X},{Y},{label}"),
        ("file,n30,n70", "{path},{off},{on}"),
        ("file,30,5,70", "{path},{off}.0,0.0,{on}.0"),
        ("file,label,is_valid", "{path},{label},{on}"),
    ],
)
def test_the_label_among_other_columns(header, row, delimiter, caplog):
    found = labels(header.replace(",", delimiter), row.replace(",", delimiter))
    assert [label.lstrip("n") for label in found] == LABELS
    assert not caplog.text


def test_of_several_the_last_is_taken_with_a_warning(caplog):
    assert labels("", "{path},{label},pug") == ["pug"] * 6
    assert "--label-column" in caplog.text
    assert labels("", "{path},{label},pug", label_column="2") == LABELS


@pytest.mark.parametrize("cell", ["", "n/a"])
def test_a_bad_cell_does_not_change_what_its_column_is(cell):
    labels("", "{path},{label}")
    for label in "pug", "70":
        rows = [f"{n}.png,{label},{cell if n == 2 else n + 3},4,{50 + n},{60 + n}" for n in range(6)]
        Path("list.txt").write_text("\n".join(rows))
        assert set(read_dataset("list.txt").labels) == {label}
    Path("list.txt").write_text("file,a,b\n" + "0.png,0,1\n" * 5 + f"1.png,{cell},0")
    with pytest.raises(DataError, match=r"line 7: '1.png' has (no label|a value other than 0 or 1)"):
        read_dataset("list.txt")


def test_class_columns_with_no_header_are_numbered():
    assert labels("", "{path},{off},0,{on}") == ["2", "0"] * 3


def test_several_marks_in_a_row():
    with pytest.raises(DataError, match=r"(?s)line 2: '0.png' has 2 labels: 'a, b'.*--multi-label.*--label-column"):
        labels("file,a,b", "{path},{on},1")
    assert labels("file,a,b", "{path},{on},1", label_column="a") == ["1", "0"] * 3


@pytest.mark.parametrize("row", ["{path},a\n{path},b", "{path},a|{label}"])
def test_several_labels_for_an_image_get_a_warning(row, caplog):
    labels("", row)
    assert "--multi-label" in caplog.text


@pytest.mark.parametrize(
    "names", ["bee:flower:bee flower", "a b:b a", "0 16:7", "cat:dog:cat, dog", "a;b:a", "['a', 'b']:['a']"]
)
def test_tags(names):
    assert tagged(set(names.split(":")))


def test_names_of_several_words_are_not_tags():
    assert not tagged({"golden retriever", "retriever", "labrador retriever", "salt & pepper", "N/A", "Boeing 737"})
    assert not tagged(set(imagenet.class_names()))
