"""Inputs where a plausible reading is the wrong one. Each refusal's advice is followed."""

import json
import shutil
from pathlib import Path

import pytest

from resrun.data.label_names import names_beside
from resrun.data.lists.labels import new_classes
from resrun.data.lists.layouts import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.data.lists.tags import tags_of
from resrun.errors import DataError
from tests.data.lists.test_layouts import make, shown, training

ROWS = range(24)
PETS = [("cat", "dog", "bird")[n % 3] for n in ROWS]


def table(header, cells, name="list.csv", path="{n}.png", delimiter=",", **options):
    """The training images of a list. `cells` is a function of the row's number, or a pattern."""
    lines = [header]
    for n, pet in enumerate(PETS):
        fields = {"n": n, "pet": pet, "odd": n % 2, "hot": one_hot(n)}
        make(file := path.format(**fields))
        lines.append(file + delimiter + (cells(n) if callable(cells) else cells.format(**fields)))
    make("", {name: "\n".join(lines)})
    return read_for_training(f"d/{name}", None, ListOptions(**options), holds_out=False)[0]


def labels(*args, **options):
    return list(table(*args, **options).labels)


def one_hot(n):
    return ",".join(str(int(n % 3 == column)) for column in range(3))


@pytest.mark.parametrize("classes", ["top,box,left", "bottle,label,cap", "no,date,y", "car,train,bus"])
@pytest.mark.parametrize("several", [False, True])
def test_a_class_column_may_have_any_title(classes, several):
    dataset = table(f"file,id,{classes},notes,fold", "p{n},{hot},,{odd}", multi_label=several)
    assert [label.lstrip("\1") for label in dataset.labels] == classes.split(",") * 8


def test_two_class_columns_called_yes_and_no():
    assert labels("file,yes,no", lambda n: f"{n % 2},{1 - n % 2}") == ["no", "yes"] * 12


def test_an_odd_cell_among_class_columns_is_named_and_a_missing_row_is_left_out():
    for odd in "?,0,1", "x,0,1":
        with pytest.raises(DataError, match=r"line 7: '5\.png' has a value other than 0 or 1"):
            table("file,cat,dog,bird", lambda n, odd=odd: odd if n == 5 else one_hot(n))
    assert labels("file,cat,dog,bird", lambda n: "NA,NA,NA" if n == 0 else one_hot(n)) == PETS[1:]


@pytest.mark.parametrize(
    ("title", "cell"), [("class", ""), ("species", ""), ("species", "cat"), ("target", "0.{n}1"), ("positive", "{odd}")]
)
def test_no_other_column_stands_in_for_an_unusable_label(title, cell):
    with pytest.raises(DataError, match="--label-column"):
        table(f"file,site,{title}", "{pet}," + cell)
    assert labels(f"file,site,{title}", "{pet}," + cell, label_column="site", ignore=title) == PETS


def test_a_half_filled_second_label():
    second = lambda n: f"{PETS[n]},{'wet' * (n % 2)}"  # noqa: E731
    with pytest.raises(DataError, match="--label-column 'label2'"):
        table("file,label,label2", second)
    assert labels("file,label,label2", second, label_column="label") == PETS
    assert new_classes(table("file,label,label2", second, multi_label=True), True) == ("bird", "cat", "dog", "wet")


@pytest.mark.parametrize(
    ("title", "kept", "other"),
    [
        ("test", "0", "1"),
        ("train", "True", "False"),
        ("is_train", "yes", "no"),
        ("is_test", "", "1"),
        ("group", "train", "external test"),
        ("present", "Y", "N"),
        ("label_confidence", "1", "0"),
    ],
)
def test_a_column_that_keeps_rows_out_of_training(title, kept, other):
    assert labels(f"file,label,{title}", lambda n: f"{PETS[n]},{kept if n < 18 else other}") == PETS[:18]


@pytest.mark.parametrize(
    ("title", "kept", "other"),
    [("train_test_split", "1", "0"), ("phase", "train", "query"), ("verified", "Y", "N"), ("exclude", "", "1")],
)
def test_a_column_that_may_keep_rows_out(title, kept, other):
    cells = lambda n: f"{PETS[n]},{kept if n < 18 else other}"  # noqa: E731
    with pytest.raises(DataError, match=f"--ignore '{title}'"):
        table(f"file,label,{title}", cells)
    assert labels(f"file,label,{title}", cells, ignore=title) == PETS


def test_a_bare_test_column_beside_an_untitled_label():
    with pytest.raises(DataError, match="title it is_test"):
        table("file,kind,test", "{pet},{odd}", label_column="kind")
    assert labels("file,kind,is_test", "{pet},{odd}") == PETS[::2]


