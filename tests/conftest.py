import gc
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from resrun.engine.profile import _Stopwatch
from resrun.kernels.isa import INSTRUCTION_SETS, current_isa
from resrun.models.formats.model_file import save_network
from resrun.system.cores import supports_amx
from tests.models.tiny import tiny_network
from tests.training.stripes import write_images, write_start_model

SHARED = Path(__file__).resolve().parents[2] / "shared"
# A shell starts background jobs with Ctrl-C ignored, and the tests and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Keeps the kernels of instruction sets that only the tests use out of the user's cache.
os.environ.setdefault("RESRUN_CACHE", str(Path(__file__).resolve().parents[1] / ".pytest_cache" / "kernels"))


def pytest_addoption(parser):
    parser.addoption("--slow-until", type=float, default=float("inf"), help="start no slow test after this Unix time")


def pytest_collection_modifyitems(items):
    """The slow tests come last. They include those that compile kernels for another CPU than this one."""
    other_cpus = INSTRUCTION_SETS.keys() - {current_isa().name} | (set() if supports_amx() else {"amx"})
    for item in items:
        if hasattr(item, "callspec") and other_cpus & set(str(item.callspec.params.get("isa")).split("-")):
            item.add_marker("slow")
    items.sort(key=lambda item: item.get_closest_marker("slow") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and time.time() > item.config.getoption("slow_until"):
        pytest.skip("no time is left for slow tests")


def pytest_collection_finish():
    gc.freeze()  # or else each `gc.collect` in resrun would walk every test and every imported library


def skip_or_fail(reason):
    """Skip where something optional is missing, but never in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        skip_or_fail("needs the sample images in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="module")
def chromium():
    from tests.chromium import start_chromium  # scripts/tools/arm_check.py runs tests without Selenium

    with start_chromium() or skip_or_fail("needs chromium and chromedriver on PATH") as browser:
        yield browser


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return INSTRUCTION_SETS[request.param]


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """A saved three-class ResNeXt that runs in a millisecond."""
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    save_network(tiny_network(), path)
    return path


@pytest.fixture
def pictures(tmp_path):
    """A folder of five different pictures, of different sizes."""
    folder = tmp_path / "pictures"
    (folder / "sub").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name, size in {"a.png": 300, "b.jpg": 41, "c.png": 1, "sub/d.png": 64, "sub/e.bmp": 20}.items():
        Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8)).resize((size, size + size // 3)).save(folder / name)
    return folder


@pytest.fixture(scope="session")
def start_file(tmp_path_factory):
    return write_start_model(tmp_path_factory.mktemp("start") / "start.safetensors")


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A folder of three classes, 20 images each."""
    return write_images(tmp_path_factory.mktemp("stripes"), 20, seed=0)


@pytest.fixture(scope="session")
def other_stripes(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("other"), 10, seed=1)


@pytest.fixture
def slow_convolutions(monkeypatch):
    """A profile names each layer's slowest kernel. In a tiny layer, noise would otherwise decide which that is."""
    span = _Stopwatch.span

    def slowed(watch, name, category, kernel):
        watch.seconds[name, kernel] += 60 * ("Conv" in kernel)
        return span(watch, name, category, kernel=kernel)

    monkeypatch.setattr(_Stopwatch, "span", slowed)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
