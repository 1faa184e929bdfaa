import logging
import os
import shutil
from pathlib import Path

import pytest

from resrun.data.lists.downloads import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError
from resrun.evaluation.samples import Samples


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


def training(source="d", val=None, holds_out=False):
    return tuple(map(shown, read_for_training(source, val, ListOptions(), holds_out)))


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
    "classes and a list": ("a/1.png b/2.png", {"train.csv": "a/1.png,7\n"}, ("a/1.png=a b/2.png=b", None, "")),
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


def test_a_competitions_lists_find_their_own_images(caplog):
    make(*LAYOUTS["kaggle"][:2])
    assert training("d/train.csv")[0] == "train_images/1.png=a train_images/2.png=b"
    assert read_dataset("d/sample_submission.csv").paths[0] == "d/test_images/1.png"
    read_dataset("d")
    assert "Only the training split has labels" in caplog.text
    shutil.rmtree("d/train_images")
    with pytest.raises(DataError, match="line 2: no such file"):
        training()


@pytest.mark.parametrize(
    ("names", "texts", "message", "advised"),
    [
        ("val/a/1.png test/a/2.png", {}, "no training split", "d/val"),
        ("train1/a/1.png train2/a/2.png test/a/3.png", {}, "Name one", "d/train2"),
        ("1.png 2.png", {"x.csv": IDS, "y.csv": IDS}, "Name one", "d/x.csv"),
        ("x/train/a/1.png x/train/b/2.png x/test/a/3.png y/4.png", {}, "Name it", "d/x"),
        ("x/x/train/a/1.png x/x/train/b/2.png x/x/val/a/3.png test/4.png", {}, "Name it", "d/x"),
        ("a/1.png b/2.png x/a/1.png x/b/2.png", {}, "second copy", "d/x"),
        ("images/a/1.png images/b/2.png masks/1.png", {}, "annotations, not classes", "d/images"),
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
        with pytest.raises(DataError, match="is a split, and its images have no labels"):
            read("d")


def test_numbered_parts_are_never_classes():
    make("skin_images_part_1/1.png skin_images_part_2/2.png", {"skin_metadata.csv": "id,label\n8,a\n9,b\n"})
    with pytest.raises(DataError, match=r"parts of one set.*their names and labels"):
        training()
    make("", {"skin_metadata.csv": IDS})
    assert training()[0] == "skin_images_part_1/1.png=a skin_images_part_2/2.png=b"


def test_a_lone_class_with_subfolders_is_no_wrapper_to_a_model_that_has_it():
    make("dog/day/1.png dog/night/2.png")
    assert Samples.of(read_dataset("d"), ["cat", "dog"]).labels.tolist() == [1, 1]


@pytest.mark.parametrize("other", ["gray", "test"])
def test_classes_that_hold_the_same_folders_get_a_warning_that_names_them(other, caplog):
    make(f"color/a/1.png color/b/2.png {other}/a/1.png {other}/b/2.png")
    assert training()[0].startswith("color/a/1.png=color")
    assert f"the folders in d/color or d/{other}, name that" in caplog.text
    assert training("d/color")[0] == "color/a/1.png=a color/b/2.png=b"


@pytest.mark.parametrize("inner", [("2023", "2024"), ("train", "test"), ("images", "masks")])
def test_ordinary_classes_with_subfolders_get_no_warning(inner, caplog):
    make(" ".join(f"{c}/{name}/{n}.png" for c in "ab" for n, name in enumerate(inner)), {"labels.txt": "0 a\n1 b\n"})
    assert sorted(read_dataset("d").labels) == list("aabb")
    assert not caplog.text


def test_images_and_their_masks_need_a_list():
    make("JPEGImages/1.png JPEGImages/2.png SegmentationClass/1.png")
    with pytest.raises(DataError, match="give a list with labels, and --root d/JPEGImages"):
        training()
    Path("l.csv").write_text(IDS)
    assert shown(read_dataset("l.csv", ListOptions("d/JPEGImages"))) == "JPEGImages/1.png=a JPEGImages/2.png=b"


def test_a_chosen_column_is_used_or_else_said_to_be_unused(caplog):
    make("x/1.png y/2.png")
    assert shown(read_dataset("d", ListOptions(label_column="kind"))) == "x/1.png=x y/2.png=y"
    assert "--label-column is not used" in caplog.text
    make("", {"birds.csv": "id,age,kind\n1,5,a\n2,5,b\n"})
    assert shown(read_dataset("d", ListOptions(label_column="kind"))) == "x/1.png=a y/2.png=b"


def test_a_training_list_that_is_passed_over_is_named(caplog):
    make("train/x/8.png train/y/9.png", {"train.csv": IDS})
    training()
    assert "the images of d/train.csv are not found" in caplog.text


def test_placeholder_labels_are_scored_only_when_named(caplog):
    make(LAYOUTS["kaggle"][0], {"train.csv": IDS, "test.csv": "id,label\n1,a\n2,a\n"})
    with pytest.raises(DataError, match=r"d/test.csv may have no real labels.*d/train.csv"):
        read_dataset("d")
    caplog.clear()
    assert list(read_dataset("d/train.csv").labels) == ["a", "b"]
    assert not caplog.text
    assert list(read_dataset("d/test.csv").labels) == ["a", "a"]
    assert "every label is 'a'" in caplog.text


def test_a_list_finds_its_images_in_a_zip_beside_it():
    make("photos/1.png photos/2.png", {"train.csv": IDS})
    for name in "train", "test":
        shutil.make_archive(f"d/{name}", "zip", "d", "photos")
    shutil.rmtree("d/photos")
    want = "train.zip/photos/1.png=a train.zip/photos/2.png=b"
    assert training()[0] == shown(read_dataset("d/train.csv", ListOptions("d/train.zip"))) == want
    with pytest.raises(DataError, match=r"train\.zip, unpack the zip that holds it"):
        training(shutil.make_archive("outer", "zip", "d"))


@pytest.mark.parametrize("suffix", ["tar.gz", "7z", "RAR"])
@pytest.mark.parametrize(("source", "texts"), [("d/train.{}", {}), ("d", {}), ("d", {"train.csv": IDS})])
def test_other_archives_are_to_be_unpacked(suffix, source, texts):
    make(f"train.{suffix}", texts)
    with pytest.raises(DataError, match=rf"d/train.{suffix}.*[Uu]npack it first"):
        training(source.format(suffix))


@pytest.mark.parametrize("source", ["d", "d/train"])
def test_labels_in_another_format_are_named(source):
    make("train/1.png train/2.png test/3.png", {"train/metadata.jsonl": '{"file_name": "1.png", "label": "a"}'})
    with pytest.raises(DataError, match=r"d/train/metadata.jsonl .* save it as CSV"):
        training(source)
    make("", {"train/metadata.csv": "file_name,label\n1.png,a\n2.png,b\n"})
    assert training(source)[0] == "train/1.png=a train/2.png=b"
