"""A data set of 16-bit images gives the results of its 8-bit twin, through every command."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.models.sources import open_network
from resrun.training.checkpoint import read_checkpoint, save_checkpoint
from tests.commands import call
from tests.data.images.pictures import tiff
from tests.interrupting import interrupted_after

QUICK = "--epochs", "0", "--threads", "1", "--precision", "float32"


def write_set(folder, white, dtype=np.uint16, per_class=6):
    """The classes differ in brightness alone. With a `white` of 255 and uint8, it is the 8-bit twin."""
    random = np.random.default_rng(0)
    for name, brightest in {"bright": 256, "dim": 50}.items():
        (folder := Path(folder)).joinpath(name).mkdir(parents=True)
        for number in range(per_class):
            samples = random.integers(0, brightest, (32, 32)) * white / 255
            samples = samples if dtype == np.float32 else samples.round()
            Image.fromarray(samples.astype(dtype)).save(folder / name / f"{number}.tif")
    return folder


def level_of(path="model.safetensors"):
    return open_network(path).preprocessing.white_level


@pytest.mark.parametrize(
    ("white", "dtype"), [(4095, np.uint16), (16383, np.uint16), (65535, np.uint16), (255, np.float32), (1, np.float32)]
)
def test_training_chooses_one_level_and_stores_it(start_file, white, dtype):
    ending = call("train", write_set("deep", white, dtype), "--model", start_file, *QUICK)
    assert ending.status == 0, ending.err
    assert f"The white level is {white} for 12 images" in ending.err
    assert level_of() == white
    twin = resrun.train(write_set("plain", 255, np.uint8), model=start_file, epochs=0, threads=1, precision="float32")
    assert level_of(twin.path) is None
    assert np.array_equal(resrun.load("model.safetensors").preprocess("deep/dim"), twin.model.preprocess("plain/dim"))
    for name, tensor in resrun.load("model.safetensors").state_dict().items():
        assert np.array_equal(tensor, twin.model.state_dict()[name])


def test_evaluate_audit_and_quantize_choose_one_for_a_model_that_has_none(start_file):
    deep, plain = write_set("deep", 4095), write_set("plain", 255, np.uint8)
    model = resrun.train(plain, model=start_file, epochs=0, threads=1).path
    first, second = (
        call("evaluate", each, "--model", model, "--format=json", "--include-trained") for each in (deep, plain)
    )
    assert json.loads(first.out) == json.loads(second.out)
    assert resrun.evaluate(deep, model) == resrun.evaluate(plain, model, include_trained=True)
    assert [each.score for each in resrun.audit(deep, model)] == [each.score for each in resrun.audit(plain, model)]
    assert "The white level is 4095" in call("audit", deep, "--model", model).err
    assert (
        call("quantize", write_set("more", 4095, per_class=12), "--model", model, "--output", "q.safetensors").status
        == 0
    )
    assert level_of("q.safetensors") == 4095


def test_classify_and_embed_choose_none(tiny_file):
    deep, plain = write_set("deep", 4095), write_set("plain", 255, np.uint8)
    for command, output in ("classify", "out.csv"), ("embed", "out.npy"):
        ending = call(command, deep, "--model", tiny_file, "--output", output)
        assert (ending.status, ending.err.count("Give --white-level")) == (1, 12)
        assert (
            call(command, deep, "--model", tiny_file, "--output", output, "--overwrite", "--white-level", 4095).status
            == 0
        )
    with pytest.raises(resrun.ImageError, match="white_level= of load"):
        resrun.load(tiny_file).embed(deep)
    expected = resrun.load(tiny_file).embed(plain)
    assert np.array_equal(resrun.load(tiny_file, white_level=4095).embed(deep), expected)
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-5, atol=1e-6)


def test_one_odd_image_does_not_blacken_the_others(start_file):
    deep = write_set("deep", 4095)
    Image.fromarray(np.uint16([[0] * 9 + [65535]])).save(deep / "bright/odd.png")
    ending = call("train", deep, "--model", start_file, *QUICK)
    assert ending.status == 1
    assert "odd.png has samples from 0 to 65535, but that leaves 12 of 13 images nearly black" in ending.err
    assert "4095 to brighten them, or 65535 to leave them dark" in ending.err
    assert call("train", deep, "--model", start_file, *QUICK, "--white-level", 4095).status == 0
    assert level_of() == 4095
    assert level_of(resrun.train(deep, model=start_file, epochs=0, white_level=65535).path) == 65535


def test_training_again_keeps_a_level_that_suits_the_images(start_file):
    first = resrun.train(write_set("wide", 65535), model=start_file, epochs=0, white_level=60000).path
    assert level_of(resrun.train("wide", model=first, epochs=0).path) == 60000
    with pytest.raises(resrun.DataError, match=r"would be 60000, as the model has it.* 1023 to brighten them"):
        resrun.train(write_set("narrow", 1023), model=first, epochs=0)
    assert level_of(resrun.train("narrow", model=first, epochs=0, white_level=1023).path) == 1023


def test_14_bits_and_negative_samples_are_left_to_the_user(start_file):
    deep, plain = write_set("deep", 16383), write_set("plain", 255, np.uint8)
    model = resrun.train(plain, model=start_file, epochs=0, threads=1).path
    assert "16383 if they have 14 bits, or 65535" in call("evaluate", deep, "--model", model).err
    assert call("evaluate", deep, "--model", model, "--white-level", 16383).status == 0
    assert resrun.evaluate(deep, resrun.load(model, white_level=16383)) == resrun.evaluate(
        plain, model, include_trained=True
    )
    Image.fromarray(np.int32([[-1000, 3000]])).save(deep / "dim/signed.tif")
    with pytest.raises(resrun.DataError, match=r"from -1000 to 16383.*--white-level.*negative ones become black"):
        resrun.audit(deep, model)
    assert "unreadable" not in {each.finding for each in resrun.audit(deep, resrun.load(model, white_level=16383))}


def test_images_that_state_a_level_lend_it_to_those_that_do_not(start_file):
    for name in "abcd":
        Path("set", name).mkdir(parents=True)
        Path("set", name, "0.tif").write_bytes(tiff(np.uint16([[[100], [300]]]), extra={281: 4095}))
    assert level_of(resrun.train("set", model=start_file, epochs=0).path) is None
    Path("set/a/1.tif").write_bytes(tiff(np.uint16([[[100], [900]]])))
    assert level_of(resrun.train("set", model=start_file, epochs=0).path) == 4095


def test_a_journal_holds_the_level_in_a_setting_that_every_release_checks(tiny_file):
    classify = "classify", write_set("deep", 4095), "--model", tiny_file, "--output", "out.csv"
    with interrupted_after(3):
        assert call(*classify, "--white-level", 4095).status == 130
    assert json.loads(Path("out.csv.resume").read_bytes().split(b"\n")[0])["--fit"] == "pad with --white-level 4095"
    for other in [], ["--white-level", 4000]:
        assert "--fit was pad with --white-level 4095 and is now" in call(*classify, "--resume", *other).err
    assert call(*classify, "--resume", "--white-level", 4095).status == 0


@pytest.mark.parametrize(("began_with", "given"), [(4095, None), (None, None), (None, 4000)])
def test_a_run_resumes_with_its_level_or_gets_one(start_file, began_with, given):
    """A checkpoint of 0.1.0 has none."""
    assert not resrun.train(write_set("deep", 4095), model=start_file, epochs=1, time_limit=0).finished
    saved = read_checkpoint(path := Path("model.checkpoint.safetensors"))
    assert saved.network.preprocessing.white_level == 4095
    network = replace(saved.network, preprocessing=replace(saved.network.preprocessing, white_level=began_with))
    save_checkpoint(replace(saved, network=network), path)
    if began_with:
        with pytest.raises(resrun.UsageError, match=r"keeps its preprocessing.*white level 4095"):
            resrun.train("deep", resume=True, white_level=4000)
    assert resrun.train("deep", resume=True, white_level=given).finished
    assert level_of() == (given or 4095)
