"""The example notebook, as written, in a real kernel. Local stand-ins have the names of its data set and model."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.test_docs import ROOT, belongings  # noqa: F401
from tests.training.stripes import CLASSES, write_images


def test_the_example_runs_and_shows_its_progress(belongings, monkeypatch):  # noqa: F811
    notebook = nbformat.read(ROOT / "examples/train.ipynb", 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    data = Path(re.search(r'load_dataset\("(.*?)"\)', code[0].source)[1])
    for seed, split in enumerate(["train", "validation", "test"]):
        write_images(data / split, 8, seed)
    shutil.copy(data / "train/down/down0.png", data / "train/down/again.png")
    Path("jupyter/kernels/python3").mkdir(parents=True)  # or else a user's own kernel of this name would run
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    Path("jupyter/kernels/python3/kernel.json").write_text(json.dumps({"argv": command, "display_name": "test"}))
    settings = {"JUPYTER_PATH": "jupyter", "IPYTHONDIR": "ipython", "HF_HOME": "home", "PYTHONPATH": ROOT}
    for name, path in (settings | {"HF_HUB_CACHE": belongings / "hub"}).items():
        monkeypatch.setenv(name, os.path.abspath(path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    NotebookClient(notebook, timeout=300).execute()

    _, train, evaluate, classify, audit, cleaned = code
    streams = [[out.text for out in cell.outputs if out.output_type == "stream"] for cell in (train, evaluate, audit)]
    assert re.search(r"(?s)epoch 1/3 +\d+%\|.* 1/3 +\d+ .*\n.*epoch 3/3", "".join(streams[0]))
    assert len(streams[0]) > 3  # so it was sent as the run went on
    assert "scoring" in "".join(streams[1])
    assert "looking at images" in "".join(streams[2])
    assert "Warning" not in "".join(map("".join, streams))
    pages = [cell.outputs[-1].data["text/html"] for cell in (train, evaluate, classify, audit)]
    assert "on the 24 validation images" in pages[0]
    assert all(f"<td>{name}</td>" in pages[1] for name in CLASSES)
    assert "<th>unsure</th>" in pages[2]
    assert re.search("<img .*<td>duplicate</td>.*<img ", pages[3])
    assert int(cleaned.outputs[-1].data["text/plain"]) <= 24
