import os
import shutil
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from resrun.data.lists.labels import new_classes
from resrun.data.lists.layouts import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.data.lists.tags import tags_of
from resrun.errors import DataError
from resrun.jobs.sinks.formats import csv_line, csv_path

FILES = "cat/1.png", "cat/2.png", "dog/1.png", "dog/3.png"


@pytest.fixture(autouse=True)
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_images("pets", FILES)
    Path("list.txt").write_text("".join(f"pets/{name},{name[:3]}\n" for name in FILES))


def add_images(folder, names):
    for path in (Path(folder, name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(path, "PNG")


def options(text, file="fix.csv", encoding="utf-8", **more):
    Path(file).write_text(text, encoding)
    return ListOptions(corrections=Path(file), **more)


def labels(dataset):
    return {"/".join(path.split("/")[-2:]): label for path, label in zip(dataset.paths, dataset.labels, strict=True)}


EXPECTED = {"cat/1.png": "dog", "cat/2.png": "cat", "dog/1.png": "dog"}


@pytest.mark.parametrize("data", ["pets", "list.txt", "pets.zip", "{}/pets"])
@pytest.mark.parametrize("start", ["", "./", "pets/"])
def test_a_folder_a_list_and_a_zip_are_relabelled_and_stay_as_they_were(data, start, tmp_path):
    shutil.make_archive("pets", "zip", ".", "pets")
    given = options(f"path,label\n{start}cat/1.png,dog\n{start}dog/3.png,\n")
    assert labels(read_dataset(data.format(tmp_path), given)) == EXPECTED
    assert labels(read_dataset(data.format(tmp_path))) == {name: name[:3] for name in FILES}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Path;Label;\r\npets\\cat\\1.png;Dog;\r\n\r\n3.png;;\r\n", "utf-8-sig"),
        ('path\tlabel\n"cat/1.png"\t dog \ndog/3.png\tN/A\n', "utf-16"),
        ("path,label\ncat/1.png,dog\npath,label\ncat/1.png,dog\ndog/3.png", "utf-8"),
        ("label,path\ndog,cat/1.png\n,dog/3.png\n", "utf-8"),
        ("sep=;\nChecked in May;\n\npath;label\ncat/1.png;dog\ndog/3.png;\n", "utf-8"),
    ],
)
def test_corrections_as_people_save_them(text, encoding):
    assert labels(read_dataset("pets", options(text, "pets/corrections.csv", encoding))) == EXPECTED


def test_paths_and_labels_as_the_audit_writes_them():
    odd = ["=a/+1.png", '=a/"q", r.png', "=a/tab\t.png", os.fsdecode(b"=a/\xff.png"), "=a/back\\slash.png"]
    add_images("-odd", [*odd, "@b/1.png"])
    rows = [csv_line([csv_path(f"-odd/{name}"), "@b"]) for name in odd]
    assert set(read_dataset("-odd", options("\n".join(["path,label", *rows]))).labels) == {"@b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\ncat/9.png,dog\n", r"line 2: 'cat/9.png' is no labelled image of pets"),
        ("path,label\nat/1.png,dog\n", "is no labelled image"),
        ("path,label\n1.png,dog\n", "could be 'pets/cat/1.png', 'pets/dog/1.png'"),
        ("path,label\n2.png,dog\ncat/2.png,\n", "line 3: line 2 corrects 'cat/2.png' in another way"),
        ("path,label\n2.png,dog,cat\n", "is not a path and a label"),
        ("cat/1.png,dog\npath,label\n2.png,dog\n", "must start with the line path,label"),
        ("path,label,new\ncat/1.png,cat,dog\n", "no other columns"),
        ("cat/1.png,dog\n", "must start with the line path,label"),
        ("path,label,finding,score,suggested,other\ncat/1.png,cat,label,1,dog,\n", "holds an audit's findings"),
        ("path,label\n" + "\n".join(FILES), "drops every image"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(DataError, match=message):
        read_dataset("pets", options(text))


def test_one_file_corrects_every_split():
    for split in "train", "val", "test":
        add_images(f"set/{split}", FILES)
    given = options("path,label\ntrain/cat/1.png,dog\ntrain/dog/3.png,\nval/cat/2.png,dog\ntest/dog/1.png,cat\n")
    training, validation = read_for_training("set", None, given, holds_out=False)
    assert labels(training) == EXPECTED
    assert list(validation.labels) == ["cat", "dog", "dog", "dog"]
    assert list(read_dataset("set", given).labels) == ["cat", "cat", "cat", "dog"]
    with pytest.raises(DataError, match="could be"):
        read_dataset("set", options("path,label\ncat/1.png,dog\n"))


@pytest.mark.parametrize("rows", ["cat/1.png,big dog", "cat/1.png,big|dog", "cat/1.png,big\ncat/1.png,dog"])
def test_several_labels_leave_the_other_rows_as_they_were_read(rows):
    cells = "cat", "cat small", "dog big", "dog small"
    Path("tags.csv").write_text("path,tags\n" + "".join(f"pets/{a},{b}\n" for a, b in zip(FILES, cells, strict=True)))
    dataset = read_dataset("tags.csv", options(f"path,label\n{rows}\n", multi_label=True))
    expected = [("big", "dog"), ("cat", "small"), ("big", "dog"), ("dog", "small")]
    assert [tags_of(dataset)[label] for label in dataset.labels] == expected
    assert new_classes(dataset, True) == ("big", "cat", "dog", "small")


def test_a_file_left_in_the_folder_is_never_taken_for_its_labels():
    for name in "corrections.csv", "corrections (1).csv":
        Path("pets", name).write_text("path,label\ncat/1.png,dog\ndog/3.png,\n")
    with pytest.raises(DataError, match=r"To apply it, give --corrections 'pets/corrections \(1\).csv'"):
        read_dataset("pets")
    assert labels(read_dataset("pets", ListOptions(corrections="pets/corrections (1).csv"))) == EXPECTED


def test_scoring_takes_its_share_of_an_audits_corrections():
    add_images("held", FILES)
    given = options("path,label\npets/cat/2.png,dog\nheld/cat/1.png,dog\nheld/dog/3.png,\n")
    assert labels(read_dataset("held", given)) == EXPECTED
    with pytest.raises(DataError, match="give its data set as --val"):
        read_for_training("pets", None, given, holds_out=False)
    for rows in "pets/cat/2.png,dog", "held/cat/1.png,dog\nheld/cat/9.png,dog":
        with pytest.raises(DataError, match="is no labelled image"):
            read_dataset("held", options(f"path,label\n{rows}\n"))


def test_a_name_among_integers_is_refused_where_it_was_written():
    Path("numbers.txt").write_text("".join(f"pets/{name},{int('dog' in name)}\n" for name in FILES))
    with pytest.raises(DataError, match=r"(?s)fix.csv.*line 2: 'dog' is a name.*write each class's number"):
        read_dataset("numbers.txt", options("path,label\ncat/1.png,dog\n"))
    assert list(read_dataset("numbers.txt", options("path,label\ncat/1.png,1\n")).labels) == list("1011")


def test_a_workbook_of_corrections():
    book = openpyxl.Workbook()
    for row in ("path", "label"), ("cat/1.png", "dog"), ("dog/3.png", None):
        book.active.append(row)
    book.save("fix.xlsx")
    assert labels(read_dataset("pets", ListOptions(corrections="fix.xlsx"))) == EXPECTED
