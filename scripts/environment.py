"""The virtual environment that the other scripts run in. Standard library only."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv"
BIN = FOLDER / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / "python"


def pip(*arguments: object) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]).returncode:
        sys.exit("pip failed; its message is above")


def prepare(*extras: str) -> None:
    """Make the environment and install this checkout in it, unless that is already done."""
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before pip can check
        sys.exit("resrun needs Python 3.11 or newer")
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamp = FOLDER / "-".join(["installed", *extras])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing resrun in {FOLDER} ...", file=sys.stderr)
    venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
    pip("install", "--editable", f"{ROOT}[{','.join(extras)}]" if extras else ROOT)
    stamp.write_text(wanted)


def run(*command: object, folder: Path | None = None) -> int:
    try:
        return subprocess.run(list(map(str, command)), cwd=folder).returncode
    except KeyboardInterrupt:
        return 130
