import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import resrun
from resrun.data.lists.labels import describe_classes


@pytest.fixture
def train(start_file, caplog):
    caplog.set_level(logging.INFO, "resrun")
    return lambda data, **settings: resrun.train(data, start_file, epochs=0, **settings)


def test_a_zip_of_splits_with_copies(train, stripes, other_stripes, caplog):
    shutil.copytree(stripes, "d/x/train")
    shutil.copytree(other_stripes, "d/x/valid")
    for n in range(2):
        shutil.copy(stripes / f"down/down{n}.png", f"d/x/valid/down/renamed{n}.png")
    shutil.make_archive("d", "zip", "d")
    result = train("d.zip")
    assert result.scored_on == "the 30 validation images"
    assert "'across' (20), 'blank' (20), 'down' (20)" in caplog.text
    assert "Not scored: 2 images whose picture" in caplog.text
    assert resrun.evaluate("d.zip", result.model).top1 == result.accuracy
    caplog.clear()
    assert train("d.zip", val_split=0.4).scored_on == "24 held-out images, before the head was refitted with them"
    assert "Not scored" not in caplog.text


def test_copies_stay_on_one_side_of_the_hold_out(train, stripes, caplog):
    Path("list.txt").write_text("".join(f"{path},{path.parent.name}\n" for path in sorted(stripes.glob("*/*"))) * 4)
    assert train("list.txt", val_split=0.5).scored_on == "120 held-out images, before the head was refitted with them"


def test_thousands_of_classes_take_a_few_lines():
    text = describe_classes(list(map(str, range(2000))), np.full(2000, 3))
    assert text.endswith("'49' (3) and 1,950 more, of 3 to 3 images each")


def test_a_picture_with_many_copies_is_never_held_out(train, stripes):
    rows = [f"{path},{path.parent.name}\n" for path in sorted(stripes.glob("*/*"))]
    Path("list.txt").write_text("".join(rows + rows[:1] * 100))
    assert all(int(train("list.txt", val_split=0.35, seed=seed).scored_on.split()[0]) < 30 for seed in range(6))
