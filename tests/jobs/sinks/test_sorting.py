import errno
import os
import shutil
import stat
import zipfile
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import resrun
from resrun.jobs.sinks.class_folders import folder_names
from resrun.jobs.sinks.manifest import MANIFEST, file_digest
from resrun.models.formats.model_file import save_network
from resrun.models.network import with_sigmoids
from tests.commands import call, finish, start
from tests.interrupting import interrupted_after
from tests.models.tiny import tiny_network


@pytest.fixture
def classify(tiny_file, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: call("classify", "--model", tiny_file, *arguments)


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def twins(count):
    """Files that differ in nothing but their folders."""
    for number in range(count):
        os.makedirs(f"twins/{number}")
        shutil.copy2("pictures/c.png", f"twins/{number}/x.png")


def test_each_image_is_copied_to_its_class_or_to_unsure(classify, tiny_file, pictures):
    best = {Path(r.path): r.predictions[0] for r in resrun.load(tiny_file).classify(pictures)}
    least = sorted(p.probability for p in best.values())[2]
    (pictures / "bad.png").touch()
    before = contents(pictures)
    assert classify(pictures, "--sort-into=new/sorted", "--min-probability", least).status == 1
    folders = {path: "unsure" if p.probability < least else p.label for path, p in best.items()}
    assert list(folders.values()).count("unsure") == 2
    assert contents("new/sorted") == {f"{folder}/{path.name}": path.read_bytes() for path, folder in folders.items()}
    assert all(Path("new/sorted", f, p.name).stat().st_mtime == p.stat().st_mtime for p, f in folders.items())
    assert contents(pictures) == before


@pytest.mark.parametrize(
    ("classes", "folders"),
    [
        (["..", ".", "", " "], ["class-0", "class-1", "class-2", "class-3"]),
        (["../up", "/abs", "C:\\x", "a\0b\n", ".git"], ["_up", "_abs", "C__x", "a_b_", "git"]),
        (["a/b", "a_b", "Cat", "cat", "cat-3"], ["a_b-0", "a_b-1", "Cat-2", "cat-3-3", "cat-3"]),
        (["\xe9", "e\u0301", "Unsure", "dog"], ["\xe9-0", "e\u0301-1", "Unsure-2", "dog"]),
        (["NUL", "aux.x", "__MACOSX", "\udcff"], ["_NUL", "_aux.x", "___MACOSX", "_"]),
        (["葵" * 500 + "a", "葵" * 500 + "b"], ["葵" * 40 + "-0", "葵" * 40 + "-1"]),
    ],
)
def test_folder_names(classes, folders):
    assert folder_names(classes) == folders


def test_a_class_stays_inside_the_folder(classify, tmp_path):
    save_network(replace(tiny_network(), classes=("../a", str(tmp_path / "b"), "..")), "m.safetensors")
    assert classify("pictures", "--model=m.safetensors", "--sort-into=sorted").status == 0
    assert sorted(os.listdir()) == ["m.safetensors", "pictures", "sorted"]
    assert [name.count("/") for name in contents("sorted")] == [1] * 5


def test_equal_names_get_a_copy_each_and_only_one(classify):
    twins(4)
    job = "twins", "./twins/2/x.png", "twins/0", "--sort-into=sorted", "--output=out.csv"
    with interrupted_after(1):
        classify(*job)
    assert classify(*job, "--resume").status == 0
    first = contents("sorted")
    assert sorted(Path(name).name[:4] for name in first) == ["x-1-", "x-2-", "x-3-", "x.pn"]
    for again in job, ("twins/3", "--sort-into=sorted"):
        assert classify(*again, "--overwrite").status == 0
        assert contents("sorted") == first


def test_nothing_is_overwritten(classify):
    job = "pictures/a.png", "--sort-into=sorted", "--min-probability=1"
    os.makedirs("sorted/unsure")
    Path("sorted/unsure/a.png").write_bytes(b"mine")
    wanted = [b"mine"]
    for source in "c.png", "b.jpg":
        wanted.append(shutil.copy(Path("pictures", source), Path("pictures/a.png")).read_bytes())
        classify(*job)
        classify(*job)
        assert sorted(contents("sorted").values()) == sorted(wanted)


def test_the_longest_file_name_can_clash(classify):
    for folder in "pictures", "pictures/sub":
        shutil.copy("pictures/c.png", f"{folder}/{'é' * 125}.png")
    assert classify("pictures", "--sort-into=sorted").status == 0
    assert len(contents("sorted")) == 7


def test_a_shared_name_costs_no_search(classify):
    twins(100)
    with mock.patch("os.path.lexists", wraps=os.path.lexists) as looks:
        classify("twins", "--sort-into=sorted")
    assert len(contents("sorted")) == 100
    assert looks.call_count < 3 * 100


@pytest.mark.parametrize("folder", ["pictures/sub/z", "."])
def test_the_folders_may_lie_in_each_other(classify, folder):
    plain = classify("pictures").out
    assert [classify("pictures", "--sort-into", folder).out for _ in range(2)] == [plain] * 2
    assert len(contents(".")) == 10


def test_a_full_disk_leaves_no_part_of_a_copy_and_can_be_resumed(classify):
    def fill_up(source, target):
        Path(target).write_bytes(b"half")
        assert list(contents("sorted")) != []
        assert all(name.startswith(".") for name in contents("sorted"))
        raise OSError(errno.ENOSPC, "No space left on device")

    job = "pictures", "--sort-into=sorted", "--output=out.csv", "--resume"
    with mock.patch("shutil.copyfile", fill_up):
        ending = classify(*job)
    assert (ending.status, contents("sorted")) == (1, {})
    assert "cannot copy pictures/a.png into" in ending.err
    assert (classify(*job).status, len(contents("sorted"))) == (0, 5)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["pictures", "--sort-into=./pictures"], 2, "would mix"),
        (["sorted/unsure", "--sort-into=sorted"], 2, "would mix"),
        (["pictures", "--sort-into=pictures/a.png"], 2, "is not a folder"),
        (["pictures", "--sort-into=pictures/a.png/x"], 1, "cannot write"),
        (["pictures", "--sort-into=linked"], 1, "is a file or a link"),
        (["pictures", "--min-probability=80"], 2, "from 0 to 1"),
        (["pictures", "--min-probability=nan"], 2, "from 0 to 1"),
    ],
)
def test_mistakes_are_explained(classify, pictures, arguments, status, message):
    shutil.copytree(pictures, "sorted/unsure")
    os.mkdir("linked")
    os.symlink(pictures, "linked/daisy")
    ending = classify(*arguments)
    assert (ending.status, ending.out) == (status, "")
    assert message in ending.err


