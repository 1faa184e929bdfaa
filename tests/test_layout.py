"""What import-linter and ruff cannot hold."""

import ast
import re
from pathlib import Path

import resrun
from resrun.cli import flags
from resrun.jobs import requests

SOURCES = {path: ast.parse(path.read_bytes()) for path in Path(resrun.__file__).parent.rglob("*.py")}


def test_only_the_pool_and_the_watchdog_start_threads():
    starting = (path.name for path, tree in SOURCES.items() if re.search(r"='Thread(PoolExecutor)?'", ast.dump(tree)))
    assert sorted(starting) == ["pool.py", "watchdog.py"]


def test_every_option_of_a_request_has_a_flag():
    declared = {
        name for kind in vars(flags).values() if isinstance(kind, type) for name in getattr(kind, "__annotations__", ())
    }
    kinds = [kind for kind in vars(requests).values() if hasattr(kind, "__dataclass_fields__")]
    options = {option.name for kind in kinds for option in requests.options_of(kind)}
    assert options - declared == {"ranks", "remembered_columns", "whole_process"}
