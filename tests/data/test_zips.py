import io
import multiprocessing
import os
import shutil
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.data import files, zips
from resrun.data.images.decode import ImageTooLargeError, open_picture
from resrun.data.images.discovery import Skipped, find_images
from resrun.data.lists.reading import read_paths
from resrun.errors import BudgetError, DataError, ImageError
from tests.commands import call
from tests.data.images.pictures import encode, noise, scene, shown
from tests.interrupting import interrupted_after


def zipped(contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return Path("a.zip")


def read(path):
    return files.open_file(path).read()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_threads_and_forks_read_at_once(method):
    contents = {f"x/{n:02}.png": os.urandom(3000) for n in range(40)}
    zipped(contents, method)
    paths = list(find_images(["a.zip"]))
    with multiprocessing.get_context("fork").Pool(2) as forks, ThreadPoolExecutor(4) as threads:
        forked = forks.map_async(read, paths)
        assert list(threads.map(read, paths)) == forked.get(60) == list(contents.values())


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_file_that_understates_its_size_is_not_unpacked_whole(method):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        archive.writestr("a.png", bytes(150_000_000))
        archive.getinfo("a.png").file_size = 100
    tracemalloc.start()
    with pytest.raises(OSError, match="damaged"):
        read("a.zip/a.png")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 110_000_000


def test_names_stay_inside():
    Path("outside.png").touch()
    listing = f"{os.path.abspath('outside.png')}\n../outside.png\nabs.png\n"
    zipped({"../up.png": "", "/abs.png": "", "w\\in.png": "", "./dot.png": "", "b.zip": "", "list.txt": listing})
    assert list(find_images(["a.zip"])) == ["a.zip/abs.png", "a.zip/dot.png", "a.zip/w/in.png"]
    assert [files.is_file(path) for path in read_paths("a.zip/list.txt")] == [False, False, True]
    assert list(find_images(["."], skipped := Skipped())) == ["./outside.png"]
    assert skipped.other == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-30], "truncated"),
        (lambda data: b"<html>", "not a zip"),
        (lambda data: data[: (at := data.index(b"PK\1\2") + 8)] + b"\1" + data[at + 1 :], "encrypted"),
        (lambda data: data[: (at := data.index(b"PK\1\2") + 10)] + b"\x09" + data[at + 1 :], "Deflate64"),
    ],
)
def test_an_unusable_zip(spoil, message):
    path = zipped({"a.png": "x"})
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        list(find_images(["a.zip"]))
    with pytest.raises(ImageError, match=message):
        shown("a.zip/a.png")


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_UNPACKED_BYTES", "MAX_FILE_BYTES"])
def test_limits(limit, monkeypatch):
    monkeypatch.setattr(zips, limit, 1)
    zipped({"a.png": "xx", "b.png": ""})
    with pytest.raises(ImageError, match="the limit for"):
        shown("a.zip/a.png")


def test_a_damaged_or_missing_file_fails_alone():
    png = encode(scene(), "PNG")
    path = zipped({"a.png": png + b"tail", "b.png": png}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"tail", b"tale"))
    for name, cause in ("a", "damaged"), ("c", "not found"):
        with pytest.raises(ImageError, match=cause):
            shown(f"a.zip/{name}.png")
    assert np.array_equal(shown("a.zip/b.png"), scene())


def test_a_large_file_is_reserved_before_it_is_unpacked(monkeypatch):
    zipped({"a.png": encode(scene(), "PNG") + bytes(20_000_000)})
    held, room, unpacked = [], 10**9, zips.Member.unpacked

    @contextmanager
    def reserve(size):
        if size > room:
            raise BudgetError
        held.append(size)
        yield
        held.pop()

    def checked(member):
        assert len(held) == 1
        assert held[0] > 20_000_000
        return unpacked(member)

    monkeypatch.setattr(zips.Member, "unpacked", checked)
    with open_picture("a.zip/a.png", reserve=reserve) as picture:
        assert np.array_equal(picture, scene())
    room = 10**7
    with pytest.raises(ImageTooLargeError, match="unpacking it"), open_picture("a.zip/a.png", reserve=reserve):
        pass


def test_a_zip_classifies_resumes_sorts_and_reports_as_its_folder(tiny_file, pictures):
    shutil.make_archive("p", "zip", pictures)
    plain = call("classify", "pictures", "--model", tiny_file, "--format=csv", "--sort-into=plain")
    arguments = "classify", "p.zip", "--model", tiny_file, "--output=r.csv", "--sort-into=s", "--report=r.html"
    with interrupted_after(2):
        assert call(*arguments).status == 130
    assert "Resuming after" in call(*arguments, "--resume").err
    assert Path("r.csv").read_text() == plain.out.replace("pictures/", "p.zip/")
    assert Path("r.html").read_text().count("data:image/jpeg") >= 5
    assert call(*arguments, "--overwrite").status == 0
    first, second = ({p.relative_to(f): p.read_bytes() for p in Path(f).glob("*/*")} for f in ("plain", "s"))
    assert first == second
    assert call("embed", "p.zip/sub/d.png", "--model", tiny_file, "--output=e.npy").status == 0
    assert np.allclose(np.load("e.npy"), resrun.load(tiny_file).embed(pictures / "sub/d.png"), atol=1e-5)


def test_a_sorted_copy_gets_a_name_that_any_disk_takes(tiny_file):
    Image.fromarray(noise(9, 9)).save(png := io.BytesIO(), "PNG")
    zipped({"x" * 400 + ".png": png.getvalue(), "a:b?.png": png.getvalue()})
    assert call("classify", "a.zip", "--model", tiny_file, "--sort-into=s").status == 0
    assert {path.name for path in Path("s").glob("*/*")} == {"x" * 120 + ".png", "a_b_.png"}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_repeated_name_is_read_only_if_its_files_are_the_same():
    with zipfile.ZipFile("twice.zip", "w") as archive:
        for name, data in ("same", b"1"), ("same", b"1"), ("other", b"1"), ("./other", b"2"), ("other", b"2"):
            archive.writestr(name, data)
    assert read("twice.zip/same") == b"1"
    with pytest.raises(ImageError, match="different files of this name"):
        shown("twice.zip/other")


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_is_not_hidden_by_a_folder_of_its_name(order):
    for name, data in ("empty.zip", b""), ("full.zip", b"1"):
        with zipfile.ZipFile(name, "w") as archive:
            for entry in [("a", data), ("a/b", b"2")][::order]:
                archive.writestr(*entry)
    assert read("empty.zip/a/b") == b"2"
    with pytest.raises(DataError, match="both a file and a folder named a"):
        read("full.zip/a/b")
