"""Training, scoring and auditing on Python objects, against the same images as files."""

import gc
import io
import pickle
import weakref
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import resrun
from tests.training.stripes import CLASSES, write_images

QUICK = {"epochs": 2, "threads": 2, "overwrite": True, "output": "model.safetensors"}


def pairs_in(folder, load=Path.read_bytes):
    return [(load(path), path.parent.name) for path in sorted(folder.glob("*/*"))]


def array_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def hub_dataset(folder):
    """Its classes are in another order than the folder's, and its rows are stored backwards."""
    images, labels = zip(*pairs_in(folder)[::-1], strict=True)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(CLASSES[::-1])))
    return datasets.Dataset.from_dict({"image": images, "label": labels}, features).select(range(len(labels))[::-1])


def assert_same_model(first, second):
    assert first.classes == second.classes
    np.testing.assert_equal(first.state_dict(), second.state_dict())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEG files that are large enough to be decoded at a reduced size, and enough of them to hold some out."""
    folder = write_images(tmp_path_factory.mktemp("photos"), 20, seed=3)
    for path in sorted(folder.glob("*/*")):
        Image.fromarray(array_of(path)).resize((160, 150)).save(path.with_suffix(".jpg"))
        path.unlink()
    return folder


@pytest.fixture(scope="module")
def from_files(photos, start_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "model.safetensors"
    return resrun.train(photos, start_file, val_split=0.4, **QUICK | {"output": output})


KINDS = {
    "paths": lambda folder: pairs_in(folder, str),
    "generator of PIL": lambda folder: iter(pairs_in(folder, lambda path: Image.open(io.BytesIO(path.read_bytes())))),
    "DataFrame": lambda folder: pd.DataFrame(pairs_in(folder), columns=["image", "label"]),
    "Dataset": hub_dataset,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_images_give_the_same_model_as_from_files(kind, photos, start_file, from_files):
    result = resrun.train(KINDS[kind](photos), start_file, val_split=0.4, **QUICK)
    assert_same_model(result.model, from_files.model)
    assert (result.accuracy, result.scored_on) == (from_files.accuracy, from_files.scored_on)
    assert "held-out" in result.scored_on
    with pytest.raises(resrun.DataError, match="every image to score on is one that the model was trained on"):
        resrun.evaluate(photos, result.model)
    scores = [resrun.evaluate(data, result.model, include_trained=True) for data in (photos, KINDS[kind](photos))]
    assert scores[0] == scores[1]


def test_val_and_unlabelled_take_objects_too(stripes, other_stripes, photos, start_file, from_files):
    settings = QUICK | {"teacher": from_files.model}
    expected = resrun.train(stripes, start_file, val=other_stripes, unlabelled=photos, **settings).model
    expected = pickle.loads(pickle.dumps(expected))  # its file is about to be replaced
    data = tuple(zip(*pairs_in(stripes, array_of), strict=True))
    for unlabelled in hub_dataset(photos), (image for image, _ in pairs_in(photos)), iter(sorted(photos.iterdir())):
        result = resrun.train(data, start_file, val=hub_dataset(other_stripes), unlabelled=unlabelled, **settings)
        assert_same_model(result.model, expected)


def test_a_model_reads_the_integers_of_the_class_label_that_it_learned(stripes, other_stripes, start_file):
    frame = hub_dataset(other_stripes).to_pandas()
    assert frame.label[0] == 2
    result = resrun.train(hub_dataset(stripes), start_file, val=frame, epochs=0)
    assert result.model.classes == CLASSES
    assert result.accuracy > 0.8
    assert resrun.evaluate(frame, result.model) == resrun.evaluate(other_stripes, result.model)


def test_trained_arrays_are_known_again_as_pil_images(stripes, other_stripes, start_file, caplog):
    model = resrun.train(pairs_in(stripes, array_of), start_file, epochs=0).model
    pictures = [pairs_in(each, lambda path: Image.fromarray(array_of(path))) for each in (other_stripes, stripes)]
    assert resrun.evaluate(pictures[0] + pictures[1], model).images == 30
    assert "60 images that the model was trained on, such as 'data[30]'" in caplog.text


def test_16_bit_images_share_one_white_level(stripes, start_file):
    deep = [
        (Image.fromarray(array[..., 0].astype(np.uint16) * 16), label) for array, label in pairs_in(stripes, array_of)
    ]
    for row, (image, label) in enumerate(deep):
        Path("deep", label).mkdir(parents=True, exist_ok=True)
        image.save(f"deep/{label}/{row:02}.png")
    expected = resrun.train("deep", start_file, epochs=0).model
    for data in deep, iter(deep), hub_dataset(Path("deep")):
        model = resrun.train(data, start_file, epochs=0).model
        assert model._session.network.preprocessing.white_level == 4095
        assert_same_model(model, expected)


def test_a_run_resumes_only_with_the_same_images(photos, stripes, start_file, from_files):
    def stop(epoch):
        if epoch.epoch == 1:
            raise KeyboardInterrupt

    data, settings = pairs_in(photos), {"epochs": 2, "threads": 2, "output": "model.safetensors", "val_split": 0.4}
    with pytest.raises(KeyboardInterrupt):
        resrun.train(data, start_file, on_epoch=stop, **settings)
    with pytest.raises(resrun.DataError, match="not those that the run began with"):
        resrun.train([data[1], data[0], *data[2:]], start_file, resume=True, **settings)
    assert_same_model(resrun.train(data, start_file, resume=True, **settings).model, from_files.model)

    settings |= {"output": "taught.safetensors", "teacher": from_files.model}
    with pytest.raises(KeyboardInterrupt):
        resrun.train(data, start_file, on_epoch=stop, unlabelled=pairs_in(stripes), **settings)
    with pytest.raises(resrun.UsageError, match="give the same unlabelled="):
        resrun.train(data, start_file, resume=True, **settings)
    assert resrun.train(data, start_file, resume=True, unlabelled=pairs_in(stripes), **settings).finished


def test_findings_and_errors_name_rows(stripes, other_stripes, start_file):
    data, val = pairs_in(stripes), pairs_in(other_stripes)
    data += [data[3], val[25], (b"not a picture", "down")]
    val[7] = b"", val[7][1]
    findings = resrun.audit(data, start_file, val=val)
    found = {(each.finding, each.path, each.row, each.other, each.other_row) for each in findings}
    assert found >= {
        ("duplicate", "data[60]", 60, "data[3]", 3),
        ("leak", "data[61]", 61, "val[25]", 25),
        ("unreadable", "data[62]", 62, "", None),
        ("unreadable", "val[7]", None, "", None),
    }
    assert len(pickle.dumps(findings)) < 200 * len(findings) + 200  # so it holds no image
    result = resrun.train(data, start_file, epochs=0)
    assert result.unreadable == 1
    assert resrun.evaluate(val, result.model).errors == (resrun.Result("data[7]", error="the file is empty"),)


def test_an_audit_of_a_frame_finds_what_that_of_its_folder_does(stripes, start_file):
    frame = pd.DataFrame(pairs_in(stripes, str), columns=["path", "label"])
    found, expected = (resrun.audit(data, start_file).to_pandas() for data in (frame, stripes))
    assert len(found)
    pd.testing.assert_frame_equal(found.drop(columns=["row", "other_row"]), expected)
    assert list(frame.path.iloc[found.row]) == list(found.path)


def test_corrections_name_rows_as_an_audit_does(other_stripes, from_files):
    Path("corrections.csv").write_text("path,label\ndata['validation'][0],down\ndata['validation'][29],\n")
    unlabelled = hub_dataset(other_stripes).map(lambda _: {"label": -1}, input_columns="label")
    data = datasets.DatasetDict(validation=hub_dataset(other_stripes), test=unlabelled)
    scores = resrun.evaluate(data, from_files.model, corrections="corrections.csv")
    assert [each.images for each in scores.classes] == [9, 10, 10]


def test_classify_takes_tables_and_their_columns(photos, from_files):
    model, dataset = from_files.model, hub_dataset(photos)
    expected, frame = model.classify(photos), dataset.to_pandas()
    for images in dataset, frame, frame.image:
        results = model.classify(images)
        assert [each.predictions for each in results] == [each.predictions for each in expected]
        assert {each.path for each in results} == {None}
    assert model.classify(pd.DataFrame({"file": [each.path for each in expected]})) == expected
    with pytest.raises(resrun.UsageError, match=r"Give one, such as images\['train'\]"):
        model.classify(datasets.DatasetDict(train=dataset, test=dataset))


def test_a_result_does_not_keep_the_images(stripes, start_file):
    data = pairs_in(stripes, array_of)
    image, result = weakref.ref(data[0][0]), resrun.train(data, start_file, epochs=1)
    del data
    gc.collect()
    assert result.finished
    assert image() is None
