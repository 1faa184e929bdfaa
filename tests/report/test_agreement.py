"""Every count and filter of a page, in headless Chromium, against the CSV of the same run."""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import resrun
from resrun.models.formats.model_file import save_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from resrun.report import tally
from tests.commands import call
from tests.report.pages import varied_network, write_blotches, write_list
from tests.training.stripes import write_images, write_start_model

CLASSES = "rose", "tulip", "lily", "iris"
IMAGES = 48

# Sets each combination of filters, as a user's choice does, and reads the count and the pictures.
FILTERING = """
const form = document.querySelector("form"), part = (selector) => document.querySelectorAll(`#pictures ${selector}`);
return arguments[0].map((values) => {
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  form.elements.least.dispatchEvent(new Event("input", {bubbles: true}));
  return [part("#matching")[0].textContent, [...part(".card .path")].map((path) => path.textContent)];
});
"""


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_balanced_model(path, multi_label, shift=0.0):
    """Each class's logit varies around zero, so that every class is an answer. `shift` makes another model."""
    network, photos = varied_network(CLASSES), write_blotches(Path("photos"), IMAGES)
    save_network(network, Path(path))
    model = resrun.load(path)
    logits = model(model.preprocess(photos))
    scale = 1.5 / logits.std(0)
    bias = -logits.mean(0) * scale + shift * np.float32([1, -1, 1, -1])
    head = {"fc.weight": network.weights["fc.weight"] * scale[:, None], "fc.bias": bias}
    network = replace(network, weights={**network.weights, **head})
    task = {"task": MULTI_LABEL, "thresholds": (0.7, 0.55, 0.8, 0.4)} if multi_label else {}
    save_network(replace(network, **task), Path(path))
    return photos


def classified(*arguments):
    """Each image's row, from the CSV that `classify` writes beside its page."""
    assert call("classify", *arguments, "--output=out.csv", "--report=r.html").status == 0
    by_path = defaultdict(list)
    for row in read("out.csv"):
        by_path[row["path"]].append(row)
    return [
        SimpleNamespace(
            path=path,
            labels=set(),
            answers={row["label"] for row in rows},
            confidence=float(rows[0]["probability"]),
            outcome=rows[0]["reason"] or "plain",
        )
        for path, rows in by_path.items()
    ]


def evaluated(multi_label, *flags):
    """Each image's row of --predictions, and the JSON. Labels are the model's answers, with a third of them changed."""
    photos = write_balanced_model("m.safetensors", multi_label)
    model, labels = resrun.load("m.safetensors"), []
    for number, result in enumerate(model.classify(photos, None)):
        own, other = {each.label for each in result.predictions}, {CLASSES[number % 4]}
        labels.append("|".join(sorted(own if number % 3 else (own ^ other if multi_label else set()) or other)))
    job = write_list(Path("list.txt"), photos, labels), "--model=m.safetensors", "--format=json"
    ending = call("evaluate", *job, "--predictions=out.csv", "--report=r.html", *flags)
    assert ending.status == 0
    rows = [
        SimpleNamespace(
            **row,
            labels=set(row["label"].split("|")),
            answers=set(row["predicted"].split("|")) - {""},
            confidence=result.predictions[0].probability,
            outcome="plain" if row["label"] == row["predicted"] else "mistake",
        )
        for row, result in zip(read("out.csv"), model.classify(photos, 2), strict=True)
    ]
    return rows, json.loads(ending.out)


def is_outcome(row, wanted):
    return wanted in ("", row.outcome) or (wanted == "flagged" and row.outcome != "plain")


