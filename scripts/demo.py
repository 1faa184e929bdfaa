"""Set everything up and classify photos: python3 scripts/demo.py [FOLDER] [resnet-runtime's options]"""

import sys
from pathlib import Path

from tools import environment

if __name__ == "__main__":
    environment.prepare()
    arguments: list[object] = [*sys.argv[1:]]
    if len(sys.argv) == 1 or sys.argv[1].startswith("-"):
        has_images = any(Path(argument).is_dir() or argument.startswith("--list") for argument in sys.argv[1:])
        arguments += [] if has_images else [environment.sample_photos()]
    sys.exit(environment.run(environment.BIN / "resnet-runtime", *arguments))
