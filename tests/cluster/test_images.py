"""The commands that share out images."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.cluster import mpiexec
from tests.commands import call, command, finish


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_ranks_write_the_rows_and_the_copies_of_one_process(stripes, pictures, tiny_file):
    (pictures / "sub" / "broken.png").write_bytes(b"\x89PNG")
    listed = "".join(f"{path}\n" for path in [*sorted(pictures.rglob("*.*")), *sorted(stripes.glob("*/*.png"))])
    Path("list.txt").write_text(listed)
    job = "classify", "--model", tiny_file, "--format=jsonl", "--topk=3"
    alone = call(*job, "--list=list.txt", "--sort-into=alone", "--report=alone.html")
    shared = mpiexec.run(3, *job, "-", "--sort-into=shared", "--report=shared.html", stdin=listed)
    assert (shared.status, shared.out, len(shared.out.splitlines())) == (1, alone.out, 66)
    pictures_in = re.compile(r"base64,[^\"]+").findall
    assert pictures_in(Path("shared.html").read_text()) == pictures_in(Path("alone.html").read_text()) != []
    assert files_in("shared") == files_in("alone")
    assert shared.err.count("broken.png") == shared.err.count("Classified 65 of 66") == 1


def test_ranks_read_a_zip(stripes, tiny_file):
    job = "classify", shutil.make_archive("a", "zip", stripes), "--model", tiny_file, "--format=jsonl"
    shared = mpiexec.run(2, *job)
    assert (shared.status, shared.out, len(shared.out.splitlines())) == (0, call(*job).out, 60)


def test_evaluate_and_embed(stripes, start_file):
    assert call("train", stripes, "--model", start_file, "--epochs=0").status == 0
    job = stripes, "--model=model.safetensors"
    assert mpiexec.run(2, "evaluate", *job, "--format=json").out == call("evaluate", *job, "--format=json").out
    assert mpiexec.run(2, "embed", *job, "--output=shared.npy").status == call("embed", *job).status == 0
    assert Path("shared.npy").read_bytes() == Path("embeddings.npy").read_bytes()


def test_a_dead_rank_ends_the_job_and_it_resumes(stripes, tiny_file):
    Path("list.txt").write_text("".join(f"{path}\n" for path in sorted(stripes.glob("*/*.png"))) * 15)
    job = "classify", "--list=list.txt", "--model", tiny_file
    expected, output = call(*job, "--format=csv").out, Path("rows.csv")
    process = mpiexec.start(2, *job, "--output", output)
    while process.poll() is None and not (output.exists() and output.stat().st_size > 5000):
        time.sleep(0.005)
    mpiexec.process_of(process, 1).send_signal(signal.SIGKILL)
    assert "Killed" in finish(process).out
    assert len(output.read_text()) < len(expected)
    assert mpiexec.run(2, *job, "--output", output, "--resume").status == 0
    assert output.read_text() == expected


@pytest.mark.parametrize(("lost", "message"), [("photos/sub/e.bmp", "missing here"), ("m.safetensors", "same model")])
def test_a_rank_that_sees_other_files_ends_the_job(pictures, tiny_file, start_file, lost, message):
    for host in "one", "two":
        shutil.copytree(pictures, f"{host}/photos")
        shutil.copy(tiny_file, f"{host}/m.safetensors")
    os.remove(f"two/{lost}")
    if lost == "m.safetensors":
        shutil.copy(start_file, f"two/{lost}")
    job = command("classify", "photos", "--model=m.safetensors", "--threads=1")
    ending = finish(mpiexec.launch(["-wdir", Path("one").resolve(), *job], ["-wdir", Path("two").resolve(), *job]))
    assert (ending.status, ending.err.count(message), "e.bmp" in ending.out) == (1, 1, False)
    assert "rank 1 on" in ending.err
