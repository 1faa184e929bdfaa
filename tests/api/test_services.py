"""What a program that serves a model needs: its inputs, its stages, and copies for other processes."""

import copy
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import resrun
from resrun.models.families.resnet import ResNetSpec
from tests.graphs import assert_close, seeded
from tests.quantization.lively import lively_state

X = seeded({"x": (5, 3, 40, 33)})["x"]


def test_a_model_goes_to_a_spawned_process_without_its_file(tiny_file, pictures):
    model = resrun.load(shutil.copy(tiny_file, "gone.safetensors"), threads=1, memory="1GB")
    Path("gone.safetensors").unlink()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(model.classify, pictures).result() == model.classify(pictures)
    runtime = pickle.loads(pickle.dumps(model))._session.runtime
    assert (runtime.threads, runtime.budget().limit) == (1, 10**9)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_trained_weights_and_then_goes_its_own_way(tiny_file, duplicate):
    trainer = resrun.Trainer(model := resrun.load(tiny_file))
    trainer.step(X, [0, 1, 2, 0, 1])
    expected, other = model(X), duplicate(model)
    trainer.step(X, [0, 1, 2, 0, 1])
    np.testing.assert_array_equal(other(X), expected)


def test_an_int8_model_is_pickled_and_refuses_features_that_are_codes():
    small = resrun.load(lively_state(ResNetSpec("basic", (1, 1), stem_width=8))).quantize(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(small))(X), small(X))
    with pytest.raises(resrun.UsageError, match="float32 model"):
        small.features(X, "layer1")


def test_preprocess_gives_what_classify_runs(tiny_file, pictures):
    model = resrun.load(tiny_file)
    x = model.preprocess(pictures, fit="squash", image_size=20)
    assert (x.shape, x.dtype, x.flags.c_contiguous) == ((5, 3, 20, 20), np.float32, True)
    logits = model(x).astype(np.float64)
    best = [result.predictions[0].probability for result in model.classify(pictures, fit="squash", image_size=20)]
    assert best == pytest.approx(np.exp(logits).max(1) / np.exp(logits).sum(1), rel=1e-5)
    flat = model.preprocess(np.full((9, 9, 3), (255, 0, 51), np.uint8))
    np.testing.assert_allclose(flat[0, :, 4, 4], [(1 - 0.5) / 0.2, -0.4 / 0.25, (0.2 - 0.3) / 0.3], rtol=1e-5)
    assert model.preprocess([]).shape == (0, 3, 32, 32)
    with pytest.raises(resrun.ImageError, match="not found"):
        model.preprocess([pictures, "missing.png"])


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_the_last_stage_is_what_the_classifier_pools(tiny_file, pictures, suffix):
    resrun.load(tiny_file).save(f"m.{suffix}")
    model = resrun.load(f"m.{suffix}")
    assert_close(model.features(model.preprocess(pictures), "layer2").mean((2, 3)), model.embed(pictures))
    shapes = [model.features(X[:count], stage).shape for count, stage in [(5, "stem"), (1, "layer1"), (0, "layer2")]]
    assert shapes == [(5, 4, 10, 9), (1, 16, 10, 9), (0, 32, 5, 5)]
    for stage, message in ("layer3", "only layer1, layer2"), ("fc", "one of stem"), (None, "one of stem"):
        with pytest.raises(resrun.UsageError, match=message):
            model.features(X, stage)
