"""How the commands start and end, in processes of their own."""

import io
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer.core

import resrun
from resrun import nn
from resrun.jobs.sinks.lines import lines_to
from tests.commands import call, finish, measure, start

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource usage")


def imported_by(*arguments):
    ending = finish(start(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}))
    assert ending.status == 0
    return {line.rpartition("|")[2].strip() for line in ending.err.splitlines()}


@pytest.fixture
def long_job(tiny_file, pictures):
    resrun.load(tiny_file).classify(pictures)  # compiles, so that the job starts at once
    (pictures / "list.txt").write_text("b.jpg\n" * 50_000)
    return "classify", "--list", pictures / "list.txt", "--model", tiny_file


def test_help_and_version():
    assert not {"numpy", "llvmlite"} & imported_by("--help")
    assert call("--version").out == call("classify", "--version").out == f"resrun {resrun.__version__}\n"


def test_two_first_runs_compile_once_and_later_runs_need_no_numba(tiny_file, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("RESRUN_CACHE", str(tmp_path / "cache"))
    job = "classify", pictures, "--model", tiny_file
    first, second = map(finish, [start(*job), start(*job)])
    assert (first.status, second.status) == (0, 0)
    assert first.out == second.out != ""
    assert (first.err + second.err).count("Compiling") == 1
    assert "numba" not in imported_by(*job)
    assert "Compiling" not in finish(start(*job)).err


@posix
def test_a_home_that_cannot_be_written(pictures):
    layers = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))  # which need the fewest kernels
    resrun.create(layers, classes=3).save("linear.safetensors")
    home = str(pictures / "a.png")  # not even root can make a folder below a file
    env = {"HOME": home, "XDG_CACHE_HOME": "", "RESRUN_CACHE": ""}
    ending = finish(start("classify", pictures, "--model=linear.safetensors", env=env))
    assert (ending.status, len(ending.out.splitlines())) == (0, 5)
    assert "Set RESRUN_CACHE" in ending.err


def test_no_network_and_no_weights(pictures, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        ending = finish(start("classify", pictures, env=env))
    assert (ending.status, ending.out) == (1, "")
    assert "cannot load timm/resnet50.a1_in1k: it is not downloaded yet" in ending.err


def test_damaged_weights(tiny_file, pictures, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(tiny_file.read_bytes()[:-100])
    ending = call("classify", pictures, "--model", tmp_path / "cut.safetensors")
    assert (ending.status, ending.out) == (1, "")
    assert "cut.safetensors is damaged" in ending.err


@posix
def test_ctrl_c_keeps_whole_lines_and_exits_130(long_job):
    with start(*long_job, "--format=glow") as process:
        lines = [process.stdout.readline()]
        process.send_signal(signal.SIGINT)
        lines += process.stdout.readlines()
        assert process.stderr.read().splitlines()[-1].startswith("warning: Interrupted after")
    assert process.returncode == 130
    assert 0 < len(lines) < 50_000
    assert all(line.startswith(f"({n}) ") and line.endswith("\n") for n, line in enumerate(lines))


def test_ctrl_c_after_any_write_leaves_whole_lines(monkeypatch):
    class Interrupted(io.StringIO):
        def write(self, text):
            super().write(text)
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdout", out := Interrupted())
    with lines_to(None) as write, pytest.raises(KeyboardInterrupt):
        write("cat.jpg")
    assert out.getvalue() == "cat.jpg\n"


@posix
def test_ctrl_c_while_compiling_leaves_no_broken_cache(tiny_file, pictures, tmp_path):
    process = start("classify", pictures, "--model", tiny_file, env={"RESRUN_CACHE": str(tmp_path / "cache")})
    assert any("Compiling" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130
    assert not list((tmp_path / "cache").glob("*.kernels"))


@posix
def test_a_closed_pipe_ends_quietly(long_job):
    with start(*long_job, "--quiet") as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_reported(tiny_file, pictures):
    ending = call("classify", pictures, "--model", tiny_file, "--output", "/dev/full")
    assert ending.status == 1
    assert "No space left" in ending.err


@pytest.mark.parametrize("flags", [["-"], ["--list", "-"]])
def test_a_list_on_standard_input(tiny_file, pictures, flags):
    process = start("classify", *flags, "--model", tiny_file, stdin=subprocess.PIPE, cwd=pictures)
    ending = finish(process, "c.png\na.png\n")
    assert [line.split("\t")[0] for line in ending.out.splitlines()] == ["c.png", "a.png"]


@posix
def test_memory_is_flat_in_the_number_of_images(long_job):
    few, many = (measure(*long_job, "--image-size=96", "--max-images", count) for count in (100, 3000))
    assert (few.status, many.status) == (0, 0)
    assert many.peak - few.peak < 5e6  # the extra images' pixels alone are 80 MB


def test_info_lists_the_machine_and_the_models():
    out = call("info").out
    assert all(word in out for word in ("threads", "memory", "kernel cache", "resnext101_32x48d"))
    assert "non-commercial" in next(line for line in out.splitlines() if line.startswith("resnext101_32x8d_wsl"))


def test_verify(tiny_file):
    ending = call("verify", "--model", tiny_file)
    assert ending.status == 0
    assert ending.out.count(" ok\n") == 16


def test_on_windows_a_pattern_is_expanded(tiny_file, pictures, monkeypatch):
    class Windows:
        name = "nt"

        def __getattr__(self, name):
            return getattr(os, name)

    monkeypatch.setattr(typer.core, "os", Windows())
    ending = call("classify", pictures / "*.png", "-model", tiny_file, "--format=table")
    assert sorted(line.split("\t")[0] for line in ending.out.splitlines()) == [
        str(pictures / n) for n in ("a.png", "c.png")
    ]


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("serve --body-timeout nan", "Invalid value for '--body-timeout'"),
        ("classify --topk x", "valid integer"),
        ("predict photos", "Did you mean 'classify'?"),
        ("val photos", "Did you mean 'evaluate'?"),
        ("trian photos", "Did you mean 'train'?"),
    ],
)
def test_a_wrong_call_is_explained(command, told):
    ending = call(*command.split())
    assert (ending.status, told in ending.err) == (2, True)


@posix
@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_closed_stream_fails_only_what_needs_it(closed, tiny_file, start_file, stripes, pictures):
    def run(*arguments):
        return finish(start(*arguments, preexec_fn=lambda: os.close(closed)))

    model = "--model", tiny_file
    for job in ("classify", pictures, *model), ("plan", *model), ("--help",):
        ending = run(*job)
        assert (ending.status, "standard output is closed" in ending.err) == (closed == 1, closed == 1)
    assert run("classify", pictures, *model, "--output=out.csv").status == 0
    assert Path("out.csv").read_text() == call("classify", pictures, *model, "--format=csv").out
    assert run("train", stripes, "--model", start_file, "--epochs=0").status == 0
    if closed == 0:
        ending = run("classify", pictures, "-", *model)
        assert (ending.status, "cannot read" in ending.err) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_printing_to_a_full_disk_is_reported(tiny_file):
    with open("/dev/full", "w") as full:
        ending = finish(start("plan", "--model", tiny_file, stdout=full))
    assert (ending.status, ending.err.count("No space left")) == (1, 1)
