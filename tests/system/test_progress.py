import logging
import re
from itertools import count
from types import SimpleNamespace

from resrun.system import progress
from tests.commands import call


def test_a_line_every_half_minute_with_the_time_left(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, 10).__next__))
    caplog.set_level(logging.INFO)
    assert list(progress.ProgressLog("checking", total=1000, done=100).over("abcdefg")) == list("abcdefg")
    assert caplog.messages == [
        "checking: 103 of 1,000 images, 2:29:30 left",
        "checking: 106 of 1,000 images, 2:29:00 left",
    ]


def test_every_long_phase_logs_where_there_is_no_terminal(monkeypatch, start_file, stripes):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    job = stripes, "--model", start_file
    log = call("train", *job, "--epochs=1", "--report=page.html").err + call("classify", *job).err
    phases = {
        "checking images",
        "fitting the head",
        "solving for the head",
        "scoring",
        "epoch 1/1",
        "report",
        "searching",
        "working",
    }
    assert set(re.findall(r"^([\w /]+): [\d,]+ (?:of|\w+ so far)", log, re.M)) >= phases
    assert call("classify", *job, "--quiet").err == ""