def test_a_photo_that_macos_has_locked_does_not_lock_its_copy(classify, monkeypatch):
    class Locked:
        st_flags = stat.UF_IMMUTABLE

        def __init__(self, status):
            self._status = status

        def __getattr__(self, name):
            return getattr(self._status, name)

    real_stat, flagged = os.stat, []
    monkeypatch.setattr(os, "stat", lambda *arguments, **options: Locked(real_stat(*arguments, **options)))
    monkeypatch.setattr(os, "chflags", lambda path, flags, **_: flagged.append((Path(path).name, flags)), raising=False)
    shutil.copystat("pictures/a.png", "pictures/b.jpg")  # shows that the simulation works
    os.mkdir("sorted")
    Path("sorted/.resrun-draft").touch()
    assert classify("pictures", "--sort-into=sorted").status == 0
    assert flagged == [("b.jpg", stat.UF_IMMUTABLE), (".resrun-draft", 0)]
    assert len(contents("sorted")) == 5


def always(*classes, thresholds=()):
    """The option for a model that gives every image the first of these, or with thresholds the first two."""
    network = tiny_network()
    weights = dict(network.weights)
    weights |= {"fc.weight": 0 * weights["fc.weight"], "fc.bias": np.float32([2, 1, -2])}
    network = replace(network, weights=weights, classes=classes)
    save_network(replace(with_sigmoids(network), thresholds=thresholds) if thresholds else network, "m.safetensors")
    return "--model=m.safetensors"


