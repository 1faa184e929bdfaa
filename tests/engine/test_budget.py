"""Memory caps, with the peak measured from outside the process."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import resrun
from tests.commands import finish, measure, start
from tests.graphs import assert_close, seeded
from tests.training.stripes import write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are measured on Linux")


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "resnet50.safetensors"
    model = resrun.create("resnet50", classes=3)
    resrun.Trainer(model, lr=0).step(seeded({"x": (4, 3, 64, 64)})["x"], [0, 1, 2, 0])  # compiles, too
    model.save(path)
    return path


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_images(tmp_path / "data", 4, 0)


def smallest(*job, env=None):
    ending = finish(start(*job, "--memory=20MB", env=env))
    assert (ending.status, ending.out) == (1, "")
    return int(re.search(r"needs at least (\d+)MB", ending.err)[1])


def run_within(megabytes, *job):
    ending = measure(*job, f"--memory={megabytes}MB")
    assert ending.status == 0, ending.err
    assert ending.peak <= megabytes * 1e6
    return ending


def test_classifying_in_the_smallest_budget_streams_weights_and_gives_the_same_answers(resnet50, data):
    job = "classify", data, "--model", resnet50, "--format=jsonl", "--threads=2"
    free, tight = measure(*job), run_within(smallest(*job), *job)
    assert "read again" in tight.err
    assert tight.peak < free.peak - 100e6
    best = [[json.loads(line)["predictions"][0] for line in ending.out.splitlines()] for ending in (free, tight)]
    assert [p["probability"] for p in best[1]] == pytest.approx([p["probability"] for p in best[0]], rel=1e-3)


def test_large_photos_take_turns_and_one_too_large_is_named(resnet50, data):
    for number in range(4):
        Image.new("RGB", (3000, 2500), (number, 9, 9)).save(data / f"large{number}.png")
    Image.new("RGB", (7000, 5000)).save(data / "larger than the room beside the weights.png")
    Image.new("1", (9000, 9000)).save(data / "huge.png")
    ending = measure("classify", data, "--model", resnet50, "--memory=360MB", "--threads=4")
    assert (ending.status, len(ending.out.splitlines())) == (1, 17)
    assert re.search(r"huge\.png: .*budget", ending.err)
    assert ending.peak <= 360e6


def test_training_in_the_smallest_budget_recomputes_and_gives_the_same_file(resnet50, data):
    job = "train", data, "--model", resnet50, "--epochs=1", "--keep-head", "--no-freeze-bn", "--lr=1e-4", "--threads=2"
    job += ("--precision=float32",)  # bfloat16 leaves fewer activations to save
    for folder, label in zip(sorted(data.iterdir()), "012", strict=True):
        folder.rename(data / label)
    free, tight = measure(*job), run_within(smallest(*job), *job)
    assert "recomputing adds" in tight.err
    assert tight.peak < 0.55 * free.peak
    assert (data.parent / "model.safetensors").read_bytes() == (data.parent / "model-2.safetensors").read_bytes()
    assert float(re.search(r"predicted peak (\d+) MB", tight.err)[1]) * 1e6 == pytest.approx(tight.peak, rel=0.1)


def test_in_python_the_budget_bounds_what_the_model_adds(resnet50):
    script = f"""
import numpy as np, resrun.api.trainer
def status(name):
    return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
ballast, x = np.ones(10**8, np.float32), np.ones((8, 3, 224, 224), np.float32)
before = status("VmRSS")
model = resrun.load({str(resnet50)!r}, memory="560MB")
trainer = resrun.Trainer(model, lr=0)
for count in 8, 7:
    model(x)
    trainer.step(x[:count], [0] * count)
