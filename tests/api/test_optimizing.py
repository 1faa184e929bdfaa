"""`optimize` on Python objects, with its progress and its table."""

import resrun
from resrun.optimization import candidates
from tests.api.test_display import Page
from tests.api.test_objects import assert_same_model, hub_dataset, pairs_in
from tests.optimization.test_optimize import home, tiny_students  # noqa: F401


def test_objects_give_the_candidates_that_files_do(home, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(candidates, "STUDENTS", candidates.STUDENTS[2:3])
    monkeypatch.setattr(candidates, "USUAL_STUDENT", 0)
    original = home / "original.safetensors"
    expected = resrun.optimize(home / "data", original, unlabelled=home / "photos", max_loss=30)
    assert not capsys.readouterr().err
    unlabelled = [image for image, _ in pairs_in(home / "photos")]
    result = resrun.optimize(hub_dataset(home / "data"), original, unlabelled=unlabelled, max_loss=30, progress=True)
    assert "small: epoch 1/" in capsys.readouterr().err
    assert_same_model(result.model, expected.model)
    frame = result.to_pandas()
    assert list(zip(frame.loss_low, frame.loss_high, frame.verdict, strict=True)) == [
        (*each.loss_interval, each.verdict) for each in expected.candidates
    ]
    assert "Chosen: small" in Page(result).text
    assert Page(result.candidates).tags.count("tr") == 1 + len(frame)
