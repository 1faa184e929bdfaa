import subprocess
import sys

import pytest

from tests.data.images.pictures import encode, exif, scene, write

# A fresh process, so that no memory freed earlier is there to be reused.
MEASURE = r"""
import contextlib, re, sys
from resrun.data.images.loader import Preprocessing, load_pixels

def status(key):
    return 1024 * int(re.search(key + r":\s+(\d+)", open("/proc/self/status").read())[1])

before = status("VmRSS")
load_pixels(sys.argv[1], Preprocessing(), reserve=lambda count: contextlib.nullcontext(print(count)))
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
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_estimate_bounds_the_real_peak_closely(tmp_path, form, mode, options):
    path = write(tmp_path, encode(scene(2400, 1800).convert(mode), form, **options))
    output = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, text=True, check=True).stdout
    estimate, peak = map(int, output.split())
    assert peak <= estimate <= 2 * peak
