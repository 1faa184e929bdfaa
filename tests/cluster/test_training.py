"""`resnet-training` under mpiexec, against one process."""

import csv
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.numpy import load_file

from resrun.training.checkpoint import read_checkpoint
from tests.cluster import mpiexec
from tests.commands import call, command, finish
from tests.graphs import assert_close
from tests.training.test_checkpoint import VERSION_1

CHECKPOINT = Path("model.checkpoint.safetensors")
ROUNDING = 1e-5


@pytest.fixture
def job(stripes, start_file):
    return "train", stripes, "--model", start_file, "--precision=float32"  # bfloat16 amplifies the ranks' rounding


def history(name):
    rows = list(csv.DictReader(Path(f"{name}.history.csv").read_text().splitlines()))[1:]
    return [float(row[column]) for row in rows for column in ("train_loss", "train_top1", "val_loss", "val_top1")]


def assert_same_run(tolerance=ROUNDING):
    shared, alone = load_file("model.safetensors"), load_file("alone.safetensors")
    for name in alone:
        assert_close(shared[name], alone[name], tolerance, name)
    assert history("model") == pytest.approx(history("alone"), rel=max(tolerance, 1e-4))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, "--batch-size=7 --epochs=2 --val-split=0.35 --class-weights=down=3 --weight-decay=0.01 --blend=0.3"),
        (3, "--batch-size=2 --epochs=1 --accumulate=4 --freeze=stem"),  # a rank has no image
        (2, "--batch-size=15 --epochs=1 --accumulate=3 -backend=Interpreter"),
    ],
)
def test_with_frozen_batch_norm_ranks_match_one_process(job, ranks, options):
    job = *job, *options.split(), "--lr=0.003", "--no-refit-held-out"
    alone, shared = call(*job, "--output=alone.safetensors"), mpiexec.run(ranks, *job)
    assert (shared.status, shared.out) == (0, alone.out.replace("alone", "model"))
    assert (shared.err.count("Classes, with"), "round differently" in shared.err) == (1, False)
    assert Path("model.history.csv").read_text().endswith("True\n")  # so the file is of the last epoch
    assert sorted(os.listdir()) == [
        f"{run}.{end}" for run in ("alone", "model") for end in ("history.csv", "safetensors")
    ]
    assert_same_run()


def test_ranks_refit_the_head_with_the_held_out_images(job):
    job = *job, "--epochs=1", "--val-split=0.35", "--no-freeze-bn", "--freeze=layer2"  # so only the head learns
    assert call(*job, "--output=alone.safetensors").status == mpiexec.run(2, *job).status == 0
    assert_same_run()


def test_ranks_with_different_cpus_give_the_probe_of_one_process(stripes, start_file):
    job = "train", stripes, "--model", start_file, "--epochs=0", "--val-split=0.4"
    alone = call(*job, "--precision=float32", "--output=alone.safetensors")
    shared = finish(mpiexec.launch(command(*job), ["env", "RESRUN_BFLOAT16=portable", *command(*job)]))
    assert (shared.status, shared.out) == (0, alone.out.replace("alone", "model"))
    assert_same_run()


def interrupted(job, ranks, victim, number, **settings):
    """Signal a rank, or else mpiexec, once the run has finished an epoch."""
    process = mpiexec.start(ranks, *job, "--resume", **settings)
    assert all("epoch #" in process.stdout.readline() for _ in range(2))
    (process if victim is None else mpiexec.process_of(process, victim)).send_signal(number)
    ending = finish(process)
    with FileLock("model.lock", timeout=30):  # after an abort, mpiexec returns while the ranks are still dying
        assert read_checkpoint(CHECKPOINT).progress.epoch
    return ending


def test_a_dead_or_silent_rank_ends_the_job_and_any_number_of_ranks_resume_it(job):
    job = *job, "--epochs=12", "--lr=0.002"
    ending = interrupted(job, 2, 1, signal.SIGKILL)
    assert "Killed" in ending.out, ending
    ending = interrupted(job, 3, 2, signal.SIGSTOP, env={"RESRUN_MPI_TIMEOUT": "3"})
    assert (ending.status, "rank 2 on" in ending.err, "had 2 ranks" in ending.err) == (1, True, True), ending
    assert call(*job, "--resume").status == call(*job, "--output=alone.safetensors").status == 0
    assert_same_run()


def test_signals_to_one_rank_or_to_all_lose_nothing(job):
    job = *job, "--epochs=12", "--no-freeze-bn", "--lr=0.002"
    assert mpiexec.run(2, *job, "--output=unbroken.safetensors").status == 0
    for victim, number in (1, signal.SIGTERM), (None, signal.SIGINT):
        ending = interrupted(job, 2, victim, number)
        assert (ending.status, ending.err.count("Interrupted, and saved")) == (130, 1)
    assert mpiexec.run(2, *job, "--resume").status == 0
    assert Path("model.safetensors").read_bytes() == Path("unbroken.safetensors").read_bytes()
    assert history("model") == history("unbroken")


def test_version_1_resumes_between_accumulated_batches_where_only_the_leader_has_it(stripes):
    for name in "model", "alone":
        shutil.copy(VERSION_1, f"{name}.checkpoint.safetensors")
    os.mkdir("elsewhere")
    job = "train", stripes, "--resume"
    leader = command(*job, "--output=model.safetensors")
    ending = finish(mpiexec.launch(leader, ["-wdir", Path("elsewhere").resolve(), *leader]))
    assert (ending.status, os.listdir("elsewhere")) == (call(*job, "--output=alone.safetensors").status, [])
    assert_same_run()


@pytest.mark.parametrize(
    ("both", "own", "status", "message"),
    [
        ("--lr=1e12", "--threads=1", 1, "too high"),
        ("--epochs=1", "--memory=50MB", 1, "(rank 1 on"),
        ("--time-limit=0s", "--threads=2", 0, "time limit"),
    ],
)
def test_ranks_end_together_with_one_message(job, both, own, status, message):
    ending = finish(mpiexec.launch(command(*job, both), command(*job, both, own)))
    assert (ending.status, ending.err.count(message), os.path.exists("model.lock")) == (status, 1, False)


def test_ranks_train_a_teacher_and_learn_from_it_as_one_process_does(job, start_file, other_stripes):
    job = *job, "--teacher", start_file, "--unlabelled", other_stripes, "--epochs=1", "--val-split=0.35", "--lr=0.003"
    alone, shared = call(*job, "--output=alone.safetensors"), mpiexec.run(2, *job)
    assert (shared.status, shared.out) == (0, alone.out.replace("alone", "model")), shared.err
    assert len(os.listdir()) == 4
    assert_same_run(0.01)  # the teacher's twenty epochs amplify the ranks' rounding