def check_filters_and_histogram(tab, rows, classes, held=None):
    """`held` are the paths whose pictures the page has, if it lacks some."""
    script = "return [...document.querySelector(`[name=${arguments[0]}]`).options].map(option => option.value)"
    labels, answers, outcomes = (tab.run(script, name) for name in ("label", "predicted", "outcome"))
    assert {classes[int(index)] for index in labels[1:]} == set().union(*(row.labels for row in rows))
    assert {classes[int(index)] for index in answers[1:]} == set().union(*(row.answers for row in rows))
    assert {row.outcome for row in rows} - {"mistake"} <= set(outcomes)
    cases = [
        {"label": label, "predicted": answer, "outcome": outcome, "least": least, "most": most}
        for label, answer, outcome, (least, most) in product(labels, answers, outcomes, [(0, 20), (11, 16)])
    ]
    for case, (count, paths) in zip(cases, tab.run(FILTERING, cases), strict=True):
        expected = [
            row.path
            for row in rows
            if (not case["label"] or classes[int(case["label"])] in row.labels)
            and (not case["predicted"] or classes[int(case["predicted"])] in row.answers)
            and is_outcome(row, case["outcome"])
            and case["least"] <= min(19, int(20 * row.confidence)) < case["most"]
        ]
        assert paths == [path for path in expected if held is None or path in held], case
        is_of_page = count.endswith("of those in this page.")
        assert int(count.split()[0]) == len(paths if is_of_page else expected), case
        assert not is_of_page or (held and (case["least"] or (case["label"] and case["predicted"])))
    bands = Counter(min(19, int(20 * row.confidence)) for row in rows)
    flagged = Counter(min(19, int(20 * row.confidence)) for row in rows if row.outcome != "plain")
    titles = [each.split() for each in tab.run("return [...histogram.children].map(bar => bar.title)")]
    assert [(int(words[3]), int(words[-1])) for words in titles] == [(bands[k], flagged[k]) for k in range(20)]
    assert tab.texts("#images, #flagged") == [str(len(rows)), str(flagged.total())]


def check_classified(tab, rows, classes):
    tab.open("r.html")
    expected = {}
    for name in set().union(*(row.answers for row in rows)):
        own = [row for row in rows if name in row.answers]
        expected[name] = [str(len(own)), f"{len(own) / len(rows):.1%}", str(sum(r.outcome != "plain" for r in own))]
    assert {name: cells[:3] for name, *cells in tab.rows("#classes")} == expected
    reasons = Counter(row.outcome for row in rows if row.outcome != "plain")
    assert {reason: int(tab.find(f"#{reason}").text) for reason in reasons} == reasons
    words = {"unknown": "unknown", "low-probability": "below 75%", "below-thresholds": "no tag reaches its threshold"}
    assert tab.texts(".card .verdict") == [f"unsure: {words[row.outcome]}" for row in rows if row.outcome in words]
    check_filters_and_histogram(tab, rows, classes)
    return set(reasons)


def test_classifying_with_one_label_keeps_the_unknown_apart_from_the_improbable(tab, tmp_path):
    start = write_start_model(tmp_path / "start.safetensors")
    assert call("train", write_images(Path("data"), 15, 0), "--model", start, "--epochs=0").status == 0
    write_images(Path("photos"), 10, 1), write_blotches(Path("photos"), 10)
    rows = classified("photos", "--model=model.safetensors", "--reject-unknown", "--min-probability=0.75")
    assert check_classified(tab, rows, ["across", "blank", "down"]) == {"unknown", "low-probability"}
    assert tab.texts(".facts dd")[0] == "model.safetensors (tiny)"


def test_classifying_with_several_labels_counts_every_tag(tab):
    write_balanced_model("m.safetensors", multi_label=True)
    rows = classified("photos", "--model=m.safetensors", "--min-probability=0.75")
    assert sum(len(row.answers) > 1 for row in rows) > 10
    assert check_classified(tab, rows, CLASSES) == {"below-thresholds", "low-probability"}


