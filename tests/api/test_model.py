import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import numpy as np
import pytest
from PIL import Image

import resrun
from tests.graphs import assert_close, seeded
from tests.hub_models import HUB_MODELS, require_model
from tests.models.tiny import assert_same_weights, tiny_network


def images(*shape):
    return seeded({"x": shape})["x"]


@pytest.fixture
def model(tiny_file):
    return resrun.load(tiny_file, threads=3)


def test_public_names_all_exist_and_errors_share_a_base():
    values = [getattr(resrun, name) for name in resrun.__all__]
    assert all(issubclass(v, resrun.Error) for v in values if isinstance(v, type) and issubclass(v, Exception))


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 33, 47), (7, 3, 32, 32), (13, 3, 5, 64)])
def test_any_batch_and_size_matches_the_interpreter(model, tiny_file, shape):
    assert_close(model(images(*shape)), resrun.load(tiny_file, backend="Interpreter")(images(*shape)))


def test_strides_and_float_types_do_not_matter(model):
    x = images(4, 3, 20, 40)[::-1, :, :, ::2]
    before = x.copy()
    np.testing.assert_array_equal(model(x), model(np.ascontiguousarray(x, np.float64)))
    np.testing.assert_array_equal(x, before)
    assert model(x[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((1, 3, 8, 8), np.uint8), "normalised floats"),
        (np.zeros((3, 8, 8)), r"\(N, C, H, W\)"),
        (np.zeros((1, 8, 8, 3)), "layer conv1 .* must have 3 channels"),
        (np.zeros((1, 3, 0, 8)), "at least 1"),
    ],
)
def test_wrong_arrays_are_explained(model, x, message):
    with pytest.raises(resrun.UsageError, match=message):
        model(x)


def test_an_image_too_large_for_the_machine_is_refused_at_once(model):
    with pytest.raises(resrun.BudgetError, match="needs at least"):
        model(np.broadcast_to(np.float32(0), (1, 3, 10**6, 10**6)))


def test_paths_pictures_and_arrays_give_one_answer(model, pictures):
    with Image.open(pictures / "a.png") as picture:
        results = model.classify([pictures / "a.png", picture, np.asarray(picture)], topk=9)
        assert model.classify(np.asarray(picture))[0] == results[2]
    assert [result.path for result in results] == [str(pictures / "a.png"), None, None]
    assert results[0].predictions == results[1].predictions == results[2].predictions
    probabilities = [p.probability for p in results[0].predictions]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert results[0]["predictions"][0]["label"] == model.classes[results[0].predictions[0].index]


def test_probabilities_are_the_softmax_of_the_logits(model):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    powers = np.exp(model(((pixels / 255 - (0.5, 0.4, 0.3)) / (0.2, 0.25, 0.3)).transpose(2, 0, 1)[None])[0])
    got = {p.index: p.probability for p in model.classify(pixels)[0].predictions}
    assert got == pytest.approx(dict(enumerate(powers / powers.sum())), rel=1e-4)


def test_a_bad_file_raises_or_is_kept_in_its_place(model, pictures):
    (pictures / "b.jpg").write_bytes(b"")
    with pytest.raises(resrun.ImageError, match=r"b\.jpg.*empty"):
        model.classify(pictures)
    results = model.classify(pictures, errors="keep")
    assert [result.error is not None for result in results] == [False, True, False, False, False]
    assert results[2] == model.classify(pictures / "c.png")[0]
    (pictures / "empty").mkdir()
    empty, good = model.classify([pictures / "empty", pictures / "c.png"], errors="keep")
    assert (empty.error is not None, good) == (True, results[2])


def test_a_stream_may_be_endless(model):
    assert len(list(islice(model.classify_stream(repeat(np.zeros((4, 4, 3), np.uint8))), 50))) == 50


def test_saving_and_loading_change_nothing(model, tmp_path):
    model.state_dict()["fc.bias"][:] = 9
    model.save(tmp_path / "copy.safetensors")
    copy = resrun.load(tmp_path / "copy.safetensors")
    assert_same_weights(copy.state_dict(), tiny_network().weights)
    assert copy.classes == model.classes
    np.testing.assert_array_equal(resrun.load(model.state_dict())(images(1, 3, 9, 9)), model(images(1, 3, 9, 9)))


def test_create_follows_its_seed():
    x = images(1, 3, 32, 32)
    first, again, other = (resrun.create("resnet18", classes=4, seed=seed)(x) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert first.shape == (1, 4)
    assert not np.allclose(first, other)


def test_calls_from_several_threads(model, tiny_file):
    inputs = [images(1 + i % 5, 3, 20 + i % 7, 30) for i in range(60)]
    expected = list(map(resrun.load(tiny_file, threads=1), inputs))
    with ThreadPoolExecutor(6) as pool:
        for got, wanted in zip(pool.map(model, inputs), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_fork_while_another_thread_is_running(model, pictures):
    x, stop = images(1, 3, 64, 64), threading.Event()
    expected = model(x), model.classify(pictures)

    def keep_busy():
        while not stop.is_set():
            model.classify(pictures)

    def child():
        os._exit(int(not np.array_equal(model(x), expected[0]) or model.classify(pictures) != expected[1]))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_busy)
        children = [multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(8)]
        for process in children:
            process.start()
        stop.set()
    for process in children:
        process.join(60)
    assert [process.exitcode for process in children] == [0] * 8


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("batch", [1, 6])
def test_a_model_still_works_after_ctrl_c(model, batch):
    x = images(batch, 3, 500, 500)
    expected = model(x)

    def run_until_interrupted():
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while True:
            model(x)

    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_until_interrupted()
    finally:
        signal.signal(signal.SIGALRM, before)
    np.testing.assert_array_equal(model(x), expected)


@pytest.mark.parametrize("name", HUB_MODELS)
def test_real_weights_know_a_snail(name, shared_data):
    results = resrun.load(require_model(name)).classify(shared_data / "photos" / "113", topk=1)
    assert [(r.predictions[0].index, r.predictions[0].label) for r in results] == [(113, "snail")] * 2
