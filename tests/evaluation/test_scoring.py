import shutil
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest

import resrun
from resrun.models.tasks.single_label import class_scores
from tests.hub_models import require_model


def test_precision_recall_and_f1():
    scores = class_scores(Counter({(0, 0): 3, (0, 1): 1, (1, 1): 2, (1, 3): 2, (2, 0): 1}), "abcde")
    expected = [
        (0, "a", 4, 0.75, 0.75, 0.75),
        (1, "b", 4, 2 / 3, 0.5, 4 / 7),
        (2, "c", 1, 0, 0, 0),
        (3, "d", 0, 0, 0, 0),
    ]
    assert list(map(astuple, scores)) == expected


def test_scores_follow_from_the_predictions(stripes, tmp_path):
    model = resrun.create("resnet18", classes=["x", "down", "y", "z", "blank", "w", "across"], seed=1)
    data = shutil.copytree(stripes, tmp_path / "data")
    results = model.classify(data, topk=7, image_size=32)
    (data / "down" / "bad.png").touch()
    got = resrun.evaluate(data, model, image_size=32)
    truths = [result.path.split("/")[-2] for result in results]
    ranks = np.array([[p.label for p in r.predictions].index(t) for r, t in zip(results, truths, strict=True)])
    assert (got.images, got.top1, got.top5) == (60, np.mean(ranks == 0), np.mean(ranks < 5))
    losses = [-np.log(r.predictions[rank].probability) for r, rank in zip(results, ranks, strict=True)]
    assert got.loss == pytest.approx(np.mean(losses), rel=1e-4)
    pairs = Counter(zip(truths, (result.predictions[0].label for result in results), strict=True))
    assert got.confusion_matrix() == [[pairs[row.label, column.label] for column in got.classes] for row in got.classes]
    assert [error.path for error in got.errors] == [str(data / "down" / "bad.png")]


@pytest.mark.parametrize("name", ["resnet18", "microsoft/resnet-50"])
def test_imagenet_classes_go_by_index_name_or_wordnet_id(name, shared_data, tmp_path):
    photo = next((shared_data / "photos" / "113").iterdir())
    labels = 113, "snail", "n01944390"
    (tmp_path / "list.txt").write_text("".join(f"{shutil.copy(photo, f'{label}.jpg')},{label}\n" for label in labels))
    assert resrun.evaluate("list.txt", require_model(name)).confusions == {(113, 113): 3}