@pytest.mark.parametrize("pictures", [IMAGES, 14])
@pytest.mark.parametrize("multi_label", [False, True])
def test_evaluating(tab, multi_label, pictures):
    with mock.patch.object(tally, "MOST_PICTURES", pictures):
        rows, scores = evaluated(multi_label)
    tab.open("r.html")
    held, expected = tab.paths("#pictures"), {}
    assert len(held) == pictures
    for name in CLASSES:
        labelled, predicted = (sum(name in getattr(row, side) for row in rows) for side in ("labels", "answers"))
        right = sum(name in row.labels & row.answers for row in rows)
        expected[name] = [labelled, labelled - right, right / predicted, right / labelled]
    for name, *cells in tab.rows("#classes"):
        shown = [float(cell[:-1]) / 100 if "%" in cell else int(cell) for cell in cells[:4]]
        assert shown == pytest.approx(expected.pop(name), abs=0.00051)
    assert not expected
    for name in {"top1", "top5", "map"} & set(scores):
        assert tab.find(f"#{name}").text == f"{scores[name]:.1%}"
    assert set(tab.paths("#notable")) == {row.path for row in rows if row.outcome == "mistake" and row.path in held}
    if not multi_label:
        assert tab.matrix() == {cell: str(n) for cell, n in Counter((r.label, r.predicted) for r in rows).items()}
    check_filters_and_histogram(tab, rows, CLASSES, held if pictures < IMAGES else None)


def test_a_mistake_among_several_labels_marks_each_wrong_and_missed_tag_with_its_threshold(tab):
    rows, _ = evaluated(multi_label=True)
    tab.open("r.html")
    script = """return [...document.querySelectorAll("#pictures .card")].map(card =>
        [...card.querySelectorAll("li")].filter(li => li.checkVisibility()).map(li => li.innerText.split("\\n")))"""
    thresholds = dict(zip(CLASSES, ("70.0%", "55.0%", "80.0%", "40.0%"), strict=True))
    for row, lines in zip(rows, tab.run(script), strict=True):
        expected = {name: [] for name in row.labels & row.answers}
        expected |= {name: [f"wrong; threshold {thresholds[name]}"] for name in row.answers - row.labels}
        expected |= {name: [f"missed; threshold {thresholds[name]}"] for name in row.labels - row.answers}
        assert {name: marks for name, _, *marks in lines} == expected
    assert {name: cells[-1] for name, *cells in tab.rows("#classes")} == thresholds


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_changes_from_another_model(tab, multi_label):
    write_balanced_model("old.safetensors", multi_label, shift=1.2)
    rows, scores = evaluated(multi_label, "--against=old.safetensors")
    tab.open("r.html")
    expected = {(change, "all"): {row.path for row in rows if row.change == change} for change in ("fixed", "broken")}
    assert all(expected.values())
    for index, name in enumerate(CLASSES):
        own = [row for row in rows if (name in row.before.split("|")) != (name in row.answers)]
        own = [row for row in own if multi_label or name in row.labels]
        expected["fixed", index] = {row.path for row in own if (name in row.labels) == (name in row.answers)}
        expected["broken", index] = {row.path for row in own} - expected["fixed", index]
    changes = scores["changes"]
    printed = [["All images", len(rows), changes["fixed"], changes["broken"]]]
    printed += [
        [c["label"], c["images"], c["fixed"], c["broken"]] for c in changes["classes"] if c["fixed"] + c["broken"]
    ]
    assert sorted(tab.rows("#changes")) == sorted([*map(str, row)] for row in printed)
    assert f"from {changes['before']:.1%} to {changes['after']:.1%}" in tab.find("#changes p").text
    by_path = {row.path: row for row in rows}
    for (change, index), paths in filter(lambda each: each[1], expected.items()):
        tab.click(button := f"#changes [value='{change},{index}']")
        shown = tab.paths("#changed")
        assert (set(shown), tab.find(button).text) == (paths, str(len(paths)))
        assert tab.texts("#changed .before bdi") == [by_path[path].before or "no tag" for path in shown]
        assert sorted(tab.texts("#changed :is(.tag, .wrong) bdi")) == sorted(
            name for path in shown for name in by_path[path].answers
        )


def test_changed_answers_get_pictures_before_the_others(tab):
    write_balanced_model("old.safetensors", False, shift=0.5)
    with mock.patch.multiple(tally, MOST_PICTURES=20, MOST_NOTABLE=2):
        rows, _ = evaluated(False, "--against=old.safetensors")
    tab.open("r.html")
    assert set() < {row.path for row in rows if row.change} < set(tab.paths("#pictures"))
