import csv
import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import resrun
from resrun.evaluation.changes import mcnemar
from resrun.models.formats.model_file import save_network
from resrun.models.sources import open_network
from tests.commands import call, measure
from tests.jobs.test_several_labels import write_tinted
from tests.training.stripes import CLASSES


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def compared(data, *flags):
    """The comparison as JSON, and the rows of --predictions."""
    against = "--against=old.safetensors", "--predictions=both.csv", "--format=json"
    ending = call("evaluate", data, "--model=new.safetensors", *against, *flags)
    assert ending.status == 0, ending.err
    return json.loads(ending.out)["changes"], rows_of("both.csv")


@pytest.fixture
def models(stripes, start_file):
    """The new model has a wrong class, and the old one has its classes in another order, one of them unknown."""
    network = open_network(resrun.train(stripes, start_file, epochs=0, output="good.safetensors").path)
    save_network(replace(network, classes=("down", "blank", "across")), "new.safetensors")
    save_network(replace(network, classes=("Across", "plain", "down")), "old.safetensors")
    return network


def test_each_images_change_follows_from_the_two_models_own_answers(models, other_stripes):
    changes, rows = compared(other_stripes)
    before, after = (resrun.load(f"{name}.safetensors").classify(other_stripes, 1) for name in ("old", "new"))
    expected = []
    for old, new in zip(before, after, strict=True):
        label, was, now = Path(old.path).parent.name, old.predictions[0].label.lower(), new.predictions[0].label
        change = {(False, True): "fixed", (True, False): "broken"}.get((was == label, now == label), "")
        expected.append({"path": old.path, "label": label, "before": was, "after": now, "change": change})
    assert [(row["before"], row["change"]) for row in rows] == [(row["before"], row["change"]) for row in expected]
    assert changes["answers"] == [row for row in expected if row["change"]]
    counts = Counter((row["label"], row["change"]) for row in expected)
    assert min(changes["fixed"], changes["broken"]) > 5
    for each in changes["classes"]:
        assert (each["fixed"], each["broken"]) == (counts[each["label"], "fixed"], counts[each["label"], "broken"])
    result = resrun.evaluate(other_stripes, "new.safetensors", against=resrun.load("old.safetensors"))
    assert (result.changes.fixed, result.changes.after) == (changes["fixed"], result.top1)
    flags = "evaluate", other_stripes, "--model=new.safetensors", "--against=old.safetensors"
    assert f"Against old.safetensors: {changes['fixed']} fixed and {changes['broken']} broken" in call(*flags).out
    call(*flags, "--output=classes.csv")
    assert sum(int(row["broken"]) for row in rows_of("classes.csv")) == changes["broken"]


def test_images_that_only_the_old_model_was_trained_on_are_left_out(models, start_file, other_stripes):
    resrun.train(other_stripes, start_file, epochs=0, output="old.safetensors", overwrite=True)
    ending = call("evaluate", other_stripes, "--model=new.safetensors", "--against=old.safetensors")
    assert (ending.status, "that old.safetensors was trained on" in ending.err) == (1, True)
    assert len(compared(other_stripes, "--include-trained")[1]) == 30


def test_the_budget_that_a_refusal_names_is_enough_for_both_models_and_the_report(other_stripes):
    for seed, name in enumerate(("old", "new")):
        resrun.create("resnet18", classes=list(CLASSES), seed=seed).save(f"{name}.safetensors")
    command = (
        "evaluate",
        other_stripes,
        "--model=new.safetensors",
        "--against=old.safetensors",
        "--report=r.html",
        "--overwrite",
    )
    assert call(*command).status == 0  # compiles
    least = int(re.search(r"needs at least (\d+)MB", measure(*command, "--memory=150MB").err)[1])
    ending = measure(*command, f"--memory={least}MB")
    assert (ending.status, ending.peak <= least * 10**6) == (0, True), ending.err


def test_a_model_of_other_classes_is_refused(models, start_file, other_stripes):
    with pytest.raises(resrun.ModelError, match="none of this model's classes"):
        resrun.evaluate(other_stripes, "new.safetensors", against=start_file)


def test_several_labels_count_each_classs_decisions(start_file):
    trained = resrun.train(
        write_tinted("train", 60, 0), start_file, epochs=0, multi_label=True, output="new.safetensors"
    )
    save_network(replace(open_network(trained.path), thresholds=(1, 0, 0.5)), "old.safetensors")
    changes, rows = compared(write_tinted("test", 30, 1))
    for each in changes["classes"]:
        has = [[each["label"] in row[column].split("|") for column in ("label", "before", "predicted")] for row in rows]
        assert each["fixed"] == sum(before != true == after for true, before, after in has)
        assert each["broken"] == sum(before == true != after for true, before, after in has)
    assert changes["fixed"] == sum(row["before"] != row["label"] == row["predicted"] for row in rows) > 10


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (5, 0), (3, 9), (7, 7), (1100, 1000)])
def test_mcnemar_is_the_binomial_tail(fixed, broken):
    tail = sum(math.comb(fixed + broken, k) for k in range(min(fixed, broken) + 1))
    assert mcnemar(fixed, broken) == pytest.approx(min(1, 2 * tail / 2 ** (fixed + broken)))
