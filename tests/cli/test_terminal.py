"""What the commands show on a terminal of 80 columns."""

import os
import re
import subprocess
from contextlib import suppress

import pytest

from tests.commands import command

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def on_a_terminal(*arguments, **env):
    """The lines that stay on the screen: what a bar wrote before a carriage return is gone."""
    ours, theirs = os.openpty()
    env = os.environ | {"COLUMNS": "80", "NO_COLOR": ""} | env
    with subprocess.Popen(command(*arguments), stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        data = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                data += chunk
    os.close(ours)
    return [line.rpartition("\r")[2] for line in data.decode().split("\r\n")[:-1]]


def test_training_shows_one_table_and_ends_with_what_to_do_next(stripes, other_stripes, start_file):
    job = "train", stripes, "--val", other_stripes, "--model", start_file, "--epochs=2"
    lines = on_a_terminal(*job, "--output=my model.safetensors")
    assert [line.split()[0] for line in lines[-8:-4]] == ["epoch", "0/2", "1/2", "2/2"]
    assert re.fullmatch(r"Top-1: [\d.]+% on the 30 validation images\.", lines[-3])
    assert re.fullmatch(r"Saved my model\.safetensors, after \d+ s\.", lines[-2])
    assert lines[-1] == "Next: resrun classify PHOTOS --model 'my model.safetensors'"
    assert not any("epoch #" in line or "Plan:" in line for line in lines)
    glows = on_a_terminal(*job, "-momentum=0.9")
    assert ("Training - epoch #1 from total 2" in glows, glows[-1].startswith("Total accuracy: ")) == (True, True)


def test_errors_have_colour_unless_it_is_refused():
    assert on_a_terminal("classify", "nowhere")[0].startswith("\x1b[31m")
    assert on_a_terminal("classify", "nowhere", NO_COLOR="1")[0].startswith("error: ")


@pytest.mark.parametrize("job", ["info", "plan", "profile --rounds=1", "verify", "export --output=m.onnx"])
def test_a_command_fits_the_width_and_names_its_model(job, tiny_file):
    os.symlink(tiny_file, "mine.safetensors")
    lines = on_a_terminal(*job.split(), *["--model=mine.safetensors"] * (job != "info"), NO_COLOR="1")
    assert max(map(len, lines)) <= 80
    assert job == "info" or "Model: mine.safetensors (tiny), 3 classes, 32 pixels." in lines
