import errno
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import resrun
from resrun.jobs.sinks.class_folders import folder_names
from resrun.models.formats.model_file import save_network
from tests.commands import call
from tests.interrupting import interrupted_after
from tests.models.tiny import tiny_network


@pytest.fixture
def classify(tiny_file, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: call("classify", "--model", tiny_file, *arguments)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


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
