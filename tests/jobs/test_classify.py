import csv
import io
import json
import os
import shutil
import sys
from dataclasses import replace

import pytest
from PIL import Image

import resrun
from resrun import Prediction, Result
from resrun.cli import main
from resrun.jobs.sinks.formats import Formatter
from resrun.models.formats.model_file import save_network
from resrun.models.results import JudgedResult
from resrun.models.sources import open_network
from tests.commands import call, finish, start
from tests.hub_models import require_model
from tests.models.tiny import tiny_network


@pytest.fixture
def runtime(tiny_file):
    return lambda *arguments: call("--model", tiny_file, *arguments, entry=main.resnet_runtime)


@pytest.fixture
def expected(tiny_file, pictures):
    return resrun.load(tiny_file).classify(pictures, topk=2)


def glow_lines(results):
    return [f"({n}) {result.path}: {result.predictions[0].index}" for n, result in enumerate(results)]


@pytest.mark.parametrize("arithmetic", ["float32", "bfloat16", "int8"])
def test_a_photo_gives_the_same_bits_alone_and_among_many(shared_data, arithmetic):
    require_model("resnet18")
    photos, model = sorted((shared_data / "imagenet" / "images").iterdir())[:8], ["--model", "resnet18"]
    if arithmetic == "int8":
        resrun.load("resnet18").quantize(photos[:2]).save("small.safetensors")
    model += ["--model=small.safetensors"] if arithmetic == "int8" else ["--precision", arithmetic]
    one, few, many = (call("classify", *photos[:count], *model, "--topk=5", "--format=jsonl") for count in (1, 3, 8))
    assert ["read once" in each.err for each in (one, few, many)] == [True, True, False]
    assert many.out.startswith(few.out)
    assert few.out.startswith(one.out)


