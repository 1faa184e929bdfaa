import os
import sys
import tracemalloc

import pillow_heif
import pytest
from PIL import Image

from resrun.data.images.discovery import IMAGE_SUFFIXES, Skipped, find_images, is_image_name
from resrun.errors import DataError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symlinks and FIFOs")


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        open(name, "w").close()


def found(*paths, skipped=None):
    return [path.replace(os.sep, "/") for path in find_images(paths, skipped)]


def test_suffixes_are_all_that_pillow_registers_for_our_formats():
    pillow_heif.register_heif_opener()
    formats = {"JPEG", "MPO", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "DIB", "GIF", "PPM"}
    assert {suffix for suffix, name in Image.registered_extensions().items() if name in formats} == IMAGE_SUFFIXES


def test_a_name_is_judged_by_its_last_suffix_in_any_case():
    assert all(map(is_image_name, ["A.JPEG", "a.b.jPg", "folder/a.HEIC"]))
    assert not any(map(is_image_name, ["jpg", "a.jpg.txt", "a.jpg/b", "a.nef", "a.eps"]))


def test_search_is_recursive_sorted_and_keeps_the_users_spelling():
    touch("p/c.png", "p/b/z.jpg", "p/b/deep.jpg/y.GIF", "p/a.jpg", "o/x.jpg")
    assert found("./p/", "o") == ["./p/a.jpg", "./p/b/deep.jpg/y.GIF", "./p/b/z.jpg", "./p/c.png", "o/x.jpg"]


def test_named_paths_are_never_dropped():
    touch("notes.txt", ".hidden/a.jpg")
    assert found("notes.txt", "missing", ".hidden", "notes.txt") == [
        "notes.txt",
        "missing",
        ".hidden/a.jpg",
        "notes.txt",
    ]


def test_clutter_is_skipped_and_counted():
    touch("p/a.jpg", "p/.DS_Store", "p/._a.jpg", "p/.ipynb_checkpoints/a.jpg", "p/__MACOSX/a.jpg", "p/@eaDir/a/t.jpg")
    touch("p/notes.txt", "p/a.CR2", "p/b.dng")
    skipped = Skipped()
    assert skipped.summary() is None
    assert found("p", skipped=skipped) == ["p/a.jpg"]
    assert skipped.summary() == (
        "skipped 2 camera RAW files (a format we don't read), 1 file with no image suffix, 5 hidden files or folders"
    )


@posix_only
def test_links_are_followed_but_not_in_loops():
    touch("p/a.jpg", "elsewhere/b.jpg", "beside/c.jpg")
    for link, target in [("p/in", "../elsewhere"), ("elsewhere/back", "../p"), ("p/up", ".."), ("p/self", "self")]:
        os.symlink(target, link)
    skipped = Skipped()
    assert found("p", skipped=skipped) == ["p/a.jpg", "p/in/b.jpg"]
    assert skipped == Skipped(loops=3)


@posix_only
def test_odd_entries_with_image_names_are_left_for_the_loader_to_report():
    os.symlink("nowhere", "dangling.jpg")
    os.symlink("loop.jpg", "loop.jpg")
    os.mkfifo("pipe.jpg")
    assert found(".") == ["./dangling.jpg", "./loop.jpg", "./pipe.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_awkward_names_survive():
    names = sorted(["./=a<'\"\n\x1b.jpg", os.fsdecode(b"./\xff.jpg")])
    touch(*names)
    assert found(".") == names


def test_an_unreadable_folder_is_yielded(monkeypatch):
    touch("p/locked/a.jpg", "p/z.jpg")
    scandir = os.scandir

    def refuse_locked(path):  # root ignores permission bits
        if path.endswith("locked"):
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_locked)
    assert found("p") == ["p/locked", "p/z.jpg"]


def test_folders_are_listed_only_when_reached():
    touch("p/a.jpg", "p/b/early.jpg")
    images = find_images(["p"])
    next(images)
    touch("p/b/late.jpg")
    assert [os.path.basename(path) for path in images] == ["early.jpg", "late.jpg"]


def test_finding_nothing_says_where_we_looked(tmp_path):
    touch("p/a.nef", "q/a.txt")
    with pytest.raises(DataError, match="1 camera RAW file") as caught:
        found("p", "q")
    assert f"{tmp_path / 'p'}, {tmp_path / 'q'}" in str(caught.value)
    with pytest.raises(DataError, match="and 2 more folders"):
        found(*["q"] * 7)
    with pytest.raises(DataError, match="no files or folders were given"):
        found()


@posix_only
def test_a_huge_folder_is_sorted_in_little_more_memory_than_its_names():
    names = [f"{number}.png" for number in range(30_000)]
    touch("huge/1/a.png", "huge/1.png.png", "huge/1 .png", "one.png")
    for name in names:
        os.link("one.png", f"huge/{name}")
    expected = sorted([*names, "1/a.png", "1.png.png", "1 .png"], key=lambda path: path.split("/"))
    assert found("huge") == [f"huge/{name}" for name in expected]
    tracemalloc.start()
    sum(1 for _ in find_images(["huge"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * len(names)  # a list of the names alone takes 65 bytes for each
