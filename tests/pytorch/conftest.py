import importlib.util

import pytest

from tests.conftest import SHARED, skip_or_fail


@pytest.fixture(scope="session")
def torch():
    if not importlib.util.find_spec("torch"):
        skip_or_fail("needs PyTorch: pip install '.[pytorch]'")
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def twin(torch, shared_data):
    """The independent PyTorch ResNet in ../shared."""
    spec = importlib.util.spec_from_file_location("twin", SHARED / "reference" / "twin.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ARCHS["wide_resnet50_2"] = (True, (3, 4, 6, 3), 1, 128)
    return module
