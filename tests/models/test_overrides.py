import logging

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import resrun
from tests.commands import call
from tests.models.tiny import seeded_state

NAMES = "daisy", "rosé, wild", "10 o'clock"


@pytest.mark.parametrize(
    "contents",
    [
        "daisy\nrosé, wild\n10 o'clock".encode(),
        "\ufeffdaisy \r\nrosé, wild\r\n10 o'clock\r\n\r\n".encode(),
        "daisy\r\nrosé, wild\r\n10 o'clock\r\n".encode("utf-16"),
        "daisy\rrosé, wild\r10 o'clock\r".encode("cp1252"),
        "0 daisy\n1 rosé, wild\n2 10 o'clock\n".encode(),
        "1: daisy\n2: rosé, wild\n3: 10 o'clock\n".encode(),
        "n11939491 daisy\nn12620196 rosé, wild\nn04548280 10 o'clock\n".encode(),
        '[\n"daisy",\n"rosé, wild",\n"10 o\'clock"\n]'.encode(),
        '{"1": "rosé, wild", "0": "daisy", "2": "10 o\'clock"}'.encode(),
    ],
)
def test_class_names_as_people_save_them(tiny_file, tmp_path, contents):
    (tmp_path / "labels.txt").write_bytes(contents)
    assert resrun.load(tiny_file, class_names=tmp_path / "labels.txt").classes == NAMES


def test_the_options_replace_what_is_assumed_and_are_saved(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "resrun"):
        model = resrun.load(
            seeded_state(), class_names=np.array(NAMES), mean=0.5, std=np.array([1, 2, 3]), resize=40, image_size=32
        )
    assert "with the options given: bilinear to 40, crop 32, mean 0.5, deviation 1, 2, 3." in caplog.text
    model.save(tmp_path / "m.safetensors")
    network = resrun.load(tmp_path / "m.safetensors")._session.network
    settings = network.preprocessing
    assert network.classes == NAMES
    assert (settings.size, settings.resize, settings.mean, settings.std) == (32, 40, (0.5,) * 3, (1, 2, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ["a", "b"]}, "2 class names, but the model has 3"),
        ({"class_names": {"a", "b", "c"}}, "a list of names"),
        ({"class_names": [1, 2, 3]}, "a list of names"),
        ({"class_names": "no-such-labels.txt"}, "cannot read no-such-labels.txt"),
        ({"mean": (123.7, 116.3, 103.5)}, "divide these by 255"),
        ({"std": 58}, "divide these by 255"),
        ({"mean": (0.5, 0.5)}, "one each for red, green and blue"),
        ({"mean": "grey"}, "one each for red, green and blue"),
        ({"mean": float("nan")}, "mean must be a number"),
        ({"std": 0}, "std above 0"),
        ({"resize": 16}, "resize must be 1 to 4 times"),
        ({"image_size": 0}, "image_size must be"),
    ],
)
def test_mistakes(tiny_file, options, message):
    with pytest.raises(resrun.Error, match=message):
        resrun.load(tiny_file, **options)


def test_an_interpolation_is_used_and_logged(tiny_file, pictures, caplog):
    caplog.set_level(logging.INFO, "resrun")
    model = resrun.load(seeded_state(), interpolation="nearest", fit="squash", image_size=20, mean=0, std=1)
    expected = np.array(Image.open(pictures / "a.png").resize((20, 20), Image.Resampling.NEAREST)) / 255
    np.testing.assert_allclose(model.preprocess(pictures / "a.png")[0].transpose(1, 2, 0), expected, atol=1e-6)
    assert "with the options given: nearest to" in caplog.text
    resrun.load(tiny_file, interpolation="lanczos")
    assert "lanczos interpolation, in place of bicubic" in caplog.text


def test_the_commands_take_them(pictures, tmp_path):
    save_file(seeded_state(), tmp_path / "bare.safetensors")
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    options = "--model", tmp_path / "bare.safetensors", "--class-names", tmp_path / "labels.txt", "--format", "csv"
    options += "--mean", "0.1, 0.2, 0.3", "--std", "0.5", "--image-size", 20, "--resize", 33
    model = resrun.load(
        seeded_state(), class_names=list("abc"), mean=(0.1, 0.2, 0.3), std=0.5, image_size=20, resize=33
    )
    best = model.classify(pictures / "a.png")[0].predictions[0]
    row = call("classify", pictures / "a.png", *options).out.splitlines()[1].split(",")
    assert (row[3], float(row[4])) == (best.label, pytest.approx(best.probability, abs=1e-5))
    (tmp_path / "list.txt").write_text(f"{pictures / 'a.png'},{best.label}\n")
    assert f"{best.label},1,1,1,1" in call("evaluate", tmp_path / "list.txt", *options).out
    assert call("classify", pictures, *options, "--mean", "128").status == 2
