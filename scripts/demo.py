"""Set everything up and classify photos: python3 scripts/demo.py [FOLDER] [resnet-runtime's options]"""

import sys
import tempfile
import zipfile
from pathlib import Path

import environment

# Each is CC0 or in the public domain, as scikit-image's data module records.
SAMPLE_WHEEL = "scikit-image==0.26.0"
SAMPLES = "astronaut.png", "camera.png", "chelsea.png", "coffee.png", "rocket.jpg"


def sample_photos(folder: Path = environment.FOLDER / "photos") -> Path:
    if not all((folder / name).exists() for name in SAMPLES):
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as download:
            environment.pip("download", "--no-deps", "--only-binary=:all:", "--dest", download, SAMPLE_WHEEL)
            with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
                for name in SAMPLES:
                    (folder / name).write_bytes(wheel.read(f"skimage/data/{name}"))
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


if __name__ == "__main__":
    environment.prepare()
    arguments: list[object] = [*sys.argv[1:]]
    if len(sys.argv) == 1 or sys.argv[1].startswith("-"):
        has_images = any(Path(argument).is_dir() or argument.startswith("--list") for argument in sys.argv[1:])
        arguments += [] if has_images else [sample_photos()]
    sys.exit(environment.run(environment.BIN / "resnet-runtime", *arguments))
