import io
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from resrun.data.lists import text
from resrun.data.lists.options import ListOptions
from resrun.data.lists.reading import read_paths
from resrun.errors import DataError, UsageError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def paths_of(text, name="list.txt", **options):
    touch(name)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_paths(name, ListOptions(**options)))


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("exist", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        "a.png\nb  c, d.jpg",
        "./a.png,3\n./b  c, d.jpg,4\n",
        "a.png 3\nb  c, d.jpg 4\n",
        'a.png,\n"b  c, d.jpg",4\n',
        "a.png\nb  c, d.jpg,4\n",
        "0\t3.000000\ta.png\n1\t4.000000\tb  c, d.jpg\n",
        'breed,file,colour\npug,a.png,red\npug,"b  c, d.jpg",blue\n',
    ],
)
def test_labels_are_ignored_and_missing_files_are_returned(text, exist):
    if exist:
        touch("a.png", "b  c, d.jpg")
    assert paths_of(text) == ["a.png", "b  c, d.jpg"]


def test_a_space_may_be_part_of_every_name():
    touch("a.png", "copy a.png", "copy b.png")
    assert paths_of("copy a.png\ncopy b.png\n") == ["copy a.png", "copy b.png"]


def test_a_missing_first_file_is_not_taken_for_a_title():
    touch("b.png", "0002.jpg")
    assert paths_of("a.jgp\nb.png\n") == ["a.jgp", "b.png"]
    assert paths_of("0001\n0002\n") == ["0001", "0002.jpg"]


def test_a_hash_starts_a_comment_unless_it_names_a_file():
    touch("#1.png", "a.png")
    assert paths_of("# my photos\n#1.png\n# a.png\na.png\n") == ["#1.png", "a.png"]


def test_standard_input_is_relative_to_the_working_directory(monkeypatch):
    touch("x/a.png")
    pipe(monkeypatch, b"./x/a.png\nx/gone.png\n")
    assert list(read_paths("-")) == ["x/a.png", "x/gone.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_survive_a_pipe(monkeypatch):
    names = [os.fsdecode(b"caf\xe9.png"), "thé.jpg"]
    touch(*names)
    pipe(monkeypatch, b"\n".join(map(os.fsencode, names)))
    assert list(read_paths("-")) == names


def test_the_base_is_the_lists_folder_or_the_working_directory_or_the_root():
    touch("lists/a.png", "b.png", "photos/c.png")
    assert paths_of("a.png", "lists/1.txt") == ["lists/a.png"]
    assert paths_of("b.png", "lists/2.txt") == ["b.png"]
    assert paths_of("c.png\nb.png", "lists/3.txt", root="photos") == ["photos/c.png", "photos/b.png"]
    assert paths_of(os.path.abspath("b.png"), "lists/4.txt", root="photos") == [os.path.abspath("b.png")]


def test_one_base_serves_the_whole_list():
    touch("lists/a.png", "b.png", "c.png")
    assert paths_of("a.png\nb.png\nc.png", "lists/1.txt") == ["a.png", "b.png", "c.png"]


def test_the_base_is_judged_by_the_whole_list_not_its_top():
    touch("here.png")
    assert paths_of("gone.png\n" * 300 + "here.png\n" * 300, "lists/1.txt")[-1] == "here.png"


def test_two_bases_that_both_fit_are_refused():
    touch("lists/a.png", "a.png")
    with pytest.raises(DataError, match="--root"):
        paths_of("a.png", "lists/1.txt")
    assert paths_of("a.png", "lists/1.txt", root="lists") == ["lists/a.png"]


def test_other_spellings_of_a_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    decomposed = unicodedata.normalize("NFD", "é.png")
    touch("x/a.png", "x/7.JPEG", "8.webp", decomposed)
    found = paths_of(".\\x\\a.png\nx\\7\n8.0\né.png\n~/x/a.png")
    assert all(map(os.path.samefile, found, ["x/a.png", "x/7.JPEG", "8.webp", decomposed, "x/a.png"]))
    assert len(found) == 5


def test_an_id_with_two_files_is_refused():
    touch("7.png", "7.jpg", "8.png")
    with pytest.raises(DataError, match=r"line 2: '7' could be '7\.jpg' or '7\.png'"):
        paths_of("8\n7\n")


@pytest.mark.parametrize("text", ["", "\n \n", "\ufeff", ",,\n", "path,label\n", "# nothing yet\n"])
def test_an_empty_list_is_an_error(text):
    with pytest.raises(DataError, match="lists no images"):
        paths_of(text)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_an_image_is_not_a_list(kind):
    for name, message in (("photo.jpg", "is an image, not a list"), ("photo", "not a text file")):
        Image.new("RGB", (8, 8), "red").save(name, kind)
        with pytest.raises(DataError, match=message):
            read_paths(name)


@pytest.mark.parametrize("data", [b"PK\x03\x04\x14\x00\x00\x00", bytes(range(256)), b"a.png\0b.png\0"])
def test_a_binary_file_is_not_a_list(data):
    with pytest.raises(DataError, match="not a text file"):
        paths_of(data)


def test_a_list_that_cannot_be_used_is_named():
    with pytest.raises(DataError, match=r"cannot read gone\.txt: No such file"):
        read_paths("gone.txt")
    with pytest.raises(DataError, match="is a folder"):
        read_paths(".")
    with pytest.raises(DataError, match="--root nowhere is not a folder"):
        paths_of("a.png", root="nowhere")
    with pytest.raises(DataError, match="line 1 has over 100,000 characters"):
        paths_of("a.png," * 20_000)


def test_the_size_limit(monkeypatch):
    with open("sparse.txt", "wb") as file:
        file.truncate(text.MAX_LIST_BYTES + 1)
    with pytest.raises(DataError, match="over 1 GB"):
        read_paths("sparse.txt")
    monkeypatch.setattr(text, "MAX_LIST_BYTES", 10)
    pipe(monkeypatch, b"a.png\nb.png\n")
    with pytest.raises(DataError, match="the limit"):
        read_paths("-")


@pytest.mark.parametrize("column", ["0", "-1", ""])
def test_columns_count_from_one(column):
    with pytest.raises(UsageError, match="--label-column"):
        ListOptions(label_column=column)


def test_importing_is_cheap():
    code = "import sys, resrun.data.lists; print({'numpy', 'PIL', 'charset_normalizer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
