import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
# Keeps the kernels of instruction sets that only the tests use out of the user's cache.
os.environ.setdefault("RESRUN_CACHE", str(Path(__file__).resolve().parents[1] / ".pytest_cache" / "kernels"))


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
