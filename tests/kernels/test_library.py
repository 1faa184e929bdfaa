import logging
import shutil
import sys
import threading

import pytest

from resrun.engine.budget import Budget
from resrun.errors import Error, UsageError
from resrun.kernels import library
from resrun.kernels.isa import INSTRUCTION_SETS, current_isa
from resrun.kernels.sets import KERNEL_SETS

ISA = current_isa()


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, with a compiler that only counts its calls."""
    calls, read = [], library._output
    monkeypatch.setenv("RESRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_LOADED", {})
    monkeypatch.setattr(library, "COMPILER", (sys.executable, "-c", "print('object code', end='')"))
    monkeypatch.setattr(library, "_output", lambda child: calls.append(child) or read(child))
    return calls


def object_code():
    return library._object_codes([("inference", ISA)], 1)[0]


def test_compiles_once_and_says_why(compilations, caplog):
    caplog.set_level(logging.INFO, "resrun")
    assert [object_code() for _ in range(2)] == [b"object code"] * 2
    assert len(compilations) == caplog.text.count("Only the first run") == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_damaged_code_is_compiled_again(compilations, damage):
    object_code()
    path = library.cache_file("inference", ISA)
    path.write_bytes(damage(path.read_bytes()))
    assert object_code() == b"object code"
    assert library.is_compiled("inference", ISA)


def test_the_compilers_warnings_are_not_errors_even_if_the_callers_are(compilations, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    monkeypatch.setattr(library, "COMPILER", (sys.executable, "-c", "import warnings; warnings.warn('new'); print(1)"))
    assert object_code().strip() == b"1"


def test_unwritable_cache_only_warns(compilations, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert object_code() == b"object code"
    assert "RESRUN_CACHE" in caplog.text


def test_key_covers_every_source_the_cpu_and_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", shutil.copytree(library.SOURCES, tmp_path / "kernels"))
    names = [library.cache_file("inference", isa) for isa in INSTRUCTION_SETS.values()]
    library._digest.cache_clear()  # as in a new process
    with (library.SOURCES / "intrinsics" / "simd.py").open("a") as source:
        source.write("\n")
    names.append(library.cache_file("inference", ISA))
    monkeypatch.setattr(library, "host_features", lambda: ["+other"])
    names.append(library.cache_file("inference", ISA))
    assert len(set(names)) == len(names)


def test_unknown_instruction_set_names_the_known_ones(monkeypatch):
    monkeypatch.setenv("RESRUN_ISA", "avx9")
    with pytest.raises(UsageError, match="avx512, avx2, neon"):
        current_isa()


@pytest.mark.parametrize(("threads", "room", "at_once"), [(4, 3.5, 3), (2, 9, 2), (4, 1.5, 1)])
def test_sets_compile_side_by_side_as_far_as_threads_and_memory_go(compilations, monkeypatch, threads, room, at_once):
    meeting, places = threading.Barrier(at_once, timeout=30), threading.Semaphore(at_once)

    def compile_with_the_others(child):
        assert places.acquire(blocking=False)
        meeting.wait()
        places.release()
        return child.communicate()[0]

    monkeypatch.setattr(library, "_output", compile_with_the_others)
    monkeypatch.setattr(library, "Library", lambda code, name: name)
    names = list(KERNEL_SETS)[:6]
    budget = Budget(int(room * library.compiler_bytes(names)), True, threads=threads)
    assert budget.libraries(names, ISA) == names


def test_a_compiler_that_fails_ends_the_others_and_no_more_start(compilations, monkeypatch):
    script = "import sys, time; time.sleep(1 if sys.argv[1] == 'inference' else 600); sys.exit('no luck')"
    monkeypatch.setattr(library, "COMPILER", (sys.executable, "-c", script))
    with pytest.raises(Error, match="no luck"):
        library.load_libraries([(name, ISA) for name in ("inference", "winograd", "sparse")], 2)
    assert len(compilations) == 2
    assert all(child.wait(30) for child in compilations)
