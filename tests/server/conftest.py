import io

import numpy as np
import pytest
from PIL import Image

from tests.server.serving import served


@pytest.fixture(scope="module")
def server(tiny_file):
    with served("--model", tiny_file, "--threads=2", "--max-body=2MB") as client:
        yield client


@pytest.fixture(scope="session")
def photo():
    noise = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