@pytest.mark.parametrize("inputs", ["pictures", "twins", "p.zip"])
def test_another_model_or_threshold_gives_what_a_new_folder_would(classify, inputs):
    twins(3)
    shutil.make_archive("p", "zip", "pictures")
    runs = (
        ("abc", (), 0),
        ("abc", (), 0.9),
        ("bca", (), 0),
        ("xyz", (0.5,) * 3, 0),
        ("zyx", (0.5,) * 3, 0),
        ("abc", (), 0),
    )
    for number, (classes, thresholds, least) in enumerate(runs):
        job = inputs, always(*classes, thresholds=thresholds), f"--min-probability={least}"
        assert classify(*job, "--sort-into=sorted").status == classify(*job, f"--sort-into=new{number}").status == 0
        assert contents("sorted") == contents(f"new{number}")
        assert sorted(os.listdir("sorted")) == sorted(os.listdir(f"new{number}"))


def test_what_a_user_has_moved_edited_or_added_stays(classify):
    classify("pictures", always(*"abc"), "--sort-into=sorted")
    os.makedirs("sorted/c/best")
    os.rename("sorted/a/a.png", "sorted/c/best/renamed.png")
    os.rename("sorted/a/b.jpg", "sorted/c/b.jpg")
    for name in "c/b.jpg", "a/c.png", "a/mine.png":
        Path("sorted", name).write_text(name)
    os.remove("pictures/sub/d.png")  # its copy is now the only one
    wanted = contents("sorted")
    wanted["b/e.bmp"] = wanted.pop("a/e.bmp")
    for _ in range(2):
        ending = classify("pictures", always(*"bca"), "--sort-into=sorted")
        assert (contents("sorted"), "Left 3 images" in ending.err) == (wanted, True)
    classify("pictures", "--model=m.safetensors", "--sort-into=new")
    assert sorted(contents("new")) == ["b/a.png", "b/b.jpg", "b/c.png", "b/e.bmp"]


def test_a_copy_that_a_user_moves_back_stays_there(classify):
    for classes in "abc", "bca":
        classify("pictures/a.png", always(*classes), "--sort-into=sorted")
    os.renames("sorted/b/a.png", "sorted/a/a.png")
    for classes in "bca", "abc", "cab":
        classify("pictures/a.png", always(*classes), "--sort-into=sorted")
        assert list(contents("sorted")) == ["a/a.png"]


def test_copies_with_no_record_and_inputs_are_never_moved(classify):
    classify("pictures", always(*"abc"), "--sort-into=sorted")
    before, other = contents("sorted"), always(*"xyz")
    assert classify("sorted/a/a.png", other, "--sort-into=sorted").status == 0
    assert "would mix" in classify("sorted/a", other, "--sort-into=sorted").err
    Path("sorted", MANIFEST).write_text(f"{file_digest('pictures/a.png')} ../pictures%2Fa.png\nhalf a li")
    assert classify("pictures", always(*"bca"), "--sort-into=sorted").status == 0
    assert (contents("sorted"), len(contents("pictures"))) == (before, 5)


@pytest.mark.parametrize("done", range(3))
def test_a_run_that_stops_while_it_moves_copies_can_be_repeated(classify, done):
    def rename(source, target, real=os.rename, calls=count()):  # noqa: B008
        if next(calls) == done:
            raise KeyboardInterrupt
        real(source, target)

    classify("pictures", always(*"abc"), "--sort-into=sorted")
    with mock.patch("os.rename", rename):
        assert classify("pictures", always(*"bca"), "--sort-into=sorted").status == 130
    assert len(contents("sorted")) == 5
    classify("pictures", always(*"cab"), "--sort-into=sorted")
    assert [name[0] for name in contents("sorted")] == ["c"] * 5


def test_names_that_the_locale_cannot_spell_are_stored_as_utf8(classify):
    with zipfile.ZipFile("p.zip", "w") as archive:
        archive.write("pictures/a.png", "été/葵.png")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for first in "rosé", "向日葵":
        job = "classify", "pictures/b.jpg", "p.zip", always(first, "b", "c"), "--sort-into=sorted"
        assert finish(start(*job, env=env)).status == 0
        assert sorted(contents("sorted")) == [f"{first}/b.jpg", f"{first}/葵.png"]
