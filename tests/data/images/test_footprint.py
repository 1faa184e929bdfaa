import subprocess
import sys

import numpy as np
import pytest

from tests.data.images.pictures import encode, exif, png, scene, tiff, write

# A fresh process, so that no memory freed earlier is there to be reused.
MEASURE = r"""
import contextlib, re, sys
from resrun.data.images.loader import Preprocessing, load_pixels

def status(key):
    return 1024 * int(re.search(key + r":\s+(\d+)", open("/proc/self/status").read())[1])

before = status("VmRSS")
load_pixels(sys.argv[1], Preprocessing(white_level=255), reserve=lambda count: contextlib.nullcontext(print(count)))
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("form", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
        ("PNG", "RGBA", {"compress_level": 0, "exif": exif(6)}),
        ("WEBP", "RGB", {"method": 0}),
        ("AVIF", "RGB", {"speed": 10}),
        ("TIFF", "F", {"compression": "packbits", "strip_size": 1 << 30}),
        ("PNG", "I;16", {"compress_level": 0, "exif": exif(6)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_estimate_bounds_the_real_peak_closely(tmp_path, form, mode, options):
    assert_bounds_closely(write(tmp_path, encode(scene(2400, 1800).convert(mode), form, **options)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("form", ["PNG", "TIFF", "TIFF in planes"])
def test_so_it_does_for_16_bit_colour(tmp_path, form):
    samples = np.asarray(scene(2400, 1800)).astype(">u2")
    rows = [row.tobytes() for row in samples]
    data = png((2400, 1800), 16, 2, rows) if form == "PNG" else tiff(samples, 2, planar=form != "TIFF")
    assert_bounds_closely(write(tmp_path, data))


def assert_bounds_closely(path):
    output = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, text=True, check=True).stdout
    estimate, peak = map(int, output.split())
    assert peak <= estimate <= 2 * peak