@pytest.mark.parametrize("is_local", [True, False])
def test_one_photo_imports_nothing_slow_that_it_does_not_need(pictures, is_local):
    model = require_model("resnet18")
    if is_local:
        resrun.load(model).save(model := "local.safetensors")
    with start("classify", pictures / "a.png", "--model", model, env={"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        imported = {line.split()[-1] for line in finish(process).err.splitlines()}
    assert "numpy" in imported
    for_the_hub = {"tqdm", "huggingface_hub"} if is_local else set()
    assert not imported & {"numba", "onnx", "openpyxl", "resrun.engine.training", *for_the_hub}


def test_the_command_that_crashed_glow(shared_data, tmp_path, monkeypatch):
    require_model("resnet50")
    monkeypatch.chdir(tmp_path)
    os.makedirs("imagenet/n01944390")
    for number, photo in enumerate(sorted((shared_data / "photos" / "113").iterdir())):
        with Image.open(photo) as picture:
            picture.resize((300, 300)).save(f"imagenet/n01944390/{number}.png")
    ending = call("imagenet/n01944390/", "-backend=CPU", "-max-images=1", entry=main.resnet_runtime)
    assert (ending.status, ending.out) == (0, "(0) imagenet/n01944390/0.png: 113\n")


def test_table_is_plain_when_piped(runtime, pictures, expected):
    rows = [line.split("\t") for line in runtime(pictures, "--topk", 2).out.splitlines()]
    assert rows == [[r.path, *(x for p in r.predictions for x in (p.label, f"{p.probability:.4f}"))] for r in expected]


def test_jsonl(runtime, pictures, expected):
    (pictures / "z.png").write_text("not a picture")
    ending = runtime(pictures, "--topk=2", "--format", "jsonl")
    *good, bad = map(json.loads, ending.out.splitlines())
    assert good == [result.to_dict() for result in expected]
    assert list(good[0]["predictions"][0]) == ["index", "label", "probability"]
    assert list(bad) == ["path", "error"]
    assert ending.status == 1
    assert f"error: {bad['path']}: {bad['error']}" in ending.err


def test_csv_by_the_outputs_suffix_even_with_glows_flags(runtime, pictures, expected, tmp_path):
    ending = runtime(pictures, pictures / "gone.png", "--topk=2", "-backend=CPU", "--output", tmp_path / "out.CSV")
    header, *rows, bad = csv.reader(io.StringIO((tmp_path / "out.CSV").read_text(encoding="utf-8")))
    assert (ending.status, ending.out) == (1, "")
    assert header == ["path", "rank", "index", "label", "probability", "error"]
    wanted = [(r.path, rank, p) for r in expected for rank, p in enumerate(r.predictions, 1)]
    assert [row[:4] for row in rows] == [[path, str(rank), str(p.index), p.label] for path, rank, p in wanted]
    assert [float(row[4]) for row in rows] == pytest.approx([p.probability for *_, p in wanted], rel=1e-5)
    assert bad[:5] == [str(pictures / "gone.png"), "", "", "", ""]
    assert bad[5]


@pytest.mark.parametrize(
    "flags",
    [
        ["-backend=CPU"],
        ["-backend", "Interpreter"],
        ["--backend=cpu", "-num-devices", "1"],
        ["-num-devices=8"],
        ["-log-partition=false"],
        ["-log-partition", "true"],
        ["-cpu-memory=0"],
        ["--format", "glow"],
    ],
)
def test_glows_flags_before_or_after_the_path(runtime, pictures, expected, flags):
    assert runtime(*flags, pictures).out.splitlines() == glow_lines(expected)
    assert runtime(pictures, *flags, "-max-images", "2").out.splitlines() == glow_lines(expected[:2])


def test_glow_format_prints_integer_labels(pictures, expected, tmp_path):
    save_network(replace(tiny_network(), classes=("5", "10", "70"), integer_labels=True), tmp_path / "m.safetensors")
    out = call("classify", pictures / "a.png", "--model", tmp_path / "m.safetensors", "--format=glow").out
    assert out.split()[-1] == ("5", "10", "70")[expected[0].predictions[0].index]


@pytest.mark.parametrize(("flags", "has_layers"), [([], False), (["-auto-instrument"], True)])
def test_trace(runtime, pictures, tmp_path, flags, has_layers):
    assert runtime(pictures, f"-trace-path={tmp_path / 't.json'}", *flags).status == 0
    events = [event for event in json.loads((tmp_path / "t.json").read_text()) if event["ph"] == "X"]
    assert sum(event["name"] == "decode" for event in events) == 5
    assert sum(event["args"]["images"] for event in events if event["name"] == "infer") == 5
    assert any(event["name"] == "layer1.0.conv2" for event in events) == has_layers


def test_fit_and_size_reach_the_picture(runtime, tiny_file, pictures):
    answers = set()
    for fit, size in ("crop", 32), ("squash", 32), ("pad", 32), ("pad", 50):
        out = runtime(pictures / "a.png", "--fit", fit, "--image-size", size, "--format=jsonl").out
        (result,) = resrun.load(tiny_file).classify(pictures / "a.png", 1, fit=fit, image_size=size)
        assert json.loads(out) == result.to_dict()
        answers.add(out)
    assert len(answers) == 4


def test_a_list_keeps_its_order(runtime, pictures, expected):
    (pictures / "list.txt").write_text("sub/e.bmp,4\na.png,0\n")
    assert runtime("--list", pictures / "list.txt", "--format=glow").out.splitlines() == glow_lines(expected[::-4])


def test_skipped_files_are_counted_unless_quiet(runtime, pictures):
    (pictures / "notes.txt").touch()
    (pictures / "raw.CR2").touch()
    assert "5 images to classify; skipped 1 camera RAW" in runtime(pictures).err
    assert runtime(pictures, "--quiet").err == ""


def test_an_output_is_replaced_only_when_asked_and_only_by_results(runtime, pictures, tmp_path):
    output = tmp_path / "out.txt"
    output.write_text("mine")
    assert runtime(pictures, "--output", output).status == 2
    assert runtime(pictures, "--output", output, "--overwrite", "--model", tmp_path / "no.safetensors").status == 1
    assert output.read_text() == "mine"
    assert runtime(pictures, "--output", output, "--overwrite").status == 0
    assert output.read_text(encoding="utf-8") == runtime(pictures).out


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse these names")
def test_awkward_names_stay_text(runtime, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=SUM(1).png", 'a,"b"<i>.png', "line\nbreak\x1b[31m.png", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        shutil.copy(pictures / "a.png", name)
    assert [json.loads(line)["path"] for line in runtime(*names, "--format=jsonl").out.splitlines()] == names
    rows = list(csv.reader(io.StringIO(runtime(*names, "--format=csv").out)))[1:]
    assert [row[0] for row in rows] == ["./=SUM(1).png", names[1], "line\nbreak\\x1b[31m.png", "caf\\xe9.png"]
    shown = [line.split("\t")[0] for line in runtime(*names).out.splitlines()]
    assert shown == [*names[:2], "line\\nbreak\\x1b[31m.png", "caf\\xe9.png"]


def test_a_class_name_is_no_formula(pictures, tmp_path):
    save_network(replace(tiny_network(), classes=("=1+1", "@x", "-1")), tmp_path / "m.safetensors")
    out = call("classify", pictures / "a.png", "--model", tmp_path / "m.safetensors", "--format=csv", "--topk=3").out
    assert {row["label"] for row in csv.DictReader(io.StringIO(out))} == {"'=1+1", "'@x", "-1"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give the images"),
        (["pictures", "-backend=OpenCL"], 2, "CPU (the fast kernels) or Interpreter"),
        (["pictures", "-max-images=many"], 2, "max-images"),
        (["pictures", "-no-such-flag"], 2, "no-such-flag"),
        (["pictures", "-auto-instrument=maybe"], 2, "true or false"),
        (["pictures", "--memory=plenty"], 2, "2GB"),
        (["pictures", "--memory=9GB", "-cpu-memory=5"], 2, "give one"),
        (["pictures", "--image-size=99999"], 2, "4096"),
        (["pictures", "--output=pictures"], 2, "is a folder"),
        (["pictures", "--output=no/out.csv"], 1, "no folder"),
        (["pictures", "--model=resnet51"], 1, "resnet50"),
        (["pictures", "--output=model.safetensors", "--overwrite"], 2, "this output is text"),
        (["--list=list.txt", "--output=./list.txt", "--overwrite"], 2, "one of this run's inputs"),
        (["list.txt"], 2, "--list list.txt"),
        (["pictures", "--memory=2"], 2, "needs a unit"),
        (["picturs"], 1, "no such file or folder: picturs"),
        (["empty"], 1, "no images found in or below"),
    ],
)
def test_mistakes_are_explained(runtime, pictures, monkeypatch, arguments, status, message):
    monkeypatch.chdir(pictures.parent)
    os.mkdir("empty")
    (pictures.parent / "list.txt").write_text("pictures/a.png")
    ending = runtime(*arguments)
    assert (ending.status, ending.out) == (status, "")
    assert message in ending.err


def test_on_a_terminal_a_long_path_stays_whole_and_the_columns_line_up():
    formatter, predictions = Formatter("table", path_width=20), (Prediction(1, "cat", 0.5), Prediction(0, "dog", 0.25))
    short, long = (list(formatter.lines(0, Result(path, predictions))) for path in ("a.png", "b" * 30))
    assert short[0].split() == ["a.png", "cat", "50.0%"]
    assert long[0] == "b" * 30
    assert {len(line) for line in short + long[1:]} == {53}


def test_each_format_marks_the_unsure(runtime, pictures, expected):
    least = sorted(result.predictions[0].probability for result in expected)[2]  # which itself is sure
    unsure = [result.predictions[0].probability < least for result in expected]
    assert sum(unsure) == 2

    def lines(format, *flags):
        return runtime(pictures, pictures / "gone.png", "--topk=2", "--format", format, *flags).out.splitlines()

    def marked(format, mark):
        assert lines(format, "--min-probability", least) == [mark(*pair) for pair in enumerate(lines(format))]

    marked("table", lambda n, line: line + "\tlow-probability\tunsure" * unsure[n])
    marked("glow", lambda n, line: line[:-1] + "unsure" if unsure[n] else line)
    fields = [{"unsure": True, "reason": "low-probability"} if flag else {"unsure": False} for flag in unsure] + [{}]
    marked("jsonl", lambda n, line: json.dumps(json.loads(line) | fields[n]))
    column = [
        "unsure,reason",
        *("true,low-probability" if flag else "false," for flag in unsure for _ in range(2)),
        ",",
    ]
    marked("csv", lambda n, line: f"{line},{column[n]}")
    guesses = JudgedResult("a.png", (Prediction(1, "cat", 0.5), Prediction(0, "dog", 0.25)), reason="unknown")
    assert [line.split("  ")[-1] for line in Formatter("table", 20).lines(0, guesses)] == ["unsure: unknown", " 25.0%"]


def test_a_stored_min_probability_is_the_default_of_the_command_and_of_python(runtime, tiny_file, pictures, tmp_path):
    save_network(replace(open_network(tiny_file), min_probability=0.999), stored := tmp_path / "strict.safetensors")
    for flags, options, reason in ([], {}, "low-probability"), (["--min-probability=0"], {"min_probability": 0}, None):
        lines = runtime(pictures, "--model", stored, "--format=jsonl", *flags).out.splitlines()
        assert {json.loads(line).get("reason") for line in lines} == {reason}
        results = resrun.load(stored).classify(pictures, **options)
        assert {(each.unsure, each.reason) for each in results} == {(bool(reason), reason)}
    with pytest.raises(resrun.UsageError, match="min_probability"):
        resrun.load(stored).classify(pictures, min_probability=80)
