import logging
import os
import shutil
from pathlib import Path

import openpyxl
import pytest

from resrun.data.lists.layouts import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError


def make(names, texts=None):
    for name, text in (dict.fromkeys(names.split(), "") | (texts or {})).items():
        path = Path("d", name.replace("~", " "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def shown(dataset):
    return dataset and " ".join(
        f"{path.split('/', 1)[1].replace(' ', '~')}={label}"
        for path, label in zip(dataset.paths, dataset.labels, strict=True)
    )


def training(source="d", val=None, holds_out=False, **options):
    return tuple(map(shown, read_for_training(source, val, ListOptions(**options), holds_out)))


IDS = "id,label\n1,a\n2,b\n"
COMPETITION = {"test.csv": "id\n1\n2\n", "sample_submission.csv": "id,label\n1,a\n2,a\n"}
# The files; the lists; then the images for training, validation and `evaluate`, where "" is the one before.
LAYOUTS = {
    "splits": (
        "train/a/1.png Valid/a/2.png TEST/a/3.png __MACOSX/train/a/._1.png",
        {},
        ("train/a/1.png=a", "Valid/a/2.png=a", "TEST/a/3.png=a"),
    ),
    "spelled out": (
        "Training~Set/a/x/1.png Training~Set/b/2.png validationData/b/3.png testing/4.png samples/5.png",
        {},
        ("Training~Set/a/x/1.png=a Training~Set/b/2.png=b", "validationData/b/3.png=b", ""),
    ),
    "doubled": (
        "seg_train/seg_train/a/1.png seg_test/seg_test/a/2.png seg_pred/seg_pred/3.png",
        {},
        ("seg_train/seg_train/a/1.png=a", None, "seg_test/seg_test/a/2.png=a"),
    ),
    "wrapped": ("x/y/a/1.png x/y/b/2.png x/y/cover.png x/doc/a.txt", {}, ("x/y/a/1.png=a x/y/b/2.png=b", None, "")),
    "one class": ("x/a/1.png x/a/young/2.png", {}, ("x/a/1.png=a x/a/young/2.png=a", None, "")),
    "one class's images": ("a/images/1.png", {}, ("a/images/1.png=a", None, "")),
    "vehicles": (
        "car/1.png train/2.png",
        {"labels.csv": "0,car\n1,train\n"},
        ("car/1.png=car train/2.png=train", None, ""),
    ),
    "an index of the classes": (
        "a/1.png b/2.png",
        {"all.txt": "a/1.png\nb/2.png\n", "LICENSE.txt": "a/1.png by someone\n"},
        ("a/1.png=a b/2.png=b", None, ""),
    ),
    "our own results": (
        "a/1.png b/2.png",
        {"out.csv": "path,rank,index,label,probability,error\na/1.png,1,0,x,0.5,\n"},
        ("a/1.png=a b/2.png=b", None, ""),
    ),
    "an index of the splits": (
        "train/a/1.png train/b/1.png test/a/1.png",
        {"birds.csv": "file,labels,data set\ntrain/a/1.png,A,train\ntrain/b/1.png,B,train\ntest/a/1.png,A,test\n"},
        ("train/a/1.png=a train/b/1.png=b", None, "test/a/1.png=a"),
    ),
    "lists that split": (
        "images/a/1.png images/a/2.png images/b/3.png images/b/4.png",
        {"meta/train.txt": "a/1\nb/3\n", "meta/test.txt": "a/2\n", "meta/train.json": '{"a": ["a/1"], "b": ["b/3"]}'},
        ("images/a/1.png=a images/b/3.png=b", None, "images/a/2.png=a"),
    ),
    "a list of the test images alone": (
        "a/1.png a/2.png b/3.png",
        {"TestImages.txt": "a/2.png\n"},
        ("a/1.png=a b/3.png=b", None, "a/2.png=a"),
    ),
    "labels, and lists that split": (
        "1.png 2.png 3.png",
        {"labels.csv": IDS + "3,a\n", "train.txt": "1.png\n2.png\n", "val.txt": "3.png\n"},
        ("1.png=a 2.png=b", "3.png=a", ""),
    ),
    "splits inside the classes": (
        "a/train/1.png a/test/2.png b/train/3.png",
        {},
        ("a/train/1.png=a b/train/3.png=b", None, "a/test/2.png=a"),
    ),
    "dates inside the classes": (
        "a/2023/01/1.png a/2024/02/2.png b/2024-05-06/3.png",
        {},
        ("a/2023/01/1.png=a a/2024/02/2.png=a b/2024-05-06/3.png=b", None, ""),
    ),
    "classes inside dates": (
        "2024-05-06/a/1.png 2024-05-07/b/2.png",
        {},
        ("2024-05-06/a/1.png=a 2024-05-07/b/2.png=b", None, ""),
    ),
    "masks in folders": (
        "a/images/1.png a/masks/1.png b/images/2.png b/masks/2.png no_label/3.png",
        {},
        ("a/images/1.png=a b/images/2.png=b", None, ""),
    ),
    "masks by name": ("a/1.png a/1_mask.png a/1_mask_2.png b/2.png", {}, ("a/1.png=a b/2.png=b", None, "")),
    "masks beside the classes": ("a/1.png b/2.png masks/1.png masks/2_mask.png", {}, ("a/1.png=a b/2.png=b", None, "")),
    "masks beside the images": (
        "images/a/1.png images/b/2.png masks/1.png",
        {},
        ("images/a/1.png=a images/b/2.png=b", None, ""),
    ),
    "a class of masks": (
        "mask/1.png no_mask/1.png with_mask/x_mask.png",
        {},
        ("mask/1.png=mask no_mask/1.png=no_mask with_mask/x_mask.png=with_mask", None, ""),
    ),
    "json lines": (
        "train/1.png train/2.png test/3.png",
        {"train/metadata.jsonl": '{"file_name": "1.png", "label": "a"}\n\n{"label": "b", "file_name": "2.png"}\n'},
        ("train/1.png=a train/2.png=b", None, ""),
    ),
    "json": ("1.png 2.png", {"labels.json": '{\n"1.png": "a",\n"2.png": "b"\n}'}, ("1.png=a 2.png=b", None, "")),
    "a test list without the labels": (
        "train/1.png train/2.png test/3.png test/4.png",
        {"train.csv": "id,sex,target\n1,m,a\n2,f,b\n", "test.csv": "id,sex\n3,m\n4,f\n"},
        ("train/1.png=a train/2.png=b", None, ""),
    ),
    "a list of the loose images": (
        "1.png 2.png 3.png 4.png x/8.png y/9.png",
        {"labels.csv": IDS},
        ("1.png=a 2.png=b", None, ""),
    ),
    "kaggle": (
        "train_images/1.png train_images/2.png test_images/1.png test_images/2.png",
        {"train.csv": IDS} | COMPETITION,
        ("train_images/1.png=a train_images/2.png=b", None, ""),
    ),
    "kaggle, doubled": (
        "train/train/1.png train/train/2.png test/test/1.png test/test/2.png",
        {"trainLabels.csv": IDS} | COMPETITION,
        ("train/train/1.png=a train/train/2.png=b", None, ""),
    ),
    "kaggle, one folder": (
        "images/1.png images/2.png images/3.png",
        {"labels.csv": IDS, "val.csv": "id,label\n3,b\n"} | COMPETITION,
        ("images/1.png=a images/2.png=b", "images/3.png=b", ""),
    ),
    "kaggle, by format": (
        "jpeg/train/1.png jpeg/train/2.png jpeg/test/1.png",
        {"train_labels.csv": IDS},
        ("jpeg/train/1.png=a jpeg/train/2.png=b", None, ""),
    ),
    "any name": ("1.png 2.png", {"birds.csv": IDS, "README.txt": "Birds\n"}, ("1.png=a 2.png=b", None, "")),
    "roboflow": (
        "train/1.png valid/2.png test/3.png",
        {
            "train/_classes.csv": "filename, no, y\n1.png, 0, 1\n",
            "valid/_classes.csv": "filename, 3, 1\n2.png, 0, 1\n",
            "test/_classes.csv": "filename, no\n3.png, 1\n",
        },
        ("train/1.png=y", "valid/2.png=1", "test/3.png=no"),
    ),
    "sites": (
        "train/x/1.png train/x/2.png train/y/3.png test/x/1.png test/y/2.png",
        {"train.csv": IDS + "3,a\n"},
        ("train/x/1.png=a train/x/2.png=b train/y/3.png=a", None, ""),
    ),
    "paths from above": (
        "train/p/v.png train/q/v.png train/r/v.png valid/s/v.png valid/t/v.png",
        {"train.csv": "Path,label\nv1/train/p/v.png,a\nv1/train/q/v.png,b\nv1/train/r/v.png,b\n"},
        ("train/p/v.png=a train/q/v.png=b train/r/v.png=b", None, ""),
    ),
    "batches": (
        "x/1.png x/2.png y/3.png",
        {"labels.csv": IDS + "3,a\n"},
        ("x/1.png=a x/2.png=b y/3.png=a", None, ""),
    ),
    "a list that numbers the classes": ("x/1.png y/2.png", {"train.csv": IDS}, ("x/1.png=x y/2.png=y", None, "")),
    "a list that numbers the splits' classes": (
        "train/x/1.png train/y/2.png val/x/3.png",
        {"train.csv": IDS},
        ("train/x/1.png=x train/y/2.png=y", "val/x/3.png=x", ""),
    ),
    "a legend": (
        "images/a/1.png images/a/2.png images/b/3.png",
        {"classes.csv": "id,class\n1,a\n2,b\n"},
        ("images/a/1.png=a images/a/2.png=a images/b/3.png=b", None, ""),
    ),
    "a list in its own folder": (
        "train-jpg/1.png train-jpg/2.png test-jpg/3.png test-jpg-more/4.png",
        {"train_v2.csv/train_v2.csv": IDS},
        ("train-jpg/1.png=a train-jpg/2.png=b", None, ""),
    ),
    "trainval": ("trainval/a/1.png test/a/2.png", {}, ("trainval/a/1.png=a", None, "test/a/2.png=a")),
    "tiny imagenet": (
        "train/n1/images/1.JPEG train/n2/images/2.JPEG val/images/v.JPEG test/images/t.JPEG",
        {
            "train/n1/n1_boxes.txt": "1.JPEG\t0\t1\t5\t6\n",
            "val/val_annotations.txt": "v.JPEG\tn2\t0\t1\t5\t6\n",
            "words.txt": "n1\tcat\nn2\tdog\n",
        },
        ("train/n1/images/1.JPEG=n1 train/n2/images/2.JPEG=n2", "val/images/v.JPEG=n2", ""),
    ),
}


@pytest.mark.parametrize("source", ["d", "d.zip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_download_opens(layout, source):
    names, texts, (train, val, test) = LAYOUTS[layout]
    make(names, texts)
    if source == "d.zip":
        shutil.make_archive("d", "zip", "d")
        shutil.rmtree("d")
    assert training(source) == (train, val)
    assert shown(read_dataset(source)) == (test or val or train)


def test_the_log_says_what_is_used_and_the_users_choice_comes_first(caplog):
    caplog.set_level(logging.INFO, "resrun")
    make(*LAYOUTS["splits"][:2])
    training()
    assert "training on d/train; validating on d/Valid; leaving alone d/TEST" in caplog.text
    assert training(holds_out=True)[1] is None
    assert training(val="d/TEST")[1] == "TEST/a/3.png=a"
    assert training(val="d")[1] == "Valid/a/2.png=a"


def test_a_competitions_lists_find_their_own_images():
    make(*LAYOUTS["kaggle"][:2])
    assert training("d/train.csv")[0] == "train_images/1.png=a train_images/2.png=b"
    assert read_dataset("d/sample_submission.csv").paths[0] == "d/test_images/1.png"
    assert read_dataset("d").source == "d/train.csv"
    shutil.rmtree("d/train_images")
    with pytest.raises(DataError, match="line 2: no such file"):
        training()


@pytest.mark.parametrize(
    ("names", "texts", "message", "advised"),
    [
        ("val/a/1.png test/a/2.png", {}, "no training split", "d/val"),
        ("train1/a/1.png train2/a/2.png test/a/3.png", {}, "Name one", "d/train2"),
        ("1.png 2.png", {"x.csv": IDS, "y.csv": IDS}, "Name one", "d/x.csv"),
        ("x/train/a/1.png x/train/b/2.png x/test/a/3.png y/4.png", {}, "name it", "d/x"),
        ("a/1.png b/2.png x/a/1.png x/b/2.png", {}, "name it", "d/x"),
        ("a/1.png b/2.png", {"train.csv": "a/1.png,7\n"}, "name it", "d/train.csv"),
        ("train/a/1.png train/b/1.png train/b/2.png", {"train.csv": IDS}, "could be", "d/train"),
    ],
)
def test_a_refusal_names_what_works(names, texts, message, advised):
    make(names, texts)
    with pytest.raises(DataError, match=message) as caught:
        training()
    assert advised in str(caught.value)
    assert training(advised)[0].startswith(os.path.dirname(advised[2:]))


def test_splits_are_never_classes():
    make("train_images/train/1.png test_images/2.png")
    for read in training, read_dataset:
        with pytest.raises(DataError, match="holds no labelled images"):
            read("d")


def test_numbered_parts_are_never_classes():
    make("skin_images_part_1/1.png skin_images_part_2/2.png", {"skin_metadata.csv": "id,label\n8,a\n9,b\n"})
    with pytest.raises(DataError, match="give a list of paths and labels"):
        training()
    make("", {"skin_metadata.csv": IDS})
    assert training()[0] == "skin_images_part_1/1.png=a skin_images_part_2/2.png=b"


@pytest.mark.parametrize(
    ("names", "levels"),
    [
        ("color/a/1.png color/b/2.png gray/a/1.png gray/b/2.png", ("color gray", "a b")),
        ("Fruit/Apple/1.png Fruit/Pear/2.png Fruit/3.png Juice/4.png", ("Fruit Juice", "Apple Fruit Juice Pear")),
        ("a/abbey/1.png b/beach/2.png", ("a b", "abbey beach")),
        ("p1/0/1.png p1/1/2.png p2/0/3.png", ("p1 p2", "0 1")),
        ("x/valid/1.png x/invalid/2.png y/valid/3.png", ("x y", "invalid valid")),
    ],
)
def test_nested_folders_are_refused_until_a_level_is_chosen(names, levels):
    make(names)
    with pytest.raises(DataError, match=r"--class-level 1: 2 classes.*\n.*--class-level 2"):
        training()
    for level, classes in enumerate(levels, 1):
        dataset = read_dataset("d", ListOptions(class_level=level))
        assert (sorted(set(dataset.labels)), len(dataset)) == (classes.split(), len(names.split()))


@pytest.mark.parametrize("odd", ["test", "images", "2024-05-06"])
def test_a_folder_that_may_be_no_class(odd):
    make(f"a/1.png b/2.png {odd}/3.png")
    with pytest.raises(DataError, match=f"--ignore d/{odd}, or keep it with --class-level 1"):
        training()
    assert training(ignore=f"d/{odd}")[0] == training(ignore=odd)[0] == "a/1.png=a b/2.png=b"
    assert set(read_dataset("d", ListOptions(class_level=1)).labels) == {"a", "b", odd}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("birds.csv", "file,kind\n1.png,x\n2.png,y\n3.png,y\n"),
        ("meta/bad.txt", "a/1.png\n"),
        ("folds.csv", "file,set\na/1.png,train\na/2.png,test\nb/3.png,train\n"),
        ("annotations/instances.json", '{"images": [{"file_name": "1.png"}], "categories": []}'),
        ("train_test_split.txt", "1 0\n2 1\n3 1\n"),
        ("train_list.mat", "MATLAB"),
        ("train.csv", "id,label\n8,a\n9,b\n"),
    ],
)
def test_an_unused_file_about_the_images_is_refused_until_it_is_ignored(name, text):
    make("a/1.png a/2.png b/3.png", {name: text})
    with pytest.raises(DataError, match=f"d/{name} may label or split.*--ignore d/{name}"):
        training()
    assert training(ignore=f"d/{name}")[0] == "a/1.png=a a/2.png=a b/3.png=b"


def test_images_and_their_masks_need_a_list(caplog):
    make("JPEGImages/1.png JPEGImages/2.png SegmentationClass/1.png")
    with pytest.raises(DataError, match="give a list of paths and labels"):
        training()
    make("", {"l.csv": IDS})
    assert training()[0] == "JPEGImages/1.png=a JPEGImages/2.png=b"
    assert "d/SegmentationClass: left out 1 image of masks" in caplog.text


def test_a_chosen_column_is_used_or_else_refused():
    make("x/1.png y/2.png")
    with pytest.raises(DataError, match="Leave out --label-column, or name a list"):
        training(label_column="kind")
    make("", {"birds.csv": "id,age,kind\n1,5,a\n2,5,b\n"})
    assert shown(read_dataset("d", ListOptions(label_column="kind"))) == "x/1.png=a y/2.png=b"


def test_placeholder_labels_are_scored_only_when_named():
    make(LAYOUTS["kaggle"][0], {"train.csv": IDS, "test.csv": "id,label\n1,a\n2,a\n"})
    with pytest.raises(DataError, match=r"name it. Otherwise give --ignore d/test.csv"):
        read_dataset("d")
    assert list(read_dataset("d", ListOptions(ignore="d/test.csv")).labels) == ["a", "b"]
    assert list(read_dataset("d/test.csv").labels) == ["a", "a"]


def test_a_list_finds_its_images_in_a_zip_beside_it():
    make("photos/1.png photos/2.png", {"train.csv": IDS})
    for name in "train", "test":
        shutil.make_archive(f"d/{name}", "zip", "d", "photos")
    shutil.rmtree("d/photos")
    want = "train.zip/photos/1.png=a train.zip/photos/2.png=b"
    assert training()[0] == shown(read_dataset("d/train.csv", ListOptions(root="d/train.zip"))) == want
    with pytest.raises(DataError, match=r"train\.zip, unpack the zip that holds it"):
        training(shutil.make_archive("outer", "zip", "d"))


@pytest.mark.parametrize("suffix", ["tar.gz", "7z", "RAR"])
@pytest.mark.parametrize(("source", "texts"), [("d/train.{}", {}), ("d", {}), ("d", {"train.csv": IDS})])
def test_other_archives_are_to_be_unpacked(suffix, source, texts):
    make(f"train.{suffix}", texts)
    with pytest.raises(DataError, match=rf"d/train.{suffix}.*[Uu]npack it first"):
        training(source.format(suffix))


@pytest.mark.parametrize(
    ("suffix", "advice"), [("parquet", "from_parquet"), ("npz", "as image files"), ("xls", ".xlsx")]
)
@pytest.mark.parametrize("source", ["d", "d/labels.{}"])
def test_a_format_that_is_not_read_gets_its_own_advice(source, suffix, advice):
    make(f"1.png 2.png labels.{suffix}")
    with pytest.raises(DataError, match=f"d/labels.{suffix} is in a format that we don't read.*{advice}"):
        training(source.format(suffix))
    make("", {"labels.csv": IDS})
    assert training()[0] == "1.png=a 2.png=b"


def test_a_workbook():
    make("images/1.png images/2.png")
    book = openpyxl.Workbook()
    book.active.append(["About these photos"])
    for name in "first", "second":
        sheet = book.create_sheet(name)
        for row in [["My photos"], [], ["id", "label", "notes"], [1, name, "two\nlines"], [2, 7.0]]:
            sheet.append(row)
    book.save("d/labels.xlsx")
    with pytest.raises(DataError, match=r"'first' and 'second' name images.*--ignore SHEET"):
        training()
    assert training(ignore="second")[0] == "images/1.png=first images/2.png=7"
    assert list(read_dataset("d", ListOptions(ignore="first")).lines) == [4, 5]
    Path("d/labels.xlsx").write_bytes(b"PK")
    with pytest.raises(DataError, match="cannot read the workbook"):
        training("d/labels.xlsx")
