"""What import-linter and ruff cannot hold."""

import ast
import re
from pathlib import Path

import resrun

SOURCES = {path: ast.parse(path.read_bytes()) for path in Path(resrun.__file__).parent.rglob("*.py")}


def test_only_the_pool_the_watchdog_and_the_reader_of_standard_input_start_threads():
    starting = (path.name for path, tree in SOURCES.items() if re.search(r"='Thread(PoolExecutor)?'", ast.dump(tree)))
    assert sorted(starting) == ["piped.py", "pool.py", "watchdog.py"]
