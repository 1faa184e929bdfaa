"""The README's and the guides' commands, run as written. Tiny networks stand in for the hub's."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import cv2
import pytest
from PIL import Image
from safetensors.numpy import save_file
from typer.main import get_command

import resrun
from resrun.cli.main import build_app
from resrun.models.families.resnet import ResNetSpec
from resrun.models.families.table import MODELS
from resrun.models.initialize import fresh_weights
from tests.models.formats.torch.writer import Tensor, zip_format
from tests.models.tiny import TIMM_CONFIG
from tests.server.serving import spawned
from tests.training.stripes import CLASSES, write_images

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = "README", "classifying", "training", "memory", "networks", "cluster", "glow", "int8", "reports", "onnx"
GUIDES += "bfloat16", "audit", "optimizing", "improving"
SET_UP = r"python3 scripts/(demo|test)\.py"  # these install the project, so .ci/run runs them


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the pages take a reader to have."""
    home = tmp_path_factory.mktemp("reader")
    for seed, (folder, name) in enumerate([("flowers", "train.txt"), ("others", "test.txt")], 2):
        images = sorted(write_images(home / folder, 4, seed).glob("*/*.png"))
        (home / name).write_text("".join(f"{path.relative_to(home)},{path.parent.name}\n" for path in images))
    (home / "photos").mkdir()
    for path in sorted(write_images(tmp_path_factory.mktemp("more"), 9, seed=1).glob("*/*.png")):
        Image.open(path).save(home / "photos" / f"{path.stem}.jpg")
    write_images(home / "unlabelled", 45, seed=4)
    shutil.copy(next(home.glob("photos/*")), home / "cat.jpg")
    clip = cv2.VideoWriter(str(home / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 48))
    for path in sorted(home.glob("photos/*")):
        clip.write(cv2.resize(cv2.imread(str(path)), (64, 48)))
    clip.release()
    shutil.copytree(home / "photos", home / "more/spots")
    (home / "corrections.csv").write_text(f"path,label\n{min(home.glob('flowers/*/*.png')).relative_to(home)},\n")
    (home / "names.txt").write_text("\n".join(CLASSES))
    state = fresh_weights(ResNetSpec("basic", (1, 1), stem_width=8).graph(len(CLASSES)), 0)
    model = resrun.load(state, class_names=CLASSES, image_size=32)
    model.save(home / "model.safetensors")
    model.save(home / "net.onnx")
    (home / "checkpoint.pth").write_bytes(zip_format({name: Tensor.of(array) for name, array in state.items()}))
    for name in "resnet18", "resnet50", "convnext_tiny":
        repository = home / "hub" / f"models--{MODELS[name].hub_id.replace('/', '--')}"
        (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.name)
        (snapshot / "config.json").write_text(json.dumps(TIMM_CONFIG | {"pretrained_cfg": {"input_size": [3, 32, 32]}}))
        save_file(state, snapshot / "model.safetensors")
    return home


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in GUIDES], ids=lambda page: page.stem)
def test_the_commands_run(page, belongings, tmp_path):
    folder = shutil.copytree(belongings, tmp_path / "work")
    if page.stem in ("README", "training"):  # they train it
        (folder / "model.safetensors").unlink()
    if page.stem == "optimizing":  # its reader has trained it
        with chdir(folder):
            resrun.train("flowers", "checkpoint.pth", image_size=32, epochs=0, overwrite=True)
    environment = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment["PYTHONPATH"], commands = str(ROOT), []
    for language, text in blocks(page, "sh", "python"):
        if language == "sh":
            lines = [line for line in text.replace("\\\n", "").splitlines() if not re.match(SET_UP, line)]
            lines = [line.replace("resrun optimize", "python -m tests.optimization.counted optimize") for line in lines]
            commands += [["bash", "-o", "pipefail", "-c", line] for line in lines]
        elif text.startswith("import "):  # the others are fragments
            commands.append([sys.executable, "-c", text])
    assert commands
    for command in commands:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        text = command[-1]
        assert done.returncode == 0, f"{text}\n{done.stderr}"
        assert not re.search(r"^(Traceback|error:)", done.stderr, re.M), done.stderr
        written = re.findall(r"""(?:(?:-output|-report|-sort-into|-trace-path)[ =]|\.save\(")([\w./-]+)""", text)
        for path in map(folder.joinpath, written):
            assert any(path.glob("*/*.*")) if path.is_dir() else path.stat().st_size, f"{text}: {path} is empty"
        if re.search(r"(resnet-runtime|resrun classify) photos/", text) and "-max-images" not in text:
            results = done.stdout + "".join(
                (folder / name).read_text() for name in written if name.endswith((".csv", ".jsonl"))
            )
            assert all(photo.name in results for photo in folder.glob("photos/*.jpg")), f"{text}\n{results}"
        if re.search("resnet-training|resrun train", text):
            assert re.search(r"^Total accuracy: \d+", done.stdout, re.M), f"{text}\n{done.stdout}"
        if "print(" in text or (re.search("resrun (evaluate|plan|profile|info)", text) and not written):
            assert done.stdout.strip(), text


def test_the_serving_guides_clients_work_with_its_server(belongings, tmp_path):
    folder = shutil.copytree(belongings, tmp_path / "work", ignore=shutil.ignore_patterns("hub", "flowers"))
    shutil.copy(folder / "cat.jpg", folder / "daisy.jpg")
    (_, serve), (_, curls), *scripts = blocks(ROOT / "docs/serving.md", "sh", "python")
    clients = [["bash", "-c", f"{line} --fail"] for line in curls.splitlines()]
    with chdir(folder), spawned(*serve.split()[2:]) as (_, server, _):
        for *program, text in clients + [[sys.executable, "-c", text] for _, text in scripts]:
            command = [*program, text.replace(":8000", f":{server.port}")]
            assert subprocess.check_output(command, env=os.environ | {"no_proxy": "*"}, timeout=300).strip()


def test_ci_runs_the_commands_that_set_up():
    scripts = {name for _, text in blocks(PAGES[0], "sh") for name in re.findall(SET_UP, text)}
    assert scripts == set(re.findall(SET_UP, (ROOT / ".ci/run").read_text())) == {"demo", "test"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_options_that_are_named_exist():
    commands = get_command(build_app(None)).commands.values()
    real = {name for command in commands for each in command.params for name in each.opts + each.secondary_opts}
    pages = [
        page for page in PAGES if page.stem in (*GUIDES, "serving", "exporting") or page.parent.name == "reference"
    ]
    spans = [span for page in pages for span in re.findall(r"`((?:resrun |--)[^`\n]*)`", page.read_text("utf-8"))]
    named = set(re.findall(r"--[a-z][\w-]*", " ".join(spans)))
    assert len(named) > 40
    others = {"--help", "--flag", "--mpi", "--steps"}  # built in, a placeholder, Slurm's and a benchmark's
    assert named - real <= others


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 40
    assert [name for name in names if not ((ROOT / "resrun" / name).exists() or (ROOT / name).exists())] == []