@pytest.mark.parametrize("missing", ["NA", "\\N", "#VALUE!"])
@pytest.mark.parametrize("cell", ["{pet}", "{pet} 1 2 30 4{n}", "1 2 30 4{n} {pet}", "\"('{pet}',)\"", "{{'{pet}'}}"])
def test_a_missing_value_does_not_change_how_other_cells_are_read(cell, missing):
    assert labels("file,label", lambda n: cell.format(pet=PETS[n], n=n) if n else missing) == PETS[1:]


def test_indices_in_a_box_or_a_vector():
    assert labels("file,label", "{odd} 0.5 0.{n} 0.2 0.3") == ["0", "1"] * 12
    assert labels("file,label", '"[{hot}]"') == ["0", "1", "2"] * 8
    dataset = table("file,label", '"[1, 0, {odd}]"', multi_label=True)
    assert [tags_of(dataset)[label] for label in dataset.labels] == [("0",), ("0", "2")] * 12


def test_tags_that_never_come_alone():
    with pytest.raises(DataError, match="--multi-label"):
        new_classes(table("file,label", '"{pet},c{odd}"'))
    assert len(new_classes(table("file,label", '"{pet},c{odd}"', multi_label=True), multi_label=True)) == 5


@pytest.mark.parametrize(("title", "cell"), [("size", "10{n}"), ("Text", "x{n}"), ("alt", "a {pet} on mat {n}")])
def test_a_value_for_each_image_is_no_label(title, cell):
    assert labels(f"file,{title}", cell, path="{pet}/{n}.png") == PETS


def test_ids_beside_class_folders():
    with pytest.raises(DataError, match="--label-column 'serial'") as refusal:
        table("file,serial", "s{n}", path="{pet}/{n}.png")
    assert "--ignore 'serial'" in str(refusal.value)
    assert labels("file,serial", "s{n}", path="{pet}/{n}.png", ignore="serial") == PETS
    assert labels("file,serial", "s{n}", path="{pet}/{n}.png", label_column="serial")[5] == "s5"
    assert labels("", "{n}", path="{pet}/{n}.png") == list(map(str, ROWS))  # Glow's one image for each class


def test_ordinary_lists_that_are_not_refused():
    assert labels("file,y,w", "{pet},0.{n}") == PETS
    assert labels("file,class", lambda n: "\n".join([f"1.{n + 11}", f"{n}.png,1.{n + 11}"]))[:2] == ["1.11"] * 2
    assert labels("file,label,usage", lambda n: f"{PETS[n]},{('Casual', 'Sports')[n % 2]}") == PETS
    for names in ["Boeing 737", "Boeing 747", "Cessna 172"], ["10 euro", "20 euro", "50 euro"]:
        assert labels("", (names * 8).__getitem__, delimiter=" ") == names * 8
    make("", {"l.csv": "7,0.png,cat\n3,1.png,dog\n5,0.png,Cat\n9,2.png,dog", "l.json": json.dumps({"cat": ["0.png"]})})
    assert list(read_dataset("d/l.csv").labels) == ["cat", "dog", "Cat", "dog"]
    assert shown(read_dataset("d/l.json")) == "0.png=cat"


@pytest.mark.parametrize("source", ["d", "d/labels.csv"])
@pytest.mark.parametrize(
    "names", ["train/1.png train/2.png val/3.png test/4.png", "train/a/1.png train/b/2.png val/a/3.png test/b/4.png"]
)
def test_one_list_over_the_folders_of_several_splits(source, names):
    rows = [f"{name}={label}" for name, label in zip(names.split(), "abab", strict=True)]
    make(names, {"labels.csv": "\n".join(rows).replace("=", ",")})
    assert training(source) == (" ".join(rows[:2]), rows[2])
    assert shown(read_dataset(source)) == rows[3]
    shutil.move("d/labels.csv", "d/train.csv")
    assert training("d/train.csv") == (" ".join(rows), None)


def test_a_list_wins_over_class_folders_only_if_it_says_that_it_has_labels():
    rows = "\na/1.png,x\na/2.png,y\nb/3.png,x"
    make("a/1.png a/2.png b/3.png", {"metadata.csv": "file,photographer" + rows})
    with pytest.raises(DataError, match=r"name it in place of the folder\. Or give --ignore d/metadata\.csv"):
        training()
    assert training(ignore="d/metadata.csv")[0] == "a/1.png=a a/2.png=a b/3.png=b"
    by_list = training("d/metadata.csv")
    make("", {"metadata.csv": "file,label" + rows})
    assert training() == by_list == ("a/1.png=x a/2.png=y b/3.png=x", None)


