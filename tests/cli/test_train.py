"""`resnet-training`, `resrun evaluate` and `resrun plan`."""

import csv
import json
import os
import re
import signal
import time
from dataclasses import asdict
from pathlib import Path

import pytest

import resrun
from resrun.cli import main
from resrun.training.checkpoint import read_checkpoint
from tests.commands import call, finish, start

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
CHECKPOINT = Path("model.checkpoint.safetensors")


def test_glows_command_and_flags(stripes, start_file):
    images = sorted(stripes.glob("*/*.png"))
    Path("list.txt").write_text("".join(f"{image},{5 * (n // 20)}\n" for n, image in enumerate(images)))
    flags = "-backend=CPU", "-epochs", 2, "-mini-batch=12", "-learning-rate=0.002", "--momentum=0.8", "-l2-decay=0.01"
    ending = call(
        f"-resnet50={start_file}", "list.txt", *flags, "-verbose", "-dump-partition", entry=main.resnet_training
    )
    same = resrun.train("list.txt", start_file, epochs=2, batch_size=12, lr=0.002, momentum=0.8, weight_decay=0.01)
    assert Path("model.safetensors").read_bytes() == same.path.read_bytes()
    assert ending.out.splitlines() == [
        "Training - epoch #0 from total 2",
        "Training - epoch #1 from total 2",
        "Saved model.safetensors.",
        f"Top-1: {same.accuracy:.1%} on 60 images, by cross-validation of the head before fine-tuning.",
        f"Total accuracy: {100 * same.accuracy:.2f}",
    ]
    assert all(words in ending.err for words in ("predicted peak", "images/s", "loss so far"))
    assert Path("partitions.dot").read_text().startswith("digraph")
    assert call("classify", images[-1], "--model", "model.safetensors", "-backend=CPU").out.endswith(": 10\n")


def test_the_interpreter_trains_too(stripes, start_file):
    job = "train", stripes, "--model", start_file, "--epochs=1", "--class-weights=blank=2, down=0.5"
    assert call(*job, "-backend=Interpreter").out.splitlines()[-1] == call(*job).out.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--time-limit=5"], 2, "90s, 20m or 2h"),
        (["--class-weights=heavy"], 2, "cat=2"),
        (["--lr=-1"], 2, "lr must be"),
        (["--memory=50MB"], 1, "needs at least"),
        (["--val=nowhere.txt"], 1, "nowhere.txt"),
    ],
)
def test_mistakes_are_explained(stripes, start_file, arguments, status, message):
    ending = call("train", stripes, "--model", start_file, *arguments)
    assert (ending.status, ending.out, os.listdir()) == (status, "", [])
    assert message in ending.err


@posix
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_signals_lose_nothing(stripes, start_file, name, status):
    job = "train", stripes, "--model", start_file, "--epochs=25", "--no-freeze-bn"
    assert call(*job, "--output=unbroken.safetensors").status == 0
    process = start(*job)
    assert any("epoch #3" in line for line in process.stdout)
    time.sleep(0.01)
    process.send_signal(getattr(signal, name))
    assert finish(process).status == status
    assert 3 <= read_checkpoint(CHECKPOINT).progress.epoch < 25
    assert call(*job, "--resume").status == 0
    assert Path("model.safetensors").read_bytes() == Path("unbroken.safetensors").read_bytes()
    assert all(re.fullmatch(r"(model|unbroken)\.(safetensors|history\.csv)", name) for name in os.listdir())


@posix
def test_a_full_disk_leaves_the_last_checkpoint_whole(stripes, start_file):
    import resource

    job = "train", stripes, "--model", start_file, "--epochs=2"
    assert call(*job, "--output=unbroken.safetensors").status == 0
    limit = int(1.5 * start_file.stat().st_size)  # room for the first checkpoint, but not once it has momentum
    ending = finish(start(*job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))))
    assert ending.status == 1
    assert f"cannot write {CHECKPOINT}" in ending.err
    assert call(*job, "--resume").status == 0
    assert Path("model.safetensors").read_bytes() == Path("unbroken.safetensors").read_bytes()


@posix
def test_training_outlives_a_closed_pipe(stripes, start_file):
    with start("train", stripes, "--model", start_file, "--epochs=2") as process:
        process.stdout.close()
        process.stderr.close()
    assert (process.returncode, sorted(os.listdir())) == (0, ["model.history.csv", "model.safetensors"])


def test_evaluate(stripes, other_stripes, start_file):
    expected = resrun.evaluate(other_stripes, resrun.train(stripes, start_file, epochs=0).model)
    job = "evaluate", other_stripes, "--model", "model.safetensors"
    got = json.loads(call(*job, "--format=json").out)
    assert (got["images"], got["top1"], got["top5"]) == (30, expected.top1, 1)
    assert (got["classes"], got["confusion_matrix"]) == (
        list(map(asdict, expected.classes)),
        expected.confusion_matrix(),
    )
    table = call(*job).out.splitlines()
    assert f"top-1 {expected.top1:.1%}" in table[-1]
    f1 = [float(line.split()[-1]) for line in table[1:4]]
    assert f1 == sorted(f1)
    assert table[-4].split() == ["2", "down", *map(str, expected.confusion_matrix()[2])]
    assert call(*job, "--output=scores.csv").status == 0
    rows = csv.DictReader(Path("scores.csv").read_text().splitlines())
    assert [float(row["f1"]) for row in rows] == pytest.approx([score.f1 for score in expected.classes], rel=1e-5)


def test_evaluate_names_an_unknown_label(stripes, start_file):
    Path("list.txt").write_text(f"{stripes}/down/down0.png,a\n{stripes}/down/down1.png,zebra\n")
    ending = call("evaluate", "list.txt", "--model", start_file)
    assert ending.status == 1
    assert re.search("line 2.*zebra", ending.err)
