from pathlib import Path

import pytest

from resrun.data.lists.labels import new_classes
from resrun.data.lists.layouts import read_dataset, read_for_training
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
        fields["split"] = ("train", "test")[n % 2]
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
        ("file,label,is_blurry", "{path},{label},{on}"),
        ("file,site,Finding Labels,notes", "{path},s{off},{label},"),
        ("file,label_source,kind,date", "{path},web,{label},2024-01-1{off}"),
        ("file,classifier,ClassId", "{path},m{off},{label}"),
        ("file,kind,Bemerkung", "{path},{label},"),
        ("id,file,kind", "p{X},{path},{label}"),
        ("", "{path},{label},2024-01-1{off}"),
        ("", "{X},{label},{path}"),
        ("", "{path},{label},pug"),
        ("file,n30,n70,site", "{path},{off},{on},s"),
    ],
)
def test_the_label_among_other_columns(header, row, delimiter, caplog):
    if delimiter == " " and row.endswith((",", "pug")):
        pytest.skip("spaces cannot show an empty cell, or where a name ends")
    found = labels(header.replace(",", delimiter), row.replace(",", delimiter))
    assert [label.lstrip("n") for label in found] == LABELS
    assert not caplog.text


@pytest.mark.parametrize(
    ("header", "row", "column"),
    [
        ("", "{path},{label},s{off}", "2"),
        ("", "{path}, {off}, {label}", "3"),
        ("", "{path} {label} {off}", "2"),
        ("file,name,site", "{path},{label},s{off}", "name"),
        ("file,fine_label,coarse_label", "{path},{label},s{off}", "fine_label"),
        ("file,kind,cat,dog", "{path},{label},{on},{off}", "kind"),
    ],
)
def test_several_columns_that_could_be_the_label_are_refused_with_their_values(header, row, column):
    with pytest.raises(DataError, match=f"--label-column '{column}': 2 classes, such as '70', '30'"):
        labels(header, row)
    assert labels(header, row, label_column=column) == labels(header, row, remembered_columns=(column,)) == LABELS


def test_repeated_columns_are_joined_or_are_classes():
    assert labels("", "{path} B{off} {label}", label_column=["2", "3"]) == ["B0 70", "B1 30"] * 3
    assert labels("file,sex,a,b", "{path},s{off},{on},{off}", label_column=["a", "b"]) == ["a", "b"] * 3


@pytest.mark.parametrize(
    "cell",
    ["n{label} {x} {y} {X} {Y}", "n{label} 1 2 3 4 n{label} 5 6 7 8", '"{x},{y},{X},{Y},{label}"', "['{label}']"],
)
def test_a_label_and_a_box_in_one_cell(cell):
    assert [label.lstrip("n") for label in labels("id,PredictionString", "{path}," + cell)] == LABELS


def test_an_image_with_several_boxes_counts_once():
    assert labels("file,kind,x,y,w,h", "{path},{label},1,2,3,4\n{path},{label},5,6,7,8") == LABELS


@pytest.mark.parametrize("off", ["0", "-1", "FALSE", "", "0.0"])
def test_class_columns_beside_notes(off):
    notes = ["", "wet", "dark", "", "", ""]
    rows = [f"{n}.png,{'1' if n % 2 else off},{off if n % 2 else '1'},{notes[n]}" for n in range(6)]
    labels("", "{path},{label}")
    Path("list.txt").write_text("\n".join(["file,a,b,Bemerkung", *rows]))
    assert list(read_dataset("list.txt").labels) == ["b", "a"] * 3


def test_minus_one_beside_zero_is_refused_until_it_is_replaced():
    labels("", "{path},{label}")
    Path("list.txt").write_text(text := "file,a,b\n0.png,1.0,0.0\n1.png,-1.0,1.0\n2.png,0.0,1.0\n")
    with pytest.raises(DataError, match="'a' holds both 0 and -1"):
        read_dataset("list.txt", ListOptions(multi_label=True))
    Path("list.txt").write_text(text.replace("-1.0", "0"))
    assert list(read_dataset("list.txt").labels) == ["a", "b", "b"]


