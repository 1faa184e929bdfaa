import pytest

from tests.training.stripes import write_images, write_start_model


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


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
