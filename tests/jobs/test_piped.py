import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from resrun.data.lists.options import ListOptions
from resrun.data.lists.reading import read_paths
from resrun.jobs import piped
from resrun.runtime.predictor import Predictor
from tests.commands import call, finish, start


@contextmanager
def piping(data):
    """Standard input is a pipe that holds `data`. Its end is not waited for, as if it came much later."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", 0) as source:
        source.write(data)
        source.close()
        with mock.patch.object(sys, "stdin", stdin), mock.patch.object(piped._Pipe, "ends_within", return_value=False):
            yield


@pytest.fixture
def inside(pictures, monkeypatch):
    monkeypatch.chdir(pictures)
    for name in "my photo, 1.png", "é.png", "upload1", "upload2":
        shutil.copy("a.png", name)


def test_each_path_is_answered_before_the_next_is_sent(tiny_file, pictures):
    arguments = "classify", "-", "--model", tiny_file, "--format=jsonl", "-max-images=5"
    with ThreadPoolExecutor(1) as pool, start(*arguments, stdin=subprocess.PIPE, cwd=pictures) as run:
        try:
            for path in "gone.png", "a.png", "notes.txt", "sub/d.png", "a.png":
                print(path, file=run.stdin, flush=True)
                result = json.loads(pool.submit(run.stdout.readline).result(120))
                assert (result["path"], "error" in result) == (path, path in ("gone.png", "notes.txt"))
            assert run.wait(120) == 1  # though its input is still open
        finally:
            run.kill()
        assert "Fatal" not in finish(run).err


@pytest.mark.parametrize(
    ("data", "is_live"),
    [
        (b"a.png\n./b.jpg\r\n\n  sub/d.png  \nmy photo, 1.png\ngone.png\nc.png", True),
        (b'\xef\xbb\xbfpath\n# photos\na.png\n# more\npath\n"b.jpg"\nsub\\d.png\nc.png,3\n', True),
        (b"my photo, 1.png\n\xe9.png\n", True),
        (b"sub\nsub/d.png\nsub/e.bmp\n", True),
        (b"upload1\nupload2\ngone\na.png\n", True),
        (b"a.png,0\nb.jpg,1\n", False),
        (b"cat a.png\ndog b.jpg\n", False),
        (b"label,path\ncat,a.png\n", False),
        (b'{"file_name": "a.png"}\n{"file_name": "b.jpg"}\n', False),
        ("a.png\né.png\n".encode("utf-16"), False),
        (b"a.png\rb.jpg\r", False),
        (b"a\nc\n", False),
    ],
)
def test_a_slow_list_is_read_as_a_whole_one_is(inside, data, is_live):
    Path("list").write_bytes(data)
    with piping(data):
        first, live = piped.read_piped(ListOptions())
        paths = list(first)
        while live and live.wait():
            paths += live.arrived()
    assert (paths, bool(live)) == (list(read_paths("list")), is_live)


def test_paths_that_are_waiting_are_classified_together(tiny_file, pictures):
    counts, plain = [], Predictor.map

    def counting(self, images):
        counts.append(len(images := list(images)))
        return plain(self, images)

    with piping(b"a.png\nsub/d.png\n" * 50), mock.patch.object(Predictor, "map", counting):
        ending = call("classify", "-", "--root=pictures", "--model", tiny_file)
    assert counts == [1, 99]
    assert [line.split("\t")[0] for line in ending.out.splitlines()] == ["pictures/a.png", "pictures/sub/d.png"] * 50


def test_a_live_list_is_appended_and_reported(tiny_file, inside):
    for data in b"a.png\nb.jpg\na.png\n", b"b.jpg\nsub\nc.png\n":
        with piping(data):
            ending = call("classify", "-", "--model", tiny_file, "--output=o.jsonl", "--append", "--report=o.html")
        assert ending.status == 0, ending.err
    paths = [json.loads(line)["path"] for line in Path("o.jsonl").read_text().splitlines()]
    assert paths == ["a.png", "b.jpg", "sub/d.png", "sub/e.bmp", "c.png"]
