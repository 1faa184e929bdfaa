import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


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
