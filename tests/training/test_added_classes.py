import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest

import resrun
from resrun.evaluation.features import feature_file
from resrun.evaluation.ood import fit_ood_statistics
from resrun.models.formats.model_file import save_network
from resrun.models.ood import unit_rows
from resrun.models.sources import open_network
from resrun.training.replay import sampled_features
from tests.commands import call
from tests.jobs.test_several_labels import write_tinted
from tests.training.stripes import write_images


def only(folder, *classes, into):
    for name in classes:
        shutil.copytree(folder / name, Path(into, name))
    return into


@pytest.fixture
def old(stripes, start_file):
    """It lacks the class that sorts first, so a new head in sorted order would move the others."""
    return resrun.train(only(stripes, "blank", "down", into="old"), start_file, epochs=0, output="old.safetensors").path


@pytest.fixture
def assert_as_good(stripes, start_file):
    """As a model that saw every class's images at once, to within the noise of 150 images."""
    test = write_images(Path("test"), 50, seed=2)
    joint = resrun.evaluate(test, resrun.train(stripes, start_file, epochs=0, output="joint.safetensors").model)

    def check(model):
        own = resrun.evaluate(test, model)
        assert own.top1 > joint.top1 - 0.05
        assert min(each.recall for each in own.classes) > 0.5

    return check


def body(model):
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("fc.")}


def test_one_class_is_added_without_the_old_images(old, stripes, other_stripes, assert_as_good):
    result = resrun.train(only(stripes, "across", into="new"), old, add_classes=True)
    assert result.model.classes == ("blank", "down", "across")
    assert_as_good(result.model)
    assert result.scored_on.endswith("in 1 of the 3 classes")
    np.testing.assert_equal(body(result.model), body(resrun.load(old)))
    with pytest.raises(resrun.DataError, match="was trained on"):
        resrun.evaluate(stripes, result.model)
    assert np.mean([each.unsure for each in result.model.classify(other_stripes, reject_unknown=True)]) < 0.25
    again = resrun.train(only(other_stripes, "down", into="more"), result.path, add_classes=True)
    assert again.model.classes == result.model.classes
    assert_as_good(again.model)


def test_many_new_images_are_held_out_and_then_learned(old, assert_as_good):
    new = only(write_images(Path("many"), 220, seed=3), "across", into="new")
    result = resrun.train(new, old, add_classes=True)
    assert result.scored_on.startswith("22 held-out images")
    assert_as_good(result.model)
    assert open_network(result.path).ood.limit >= open_network(old).ood.limit


def test_with_the_old_images_the_whole_network_learns(old, stripes, assert_as_good):
    model = resrun.train(stripes, old, add_classes=True, epochs=2).model
    assert model.classes == ("blank", "down", "across")
    assert_as_good(model)
    assert any((tensor != body(resrun.load(old))[name]).any() for name, tensor in body(model).items())


def test_a_few_other_images_of_each_old_class_are_not_enough_to_fine_tune(old, other_stripes):
    with pytest.raises(resrun.UsageError, match="--epochs needs the images that the model was trained on"):
        resrun.train(other_stripes, old, add_classes=True, epochs=2)


def test_a_new_tag_leaves_the_old_tags_exactly_as_they_were(start_file):
    def listed(folder, seed, has_green):
        path = Path(write_tinted(folder, 120, seed))
        header, *rows = path.read_text().splitlines()
        rows = [row.split(",")[0] + ",green" if has_green else row for row in rows if ("green" in row) == has_green]
        path.write_text("\n".join([header, *rows]))
        return path

    before = resrun.train(listed("old", 0, False), start_file, multi_label=True, epochs=0)
    after = resrun.train(listed("new", 1, True), before.path, add_classes=True)
    assert after.model.classes == ("blue", "red", "green")
    for name in "fc.weight", "fc.bias":
        np.testing.assert_array_equal(after.model.state_dict()[name][:2], before.model.state_dict()[name])
    assert open_network(after.path).thresholds[:2] == open_network(before.path).thresholds
    assert resrun.evaluate(write_tinted("test", 60, 2), after.model).classes[2].f1 > 0.9


