"""From a data set's labels to a model's classes, through the commands. Each refusal's advice is followed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun import nn
from resrun.models.formats.model_file import save_network
from tests.commands import call
from tests.training.stripes import CLASSES

LEVELS = 12


def scored(data, *options, model="model.safetensors"):
    ending = call("evaluate", data, "--model", model, "--format=json", *options)
    assert ending.status == 0, ending.err
    return json.loads(ending.out)["top1"]


def trained(data, start, *options):
    ending = call("train", data, "--model", start, "--epochs=0", "--output=model.safetensors", "--overwrite", *options)
    assert ending.status == 0, ending.err
    return resrun.load("model.safetensors").classes


def write_list(name, folder, cells):
    lines = (f"{path},{cells(CLASSES.index(path.parent.name))}" for path in sorted(folder.rglob("*.png")))
    Path(name).write_text("\n".join(lines))
    return name


@pytest.fixture
def grader():
    """A model with no class names, whose class k is the grey 20 k. k.png has that grey."""
    model = resrun.create(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, LEVELS)), image_size=8)
    for level in range(LEVELS):
        Image.new("RGB", (8, 8), (20 * level,) * 3).save(f"{level}.png")
    centres = model.preprocess([f"{level}.png" for level in range(LEVELS)])[:, :, 0, 0]
    weight, bias = model.state_dict()
    model.load_state_dict({weight: 2 * centres, bias: -np.square(centres).sum(1)})
    model.save("model.safetensors")
    return model


@pytest.mark.parametrize(
    ("order", "label_of", "levels", "shows_scores"),
    [
        ("minus-1", lambda k: k + 1, range(LEVELS - 1), True),
        ("plus-1", lambda k: k - 1, range(1, LEVELS), True),
        ("text", lambda k: sorted(map(str, range(LEVELS)))[k], range(LEVELS), True),
        ("minus-1", lambda k: k + 1, range(LEVELS), False),
        ("text", lambda k: sorted(map(str, range(1, LEVELS + 1)))[k], range(LEVELS), False),
    ],
)
def test_labels_in_another_order_are_refused_until_it_is_given(order, label_of, levels, shows_scores, grader):
    Path("val.txt").write_text("".join(f"{level}.png {label_of(level)}\n" for level in levels))
    ending = call("evaluate", "val.txt", "--model=model.safetensors", "--predictions=p.csv")
    assert (ending.status, ending.out, Path("p.csv").exists()) == (1, "", False)
    assert f"--label-order {order}" in ending.err
    assert scored("val.txt", "--label-order", order) == resrun.evaluate("val.txt", grader, label_order=order).top1 == 1
    if shows_scores:
        as_written = scored("val.txt", "--label-order=as-written")
        assert f"{order}: top-1 100.0%" in ending.err
        assert f"as-written: top-1 {as_written:.1%}" in ending.err


def test_a_kept_head_is_not_trained_on_labels_in_another_order(grader):
    Path("list.txt").write_text("".join(f"{level}.png {level + 1}\n" for level in range(LEVELS - 1)))
    with pytest.raises(resrun.DataError, match="--label-order minus-1"):
        resrun.train("list.txt", grader, keep_head=True, epochs=1, output="new.safetensors")
    assert not list(Path().glob("new*"))


def test_a_model_that_gives_every_image_one_class_shows_no_order(grader):
    Path("val.txt").write_text("3.png 4\n" * 9 + "9.png 6\n")
    assert scored("val.txt") == 0


def test_named_labels_for_a_model_with_no_names(grader):
    Path("val.txt").write_text("0.png a\n1.png b\n")
    assert "--class-names FILE" in call("evaluate", "val.txt", "--model=model.safetensors").err
    Path("names.txt").write_text("\n".join("abcdefghijkl"))
    assert scored("val.txt", "--class-names=names.txt") == 1


def test_an_integer_is_no_index_where_a_class_is_named_by_one(grader):
    save_network(replace(grader._session.network, classes=("7", *"bcdefghijkl")), "m.safetensors")
    Path("val.txt").write_text("0.png 7\n1.png 1\n")
    assert "line 2: the label '1' is not one" in call("evaluate", "val.txt", "--model=m.safetensors").err


def test_a_lone_class_with_subfolders_is_no_wrapper_to_a_model_that_has_it(grader):
    for folder in "day", "night":
        Path("d/5", folder).mkdir(parents=True)
        Image.open("5.png").save(f"d/5/{folder}/a.png")
    assert scored("d") == 1


def test_a_model_remembers_its_label_column(stripes, other_stripes, start_file):
    lists = [write_list(n, f, lambda k: f"{k},{k // 2}") for n, f in (("a.txt", stripes), ("b.txt", other_stripes))]
    assert "--label-column '2': 3 classes" in call("train", lists[0], "--model", start_file).err
    assert trained(lists[0], start_file, "--label-column=3") == ("0", "1")
    assert scored(lists[1]) == resrun.evaluate(lists[1], "model.safetensors", label_column=3).top1 > 0.8


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3), (5, 10, 20)])
@pytest.mark.parametrize("name", ["classes.txt", "mine.txt"])
def test_integer_labels_get_the_names_of_a_file(numbers, name, stripes, other_stripes, start_file):
    Path(name).write_text("\n".join(CLASSES if numbers[2] < 20 else map("{}: {}".format, numbers, CLASSES)))
    options = ["--class-names", name] * (name == "mine.txt")
    assert trained(write_list("a.txt", stripes, numbers.__getitem__), start_file, *options) == CLASSES
    Path(name).unlink()
    assert scored(write_list("b.txt", other_stripes, numbers.__getitem__)) == scored(other_stripes) > 0.8
    ending = call("classify", stripes / "down/down0.png", "--model=model.safetensors", "--format=glow")
    assert ending.out.endswith(f": {numbers[2]}\n")


def test_names_that_could_count_from_0_or_from_1(stripes, start_file):
    data = write_list("a.txt", stripes, lambda k: k + 1)
    Path("classes.txt").write_text("w\nx\ny\nz\n")
    assert trained(data, start_file) == ("1", "2", "3")
    assert "each name's number" in call("train", data, "--model", start_file, "--class-names=classes.txt").err
    Path("classes.txt").write_text("1 w\n2 x\n3 y\n4 z\n")
    assert trained(data, start_file, "--class-names=classes.txt") == ("w", "x", "y")


def test_a_single_class_keeps_the_head_that_has_it_or_is_refused(stripes, start_file):
    assert trained(write_list("a.txt", stripes, lambda _: "b"), start_file) == tuple("abcd")
    ending = call("train", write_list("a.txt", stripes, lambda _: "cat"), "--model", start_file)
    assert ending.status == 1
    assert "gives every image the label 'cat'" in ending.err


def test_class_indices_for_a_model_with_numbers_of_its_own(stripes, other_stripes, start_file):
    Path("classes.txt").write_text("\n".join(CLASSES))
    trained(write_list("a.txt", stripes, lambda k: k + 1), start_file)
    indices = write_list("b.txt", other_stripes, lambda k: k)
    assert "--label-order as-written" in call("evaluate", indices, "--model=model.safetensors").err
    assert scored(indices, "--label-order=as-written") > 0.8
