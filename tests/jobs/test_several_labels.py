import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.data.lists.labels import multi_hot_labels, new_classes
from resrun.data.lists.layouts import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.models.tasks.sigmoid import MULTI_LABEL
from tests.commands import call

NAMES = "blue", "green", "red"


def write_tinted(folder, count, seed):
    """Each colour that is strong is a label, so there are from none to three."""
    rng, lines = np.random.default_rng(seed), ["image,tags"]
    Path(folder).mkdir()
    for number, multi_hot in enumerate(rng.random((count, 3)) < 0.45):
        pixels = 60 + 120 * multi_hot[::-1] + rng.normal(0, 20, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder}/{number}.png")
        lines.append(f"{number}.png,{' '.join(np.array(NAMES)[multi_hot])}")
    Path(folder, "list.csv").write_text("\n".join(lines))
    return f"{folder}/list.csv"


@pytest.mark.parametrize(
    ("text", "second"),
    [
        ("image,tags\na.png,cat dog\nb.png,dog\nc.png,\n", "dog"),
        ("a.png cat dog\nb.png dog\nc.png\n", "dog"),
        ("a.png,cat,big dog\nb.png,big dog\nc.png\n", "big dog"),
        ("a.png,cat,big dog\nb.png,big dog,\nc.png,,\n", "big dog"),
        ("id,labels,size\na.png,cat; big dog,3\nb.png,big dog,4\nc.png,,5\n", "big dog"),
        ("id,labels\na.png,cat|big dog\nb.png,big dog\nc.png,\n", "big dog"),
        ('id,labels\na.png,"cat, big dog"\nb.png,big dog\nc.png,\n', "big dog"),
        ("id,labels\na.png,\"['cat', 'big dog']\"\nb.png,['big dog']\nc.png,[]\n", "big dog"),
        ("a.png,cat\nb.png,big dog\nc.png,\na.png,big dog\n", "big dog"),
        ("a.png,cat dog\nb.png,dog\nc.png,\na.png,cat dog\n", "dog"),
        ("a.png,1,2,30,40,cat\nb.png,5,5,9,9,dog\nc.png,,,,,\na.png,7,8,20,30,dog\n", "dog"),
        ("filename, cat, big dog\na.png, 1, 1\nb.png, 0, 1\nc.png, 0, 0\n", "big dog"),
    ],
)
def test_every_form_of_list(text, second):
    for name in "abc":
        Image.new("RGB", (4, 4)).save(f"{name}.png")
    Path("list.csv").write_text(text)
    dataset = read_dataset("list.csv", ListOptions(multi_label=True))
    assert set(new_classes(dataset, multi_label=True)) == {"cat", second}
    assert [Path(path).name for path in dataset.paths] == ["a.png", "b.png", "c.png"]
    assert multi_hot_labels(dataset, ("cat", second), {}).tolist() == [[True, True], [False, True], [False, False]]


def test_average_precision_by_hand():
    metrics = MULTI_LABEL.metrics(("a", "b", "never"))
    for multi_hot, logits in zip([[1, 0], [0, 1], [1, 1], [0, 0]], [[3, 1], [2, 1], [1, 2], [-1, -1]], strict=True):
        metrics.add(np.array([*multi_hot, 0], bool), np.array([*logits, -5], np.float32))
    result = metrics.evaluation(())
    assert result.map == pytest.approx(((1 + 2 / 3) / 2 + (1 + 2 / 3) / 2) / 2)  # a tie is passed all at once
    assert [(score.label, score.precision, score.recall) for score in result.classes] == [
        ("a", 2 / 3, 1),
        ("b", 2 / 3, 1),
    ]


def test_it_trains_evaluates_classifies_exports_and_reports(start_file):
    train, test = write_tinted("train", 120, 0), write_tinted("test", 30, 1)
    ending = call(
        "train", train, "--model", start_file, "--multi-label", "--epochs=2", "--val-split=0.25", "--report=t.html"
    )
    assert "Mean average precision: " in ending.out
    assert "Mean average precision" in Path("t.html").read_text()
    assert call("export", "--model=model.safetensors", "--output=model.onnx").status == 0
    truth = dict(line.split(",") for line in Path(test).read_text().splitlines()[1:])
    for model in "--model=model.safetensors", "--model=model.onnx":
        ending = call("evaluate", test, model, "--format=json", "--predictions=p.csv", "--overwrite")
        assert json.loads(ending.out)["map"] > 0.99
        rows = (line.split(",") for line in Path("p.csv").read_text().splitlines()[1:])
        assert all(label == predicted for _, label, predicted, _ in rows)
        for row in map(
            json.loads, call("classify", "test", model, "--format=jsonl", "--sort-into=sorted").out.splitlines()
        ):
            found = "" if row["unsure"] else " ".join(sorted(each["label"] for each in row["predictions"]))
            assert found == truth[Path(row["path"]).name]
    assert {path.name for path in Path("sorted/red").iterdir()} == {name for name in truth if "red" in truth[name]}
    again = resrun.train(train, "model.safetensors", epochs=0)  # which needs no flag
    assert (again.model.classes, len(again.model._session.network.thresholds)) == (NAMES, 3)


def test_a_list_of_tags_without_the_flag_names_it(start_file):
    write_tinted("train", 2, 0)
    Path("list.csv").write_text("file,a,b,c\ntrain/0.png,1,1,0\ntrain/1.png,0,1,1\n")
    assert "give --multi-label" in call("train", "list.csv", "--model", start_file).err


def test_ragged_integers_are_labels_and_not_marks():
    write_tinted("in", 4, 0)
    Path("in/l.txt").write_text("0.png 0 1\n1.png 1\n2.png 0\n3.png 0 1\n")
    multi_hot = multi_hot_labels(read_dataset("in/l.txt", ListOptions(multi_label=True)), ("0", "1"), {})
    assert multi_hot.tolist() == [[1, 1], [0, 1], [1, 0], [1, 1]]


def test_a_new_head_follows_the_list_and_a_kept_one_keeps_its_thresholds(start_file):
    data = write_tinted("in", 90, 0)
    first = resrun.train(data, start_file, multi_label=True, epochs=0, val_split=0.4).model
    again = resrun.train(data, first, keep_head=True, epochs=0, val_split=0).model
    assert again._session.network.thresholds == first._session.network.thresholds != (0.5,) * 3
    Path("in/one.csv").write_text("0.png,sea lion\n1.png,tabby cat\n")
    assert resrun.train("in/one.csv", first, epochs=0, replace_classes=True).model.classes == ("sea lion", "tabby cat")