@pytest.mark.parametrize(
    ("own", "label", "classes", "numbers"),
    [
        ({"classes": ("4", "7"), "integer_labels": True}, "5", ("4", "7", "5"), ()),
        ({"label_numbers": (4, 7)}, "5", ("blank", "down", "5"), (4, 7, 5)),
        ({"label_numbers": (4, 7)}, "across", ("blank", "down", "across"), (4, 7, 8)),
        ({"min_probability": 0.7}, "Down", ("blank", "down"), ()),
    ],
)
def test_numbers_and_spellings(old, stripes, own, label, classes, numbers):
    save_network(replace(open_network(old), **own), "own.safetensors")
    Path("new.txt").write_text("".join(f"{path},{label}\n" for path in (stripes / "across").iterdir()))
    network = open_network(resrun.train("new.txt", "own.safetensors", add_classes=True).path)
    assert (network.classes, network.label_numbers) == (classes, numbers)
    assert (network.integer_labels, network.min_probability) == ("integer_labels" in own, own.get("min_probability"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replace-classes"], "give one"),
        (["--keep-head"], "give one"),
        (["--multi-label"], "cannot take --multi-label"),
        (["--image-size=48"], "its own size"),
        (["--lr=0.1"], "--lr needs the images"),
        (["--unlabelled=old"], "--unlabelled needs the images"),
        (["--model=bare.safetensors"], "the class statistics"),
    ],
)
def test_refusals(old, stripes, flags, message):
    save_network(replace(open_network(old), ood=None), "bare.safetensors")
    ending = call("train", only(stripes, "across", into="new"), "--model", old, "--add-classes", *flags)
    assert (ending.status > 0, message in " ".join(ending.err.split())) == (True, True), ending.err
    assert not Path("model.safetensors").exists()


def test_integers_beside_names_are_ambiguous(old, stripes):
    Path("new.txt").write_text("".join(f"{path},0\n" for path in (stripes / "across").iterdir()))
    with pytest.raises(resrun.DataError, match="could be new classes or the indices"):
        resrun.train("new.txt", old, add_classes=True)


def test_a_list_of_new_photos_may_not_reuse_the_models_numbers(old, stripes):
    save_network(replace(open_network(old), label_numbers=(0, 1)), "own.safetensors")
    Path("new.txt").write_text("".join(f"{path},0\n" for path in (stripes / "across").iterdir()))
    with pytest.raises(resrun.DataError, match="could be the model's class 'blank', or a new class"):
        resrun.train("new.txt", "own.safetensors", add_classes=True)


@pytest.mark.parametrize(("names", "numbers"), [(["across"], ()), (["a", "b", "c", "across"], (0, 1, 3))])
def test_a_new_class_keeps_its_class_labels_integer_if_that_is_free(old, stripes, names, numbers):
    paths = sorted(map(str, (stripes / "across").iterdir()))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    new = datasets.Dataset.from_dict({"image": paths, "label": ["across"] * len(paths)}, features)
    assert open_network(resrun.train(new, old, add_classes=True).path).label_numbers == numbers


def test_samples_have_the_mean_and_covariance_of_the_features():
    random, width = np.random.default_rng(0), 40
    directions = np.linalg.qr(random.standard_normal((width, 3)))[0].T
    noise = (
        0.05 * random.standard_normal((4000, width)) + random.standard_normal((4000, 3)) * [0.5, 0.3, 0.2] @ directions
    )
    x = (1 + noise).astype(np.float32)
    with feature_file(None, width, 1) as features:
        features.append(x)
        ood = fit_ood_statistics(features, np.zeros(len(x), np.int64), np.ones(len(x), bool))
    samples = np.vstack([each for _ in range(40) for each in sampled_features(ood, np.float32([3]), random)])
    np.testing.assert_allclose(np.linalg.norm(samples, axis=1), 3, rtol=1e-5)
    np.testing.assert_allclose(samples.mean(0) / 3, unit_rows(x).mean(0), atol=0.005)
    np.testing.assert_allclose(*((unit_rows(each) @ directions.T).std(0) for each in (samples, x)), rtol=0.1)
