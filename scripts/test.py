"""Set everything up and run the tests, which need no PyTorch: python3 scripts/test.py [pytest's options]"""

import sys

from tools import environment

if __name__ == "__main__":
    environment.prepare("test")
    workers = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"
    sys.exit(environment.run(environment.PYTHON, "-m", "pytest", *workers, *sys.argv[1:], folder=environment.ROOT))