def test_a_list_that_swaps_the_folders_classes_or_agrees_with_them():
    make("a/1.png b/2.png", {"labels.csv": "a/1.png,b\nb/2.png,a"})
    assert training()[0] == "a/1.png=b b/2.png=a"
    shutil.rmtree("d")
    make(
        "imgs/train/a/1.png imgs/train/b/2.png imgs/test/3.png", {"driver_list.csv": "classname,img\na,1.png\nb,2.png"}
    )
    assert training()[0] == "imgs/train/a/1.png=a imgs/train/b/2.png=b"


def test_other_splits_are_held_to_the_training_lists_column():
    texts = {"train.csv": "file,site,label,notes\n1.png,s,a,x\n2.png,t,b,", "val.csv": "file,site\n3.png,s\n4.png,t"}
    make("1.png 2.png 3.png 4.png 5.png 6.png", texts | {"test.csv": "file,label\n5.png,a\n6.png,b"})
    assert training() == ("1.png=a 2.png=b", None)
    assert shown(read_dataset("d")) == "5.png=a 6.png=b"


def test_two_validation_folders():
    make("train/a/1.png val1/a/2.png val2/a/3.png")
    with pytest.raises(DataError, match=r"d/val1 or d/val2.*--ignore"):
        training()
    assert training(ignore="val1") == training(val="d/val2") == ("train/a/1.png=a", "val2/a/3.png=a")


def test_a_solution_that_lies_far_from_its_images():
    make(
        "x/y/train/a/1.png x/y/val/v.png x/y/val/w.png",
        {"LOC_val_solution.csv": "ImageId,String\nv,a 1 2 3 4\nw,a 1 2 3 5"},
    )
    with pytest.raises(DataError, match="Move it to d/x/y/val/labels"):
        training()
    assert training(ignore="LOC_val_solution.csv") == ("x/y/train/a/1.png=a", None)
    shutil.move("d/LOC_val_solution.csv", "d/x/y/val/labels.csv")
    assert training()[1] == "x/y/val/v.png=a x/y/val/w.png=a"


def test_a_file_of_splits_alone_cannot_be_named():
    make("1.png 2.png", {"labels.csv": "1.png,a\n2.png,b", "eval_partition.csv": "file,partition\n1.png,0\n2.png,1"})
    with pytest.raises(DataError, match="write one CSV with each image's path, label and split"):
        training()
    make("", {"all.csv": "1.png,a,train\n2.png,b,val"})
    assert training("d/all.csv") == ("1.png=a", "2.png=b")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "species\ncat\ndog"),
        ("classes.txt", "2\ncat\ndog"),
        ("class_weights.txt", "low\nhigh"),
        ("labels.txt", "0.5\n1.5"),
        ("label_notes.txt", "Made in May\nDo not share"),
    ],
)
def test_files_that_do_not_name_the_classes(name, text):
    make("", {name: text})
    assert names_beside(table("", "{odd}"), ["0", "1"]) == {}
    make("", {"class_names.txt": "cat\ndog"})
    assert names_beside(table("", "{odd}"), ["0", "1"]) == {"0": "cat", "1": "dog"}


@pytest.mark.parametrize(
    "masks",
    [
        "a/lung~masks/1.png b/lung~masks/2.png",
        "a/a~GT/1.png b/b~GT/2.png",
        "a_mask/1.png b_mask/2.png",
        "a/1_anno.bmp b/2_anno.bmp",
        "masks/1.png masks/2.png masks/orphan.png",
        "masks/a/1.png masks/b/2.png",
    ],
)
def test_masks_are_left_out(masks):
    make(f"a/1.png b/2.png {masks}")
    assert training()[0] == "a/1.png=a b/2.png=b"


@pytest.mark.parametrize(
    "classes", ["label bottle", "lie truth", "masks no_masks", "face face_mask", "a b masks", "a_ A_"]
)
def test_classes_whose_files_are_numbered_alike_are_all_kept(classes):
    make(" ".join(f"{name}/{n}.png" for name in classes.split() for n in range(2)))
    assert new_classes(read_dataset("d")) == tuple(sorted(classes.split()))


def test_a_class_level_does_not_count_or_mix_the_splits():
    make("x/train/good/1.png x/train/bad/2.png x/test/good/3.png y/y_train/good/4.png y/y_test/bad/5.png")
    with pytest.raises(DataError, match="--class-level 2: 2 classes, such as 'good', 'bad'"):
        training()
    assert training(class_level=2)[0] == "x/train/bad/2.png=bad x/train/good/1.png=good y/y_train/good/4.png=good"


def test_parquet_in_a_data_folder_gets_its_advice():
    Path("d/data").mkdir(parents=True)
    Path("d/data/train-0.parquet").touch()
    with pytest.raises(DataError, match="read_parquet"):
        training()
