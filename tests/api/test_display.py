"""Progress, callbacks, and results as HTML and as DataFrames."""

import base64
import io
import os
import pickle
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import resrun
from resrun import nn
from tests.commands import call

HOSTILE = "<img src=x onerror=alert(1)> & $a$"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text, self.pictures = [], "", []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/jpeg;base64,"), validate=True)
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trained(stripes, start_file, tmp_path_factory):
    home = tmp_path_factory.mktemp("display")
    shutil.copytree(stripes, home / "data")
    (home / "data/across").rename(home / "data" / HOSTILE)
    shutil.copy(home / "data/down/down0.png", home / "data" / HOSTILE / "copy.png")
    return home / "data", resrun.train(home / "data", start_file, epochs=2, output=home / f"{HOSTILE}.safetensors")


@pytest.mark.parametrize(
    ("progress", "is_terminal", "shows"),
    [(None, True, True), (None, False, False), (False, True, False), (True, False, True)],
)
def test_progress(progress, is_terminal, shows, stripes, other_stripes, start_file, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    model = resrun.train(stripes, start_file, val=other_stripes, epochs=1, progress=progress).model
    resrun.evaluate(other_stripes, model, progress=progress)
    resrun.audit(other_stripes, model, progress=progress)
    out, err = capsys.readouterr()
    assert out == ""
    if shows:
        assert re.search(r"(?s)checking images.*val top-1.*epoch 1/1 .* 1/1 +32 .*scoring.*judging labels", err)
    else:
        assert err == ""


def test_on_epoch_gets_each_row_of_the_history_as_it_is_scored(stripes, start_file):
    seen = []

    def on_epoch(epoch):
        seen.append(epoch)
        assert len(Path("model.history.csv").read_text().splitlines()) == 1 + len(seen)

    result = resrun.train(stripes, start_file, epochs=2, teacher=start_file, on_epoch=on_epoch)
    assert tuple(seen) == result.history
    assert [epoch.epoch for epoch in seen] == [0, 1, 2]
    with pytest.raises(resrun.UsageError, match="on_epoch must be a function"):
        resrun.train(stripes, start_file, on_epoch=[print])


def test_results_as_a_frame_are_the_commands_csv(trained, pictures):
    model = trained[1].model
    (pictures / "broken.png").write_bytes(b"")
    call("classify", pictures, "--model", trained[1].path, "--topk=2", "--min-probability=0.7", "--output=out.csv")
    results = model.classify(pictures, 2, errors="keep", min_probability=0.7)
    frame, expected = results.to_pandas(), pd.read_csv("out.csv", dtype={"rank": "Int64", "index": "Int64"})
    assert list(frame.columns) == ["image", *expected.columns]
    assert list(frame.image) == [0, 0, 1, 1, 2, 3, 3, 4, 4, 5, 5]
    read = frame.error.isna()
    for column in expected:
        rows = read if column in ("unsure", "reason") else slice(None)
        ours, theirs = (list(each[column][rows].astype(object).fillna("")) for each in (frame, expected))
        assert ours == (pytest.approx(theirs, abs=1e-5) if column == "probability" else theirs)
    assert list(model.classify([]).to_pandas().columns) == list(frame.columns[:7])


def test_the_other_frames(trained):
    data, result = trained
    expected = pd.read_csv(result.path.with_suffix(".history.csv"))
    pd.testing.assert_frame_equal(result.to_pandas(), expected, check_dtype=False, rtol=1e-5)
    scores = resrun.evaluate(data, result.model, include_trained=True)
    assert scores.to_pandas().to_dict("records") == list(map(vars, scores.classes))
    call("audit", data, "--model", result.path, "--output=audit.csv")
    expected = pd.read_csv("audit.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(resrun.audit(data, result.path).to_pandas(), expected)


def test_changes(trained):
    data, result = trained
    untrained = resrun.create(
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)), result.model.classes
    )
    scores = resrun.evaluate(data, result.model, include_trained=True, against=untrained)
    assert scores.changes.to_pandas().change.value_counts()["fixed"] == scores.changes.fixed
    assert f"{scores.changes.fixed} fixed and {scores.changes.broken} broken" in Page(scores).text


def test_lists_and_tuples_stay_what_they_were(trained):
    data, result = trained
    for kind, value in (
        (list, result.model.classify(data)),
        (list, resrun.audit(data, result.model)),
        (tuple, result.history),
    ):
        assert isinstance(value, kind)
        assert value == kind(value) == pickle.loads(pickle.dumps(value))
        assert repr(value) == repr(kind(value))
        assert value[:1] + value[1:] == value


def test_the_html_is_escaped_and_short(trained):
    data, result = trained
    results, findings = result.model.classify(data), resrun.audit(data, result.model)
    for shown in result, resrun.evaluate(data, result.model, include_trained=True), results, findings:
        assert HOSTILE in Page(shown).text
        assert "$a$" not in shown._repr_html_()
    assert (Page(results).tags.count("tr"), len(Page(results).pictures)) == (21, 20)
    assert "And 41 more" in Page(results).text
    assert results[-1].path in Page(results[-2:]).text
    assert "duplicate" in Page(findings).text
    assert Page(findings[:0]).text == "Findings: none"


def test_findings_show_their_rows_pictures(start_file):
    colours = np.repeat(np.eye(3, dtype=np.uint8) * 255, [1, 1, 2], 0)
    findings = resrun.audit((np.tile(colours[:, None, None], (1, 40, 40, 1)), list("abcc")), start_file)
    assert [(each.row, each.other_row) for each in findings] == [(3, 2)]
    np.testing.assert_allclose([each.mean((0, 1)) for each in Page(findings[:1]).pictures], colours[2:], atol=3)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse the name")
def test_a_name_that_is_not_utf_8(trained):
    shutil.copy(trained[0] / "down/down0.png", path := os.fsdecode(b"\xff.png"))
    results = trained[1].model.classify(path, 1)
    assert "\\xff.png" in Page(results).text
    assert (list((frame := results.to_pandas()).path), frame.probability.dtype) == ([path], float)


def test_without_pandas(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "Top-1" in Page(trained[1]).text
    with pytest.raises(resrun.UsageError, match="pip install pandas"):
        trained[1].to_pandas()