print(status("VmHWM") - before)
"""
    assert 400e6 < int(subprocess.check_output([sys.executable, "-c", script])) <= 560e6


def test_a_model_changes_plans_as_its_inputs_change(resnet50):
    free, tight = resrun.load(resnet50), resrun.load(resnet50, memory="200MB")
    backend, packed = tight._session.backend, []
    for shape in (2, 3, 64, 64), (1, 3, 900, 900), (3, 3, 64, 64):
        x = seeded({"x": shape})["x"]
        assert_close(tight(x), free(x), 1e-4)
        packed.append(sum(array.nbytes for array in backend._kept.values()))
        arenas = sum(workspace.plan.arena_bytes for workspace in backend._process.get().ledger._idle)
        assert 0 < arenas <= tight._session.budget.room - packed[-1]
    assert packed[1] < min(packed[0], packed[2])  # the large image took the room of some weights, and gave it back


def test_plan_downloads_and_compiles_nothing(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "RESRUN_CACHE": str(tmp_path)}
    job = "plan", "--train", "--batch-size=32", "--freeze=none", "--no-freeze-bn", "--memory=1300MB"
    plan = json.loads(finish(start(*job, "--format=json", env=env)).out)
    assert plan["peak"] <= plan["limit"] == 1_300_000_000
    assert sum(partition["weights"] for partition in plan["partitions"]) == 4 * 25_557_032
    assert [p["outputs"] for p in plan["partitions"][:-1]] == [p["inputs"] for p in plan["partitions"][1:]]
    assert "recomputing adds" in finish(start(*job, env=env)).out
    assert not list(tmp_path.iterdir())


def test_a_plan_with_plain_sgd_freezes_no_stage():
    def activations(*flags):
        plan = json.loads(finish(start("plan", "--train", "--memory=4GB", "--format=json", *flags)).out)
        return [partition["activations"] for partition in plan["partitions"]]

    assert activations("--lr=0.01") == activations("--freeze=none") != activations()


def test_frozen_batch_norm_splits_the_batch_instead_of_recomputing():
    out = finish(start("plan", "--train", "--batch-size=64", "--freeze-bn", "--memory=1GB")).out
    assert re.search(r"batch 64, \d+ at a time.*nothing recomputed", out)


def test_a_budget_too_small_for_the_compiler_is_refused_by_that_name(resnet50, data, tmp_path):
    ending = finish(
        start("classify", data, "--model", resnet50, "--memory=250MB", env={"RESRUN_CACHE": str(tmp_path / "c")})
    )
    assert ending.status == 1
    assert "compiling the kernels needs at least" in ending.err


@pytest.mark.parametrize(
    ("network", "job"),
    [("regnetx_002", "classify"), ("mobilenetv2_100", "classify"), ("regnetx_002", "train --epochs=1 --image-size=32")],
)
def test_a_refusal_counts_the_compiler_that_has_yet_to_run(data, tmp_path, job, network):
    resrun.create(network, classes=3).save("small.safetensors")
    job, cold = [*job.split(), data, "--model=small.safetensors"], {"RESRUN_CACHE": str(tmp_path / "kernels")}
    least = smallest(*job, env=cold)
    with start(*job, f"--memory={least}MB", env=cold) as process:
        outcome = next(line for line in process.stderr if "Compiling" in line or "error" in line)
        process.send_signal(signal.SIGINT)
    assert "Compiling" in outcome


@pytest.mark.parametrize("job", ["embed --output=e.npy", "evaluate", "audit", "train --epochs=0"])
def test_each_job_runs_within_the_smallest_budget_that_its_refusal_names(resnet50, data, job):
    for folder, label in zip(sorted(data.iterdir()), "012", strict=True):
        folder.rename(data / label)
    job = *job.split(), data, "--model", resnet50, "--image-size=64"
    run_within(smallest(*job), *job)


def test_a_refusal_counts_the_largest_image_before_any_is_decoded(resnet50, data):
    Image.new("RGB", (7000, 5000)).save(next(data.iterdir()) / "large.png")
    job = "train", data, "--model", resnet50, "--epochs=1", "--image-size=64"
    least = smallest(*job)
    run_within(least, *job)
    just_under = finish(start(*job, "--output=other.safetensors", f"--memory={least - 8}MB"))
    assert re.search(r"large\.png is large.*needs at least", just_under.err)


def test_a_refusal_allows_for_the_larger_batch_that_an_unreadable_image_leaves(resnet50, data):
    (next(data.iterdir()) / "broken.png").write_bytes(b"\x89PNG")  # 13 images make two batches of 7, and 12 make one
    job = "train", data, "--model", resnet50, "--epochs=1", "--batch-size=12", "--no-freeze-bn", "--image-size=96"
    assert "batch 12" in run_within(smallest(*job), *job).err


@pytest.mark.slow
def test_a_deep_network_trains_within_the_smallest_budget(data):
    """Planning takes memory for each layer, and this network has 391 light ones. The whole sweep runs five more."""
    script = Path(resrun.__file__).parents[1] / "scripts" / "tools" / "memory_sweep.py"
    command = [sys.executable, script, data, "regnety_032", "--image-size=96", "--threads=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [row.split(" | ") for row in done.stdout.splitlines()[2:]]
    assert [row[2] for row in rows if "batch statistics" in row[1]] == ["yes", "no"]
    assert all(float(row[5].strip(" |")) <= int(row[3]) for row in rows)


@pytest.mark.parametrize("job", [("--image-size=2000",), ("--train", "--batch-size=64", "--no-freeze-bn")])
def test_the_smallest_budget_that_a_refusal_names_is_accepted(job):
    assert finish(start("plan", *job, f"--memory={smallest('plan', *job)}MB")).status == 0