def test_a_column_that_says_whether_the_label_holds():
    assert labels("file,kind,Confidence", "{path},70,{on}\n{path},30,{off}") == LABELS
    for title, cell in ("verified", "{on}"), ("confidence", "0.{x}"):
        with pytest.raises(DataError, match=f"--ignore '{title}'"):
            labels(f"file,label,{title}", "{path},{label}," + cell)
        assert labels(f"file,label,{title}", "{path},{label}," + cell, ignore=title) == LABELS


@pytest.mark.parametrize(
    ("title", "names"),
    [
        ("split", ("train", "val", "test")),
        ("used for", ("TRAIN", "Validation", "Testing")),
        ("Usage", ("Training", "valid", "PrivateTest")),
        (None, ("train", "dev", "test")),
        ("is_valid", ("False", "True", "True")),
    ],
)
def test_a_column_of_splits(title, names):
    labels("", "{path},{label}")
    rows = [f"{n}.png,{names[max(0, n - 3)]},{label}" for n, label in enumerate(LABELS)]
    Path("list.txt").write_text("\n".join([f"file,{title},kind"] * bool(title) + rows))
    train, val = read_for_training("list.txt", None, ListOptions(), holds_out=False)
    assert (list(train.paths), val.paths[0]) == (["0.png", "1.png", "2.png", "3.png"], "4.png")
    assert list(read_dataset("list.txt").paths) == ["4.png", "5.png"][title != "is_valid" :]
    assert list(read_dataset("list.txt", ListOptions(ignore=title or "2")).labels) == LABELS


@pytest.mark.parametrize(("header", "row"), [("file,label,split", "{path},{label},{off}"), ("file,label,a,b", "")])
def test_splits_that_are_not_clear_are_refused(header, row):
    row, ignored = (row, ["split"]) if row else ("{path},{label},{split},{split}", ["a", "b"])
    with pytest.raises(DataError, match="--ignore"):
        labels(header, row)
    assert labels(header, row, ignore=ignored) == LABELS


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
    with pytest.raises(DataError, match=r"(?s)line 2: '0.png' has the labels 'a', 'b'.*--multi-label.*--label-column"):
        labels("file,a,b", "{path},{on},1")
    assert labels("file,a,b", "{path},{on},1", label_column="a") == ["1", "0"] * 3


@pytest.mark.parametrize("row", ["{path},a\n{path},b", "{path},a|{label}"])
def test_several_labels_for_an_image_are_refused(row):
    with pytest.raises(DataError, match="--multi-label"):
        labels("", row) and new_classes(read_dataset("list.txt"))
    assert new_classes(read_dataset("list.txt", ListOptions(multi_label=True)), multi_label=True)[-1] in "ab"


def test_labels_that_only_look_like_tags():
    labels("", "{path},a|{label}")
    with pytest.raises(DataError, match="--tag-separator none"):
        new_classes(read_dataset("list.txt"))
    assert new_classes(read_dataset("list.txt", ListOptions(tag_separator="none"))) == ("a|30", "a|70")


@pytest.mark.parametrize("odd", ["cat;wet", "cat,wet", "cat\n0.png\twet"])
def test_one_row_does_not_choose_the_separator_of_tags(odd):
    labels("", "{path},{label}")
    Path("list.txt").write_text(f"0.png\t{odd}\n1.png\tcat dry\n2.png\tdog wet\n3.png\tdog dry;\n")
    with pytest.raises(DataError, match=r"line 1.*--tag-separator ' '"):
        new_classes(read_dataset("list.txt", ListOptions(multi_label=True)), multi_label=True)
    found = new_classes(read_dataset("list.txt", ListOptions(multi_label=True, tag_separator=" ")), multi_label=True)
    assert found[-3:] == ("dog", "dry", "wet")


@pytest.mark.parametrize("names", ["bee:flower:bee flower", "a b:b a", "0 16:7", "cat:dog:cat, dog", "a;b:c"])
def test_tags(names):
    assert tagged(set(names.split(":")))


def test_names_of_several_words_are_not_tags():
    assert not tagged({"golden retriever", "retriever", "labrador retriever", "salt & pepper", "N/A", "Boeing 737"})
    assert not tagged(set(imagenet.class_names()))
